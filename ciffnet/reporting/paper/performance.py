"""The model's figures with their intervals, over all images and by subgroup."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.controls import NAMES
from ciffnet.evaluation.digits import bounded
from ciffnet.evaluation.metrics import MEASURES
from ciffnet.reporting import tables
from ciffnet.reporting.measuring import Evaluation
from ciffnet.reporting.paper.table import PaperTable
from ciffnet.reporting.tables import Result, Table

_RANKING = {
    "auc": "AUC",
    WITHIN: "AUC within folds",
    "average_precision": "average precision",
    "pauc": "partial AUC above 80% sensitivity",
}
_COUNTS = ("images", "patients", "positives", "positive_patients")
_OF_A_SUBGROUP = (*MEASURES, "gain", *tables.CALLS, *tables.CALIBRATION_LINE)


class _Figure(NamedTuple):
    model: str
    measure: str
    key: str
    among: Mapping[str, Any]  # It has the key, and any interval as KEY_ci.


def overall(evaluation: Evaluation) -> PaperTable:
    result = evaluation.result
    lines, printed = [], []
    for model, measure, key, among in _figures(result):
        lines.append({"model": model, "measure": measure, **_with_ends(among, key, "value")})
        if model == NAMES["model"]:
            printed.append([measure, bounded(among, key) if f"{key}_ci" in among else f"{among[key]:.3g}"])
    frame = pd.DataFrame(lines).rename(columns={"value_low": "low", "value_high": "high"})
    own = Table(["", "estimate (95% interval)"], printed, _title(result))
    return PaperTable(frame, [own, tables.controls_table(result)])


def _figures(result: Result) -> Iterator[_Figure]:
    model, has_folds = NAMES["model"], len(result["folds"]) > 1
    for key, measure in _RANKING.items():
        if key != WITHIN or has_folds:
            yield _Figure(model, measure, key, result)
    if calls := result["at_sensitivity"]:
        yield from (_Figure(model, measure, key, calls) for key, measure in tables.CALLS.items())
    if risks := result["risk"]:
        yield from (_Figure(model, measure, key, risks) for key, measure in tables.CALIBRATION_LINE.items())
        yield _Figure(model, "Brier score", "brier", risks)
        yield _Figure(model, "Brier score of the prevalence alone", "brier_of_prevalence", risks)
    for name, control in result["controls"].items():
        if name != "model":
            yield _Figure(NAMES.get(name, name), "AUC", "auc", control)
        if name != control["gain_of"]:
            yield _Figure(NAMES.get(name, name), "the model's gain over it", "gain", control)
    for fold, figures in result["folds"].items() if has_folds else ():
        yield _Figure(model, f"AUC in fold {fold}", "auc", figures)
    if tables.seed_count(result) > 1:
        for seed, auc in zip(result["seeds"]["values"], result["seeds"]["aucs"], strict=True):
            yield _Figure(model, f"AUC with seed {seed}", "auc", {"auc": auc, "auc_ci": None})


def _title(result: Result) -> str:
    title = f"Performance on {tables.sample_size(result)}."
    if (seeds := tables.seed_count(result)) > 1:
        title += f" Figures are means over {seeds} seeds, and intervals cover both patients and seeds."
    else:
        title += " Intervals are from resampling patients."
    if calls := result["at_sensitivity"]:
        title += f" The threshold aims at {calls['wanted']:.0%} sensitivity on other patients."
    return title


def by_subgroup(evaluation: Evaluation) -> PaperTable:
    lines = []
    for column, groups in evaluation.result["breakdown"].items():
        for group, figures in groups.items():
            line = {"column": column, "group": tables.group_name(column, group)}
            line |= {count: figures[count] for count in _COUNTS}
            for key in _OF_A_SUBGROUP:
                line |= _with_ends(figures, key, key)
            lines.append(line | {"mean_risk": figures.get("mean_risk"), "note": figures["note"]})
    printed = tables.subgroup_tables(evaluation.result["breakdown"], keep_all=True)
    return PaperTable(pd.DataFrame(lines), [table for table in printed.values() if table.rows])


def _with_ends(figures: Mapping[str, Any], key: str, name: str) -> dict[str, float | None]:
    low, high = figures.get(f"{key}_ci") or (None, None)
    return {name: figures.get(key), f"{name}_low": low, f"{name}_high": high}
