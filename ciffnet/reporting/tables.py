"""An evaluation as tables of text, which the terminal and the report both show."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.controls import NAMES
from ciffnet.evaluation.digits import bounded, decimals, decimals_for, signed
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import MEASURES, shown
from ciffnet.evaluation.operating_point import in_words
from ciffnet.evaluation.risk import Calibration
from ciffnet.evaluation.subgroups import BAND_WORDS
from ciffnet.reporting.notes import OPTIMISTIC, about_control
from ciffnet.runs.controls import lack_of_control
from ciffnet.runs.folder import Run
from ciffnet.runs.results import dice_of
from ciffnet.runs.results import models_of
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.terminal import is_brief, say, show_table

Result = dict[str, Any]

CALLS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "flagged_per_positive": "lesions flagged per positive found",
}
CALIBRATION_LINE = {
    "calibration_intercept": "calibration intercept",
    "calibration_slope": "calibration slope",
}
_TOO_FEW = "too few"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    title: str


def tables_of(result: Result) -> dict[str, Table]:
    """Those that the result has the figures for, by name."""
    digits = decimals_for(result["positives"], result["images"])
    found = {
        "seeds": _seeds(result, digits),
        "controls": controls_table(result),
        "cohorts": _cohorts(result.get("cohorts", {})),
        "measures": _measures(result),
        "thresholds": _thresholds(result, digits),
        "calls": _with_intervals(result["at_sensitivity"], CALLS, "At the chosen threshold"),
        "calibration": _calibration(result),
        "line": _with_intervals(
            result["risk"],
            CALIBRATION_LINE,
            "Calibration of the risks. The ideal intercept is 0, and the ideal slope 1.",
        ),
        **subgroup_tables(result["breakdown"]),
        "ranks": _ranks(result["within_patient"]),
    }
    if "models" in result:
        found["models"] = _auc_table(result["models"], digits, "Out-of-fold AUC")
        found["fit"] = _phase_1_fit(result["phase_1_fit"], digits)
        found["segmentation"] = _dice(result["segmentation"])
    found["context_sizes"] = _context_sizes(result.get("context_sizes", []))
    return {name: table for name, table in found.items() if table.rows}


def _measures(result: Result) -> Table:
    by_name = {f"fold {fold}": figures for fold, figures in result["folds"].items()} | {"pooled": result}
    rows = []
    for name, figures in by_name.items():
        measures = [bounded(figures, measure) for measure in MEASURES]
        rows.append([name, figures["images"], figures["positives"], *measures])
    header = ["", "images", "positives", "AUC", "average precision", "partial AUC"]
    title = "Discrimination, with 95% intervals. Partial AUC is the area above 80% sensitivity, at most 0.2."
    return Table(header, rows, title)


def seed_count(result: Result) -> int:
    return len(result["seeds"]["aucs"]) if "seeds" in result else 1


def _seeds(result: Result, digits: int) -> Table:
    rows: list[list[Any]] = []
    if seed_count(result) > 1:
        seeds = result["seeds"]
        for name, seed, auc in zip(seeds["runs"], seeds["values"], seeds["aucs"], strict=True):
            rows.append([name, seed, shown(auc, digits + 1)])
        rows += [[name, "", shown(seeds[name], digits + 1)] for name in ("mean", "sd")]
    return Table(["run", "seed", "pooled AUC"], rows, "Seeds")


def group_name(column: str, group: str | None = None) -> str:
    """A column's name, or that of one of its groups, for a reader. Users' own names stay as they are."""
    if group is None:
        return "lesions per patient" if column == "lesion_count" else column
    return BAND_WORDS.get((column, group), group)


def subgroup_tables(breakdown: Result, keep_all: bool = False) -> dict[str, Table]:
    """Without `keep_all`, a column with one group is left out, since it only repeats the pooled figures."""
    groups = {
        f"{group_name(column)}: {group_name(column, group)}": figures
        for column, own in breakdown.items()
        if keep_all or len(own) > 1
        for group, figures in own.items()
    }

    def table(counts: list[str], measures: Mapping[str, str], title: str) -> Table:
        known = {key: words for key, words in measures.items() if any(key in one for one in groups.values())}
        rows = [
            [
                name,
                *(f"{figures[count]:,}" for count in counts),
                *(_of_subgroup(figures, key) for key in known),
            ]
            for name, figures in groups.items()
        ]
        if any(figures["note"] for figures in groups.values()):
            title += f" A figure from {_TOO_FEW} patients has no interval."
        return Table(["group", *counts, *known.values()], rows if known else [], title)

    ranking = {"auc": "AUC", "gain": "gain from context"}
    acting = {"sensitivity": "sensitivity", "specificity": "specificity", **CALIBRATION_LINE}
    return {
        "breakdown": table(
            ["images", "patients", "positives"],
            ranking,
            "Subgroups, with 95% intervals that are not adjusted for multiple comparisons.",
        ),
        "acting_by_group": table([], acting, "Subgroups at the threshold and calibration that all share."),
    }


def _of_subgroup(figures: Result, key: str) -> str:
    if figures[key] is None:
        return "undefined"
    cell = signed(figures[key], figures["gain_ci"]) if key == "gain" else bounded(figures, key)
    return cell if figures[f"{key}_ci"] else f"{cell} ({_TOO_FEW})"


def _phase_1_fit(aucs: Result, digits: int) -> Table:
    rows = []
    if any(aucs.values()):
        rows.append([shown(aucs["training_auc"], digits), shown(aucs["held_out_auc"], digits)])
    title = "Phase 1's AUC, mean over folds. The wider the gap, the fewer errors phase 2 sees to learn from."
    return Table(["on its training images", "held out"], rows, title)


def _context_sizes(sizes: list[Result]) -> Table:
    rows = [[one["images"], bounded(one)] for one in sizes]
    return Table(["most context images", "AUC"], rows, "AUC by the amount of context")


def controls_table(result: Result) -> Table:
    title = "Controls, with paired 95% intervals."
    headings = {"auc": "AUC"}
    if len(result["folds"]) > 1:
        title += " Gains are within folds."
        headings = {"auc": "pooled AUC", WITHIN: "within folds"}
    if "model_plus_metadata" in result["controls"]:
        title += " Against count and metadata, the model has them too."
    rows = []
    for name, one in result["controls"].items():
        aucs = [bounded(one, key) for key in headings]
        gain = "" if name == one["gain_of"] else signed(one["gain"], one["gain_ci"])
        rows.append([NAMES.get(name, name), *aucs, gain])
    return Table(["", *headings.values(), "the model's gain over it"], rows, title)


def _thresholds(result: Result, digits: int) -> Table:
    points = {"0.5": result["at_half"]}
    if chosen := result["at_sensitivity"]:
        low, high = min(chosen["thresholds"]), max(chosen["thresholds"])
        span = f"{low:.3g} to {high:.3g}" if high > low else f"{low:.3g}"
        points[f"{span}, for {chosen['wanted']:.0%} sensitivity on other patients"] = chosen
    measures = ["accuracy", "sensitivity", "specificity"]
    rows = []
    for name, point in points.items():
        if point:
            rows.append([name, *(_as_precise_as_known(point, measure, digits) for measure in measures)])
    return Table(["threshold", *measures], rows, "Classification at a threshold")


def _as_precise_as_known(figures: Result, name: str, digits: int) -> str:
    """A figure without its interval. One that has none gets so many `digits`."""
    bounds = figures.get(f"{name}_ci")
    return shown(figures[name], decimals(bounds) if bounds else digits)


def _dice(found: list[Result]) -> Table:
    rows = [[f"phase {one['phase']}", one["fold"], one["masks"], shown(one["dice"])] for one in found]
    return Table(["segmenter", "fold", "held-out masks", "mean Dice"], rows, "Segmentation")


def _with_intervals(figures: Result | None, names: Mapping[str, str], title: str) -> Table:
    rows = [[words, bounded(figures, name)] for name, words in names.items()] if figures else []
    return Table(["", "with its 95% interval"], rows, title)


def _calibration(result: Result) -> Table:
    figures, risks = result["calibration"], result["risk"]
    # All these are about as uncertain as the share of positives, so its binomial interval sets the digits.
    share = result["positives"] / result["images"]
    half_width = 2 * math.sqrt(share * (1 - share) / result["images"])
    digits = decimals([share - half_width, share + half_width])
    rows = []
    if figures:
        rows.append(
            ["the scores", *(shown(figures[name], digits) for name in ("mean_score", "brier", "ece"))]
        )
    if risks:
        words = "the run's risks" if "test" in result else "risks, calibrated on other patients"
        rows.append([words, *(shown(risks[name], digits) for name in ("mean_risk", "brier", "ece"))])
    if figures:
        rows.append(["the prevalence alone", shown(share, digits), shown(share * (1 - share), digits), ""])
    return Table(["", "mean", "Brier", "calibration error"], rows, "Calibration")


def _cohorts(cohorts: Result) -> Table:
    rows = []
    for key in cohorts.get("run", ()):
        rows.append(
            [key.replace("_", " "), _cohort_cell(cohorts["run"][key]), _cohort_cell(cohorts["test"][key])]
        )
    return Table(["", "the run's, out of fold", "the test's"], rows, "The two cohorts: medians and quartiles")


def _cohort_cell(value: list[float] | float | int | None) -> str:
    """Quartiles, a share or a count as text."""
    if value is None:
        return "unknown"
    if isinstance(value, list):
        lower, median, upper = value
        return f"{median:.3g} ({lower:.3g} to {upper:.3g})"
    return f"{value:.1%}" if isinstance(value, float) else f"{value:,}"


def _ranks(ranks: Result) -> Table:
    places = {"first": "first", "top_three": "in the top three"} if ranks["compared"] else {}
    return Table(
        ["ranked", "share", "by chance"],
        [[words, shown(ranks[key], 2), shown(ranks[f"{key}_by_chance"], 2)] for key, words in places.items()],
        f"Rank within the patient, of {counted(ranks['compared'], 'positive')} with siblings",
    )


def sample_size(result: Result) -> str:
    images, patients = counted(result["images"], "image"), counted(result["patients"], "patient")
    return f"{images} of {patients}, {result['positives']:,} positive"


def headline(result: Result) -> str:
    subject = result["name"]
    if "phase" in result:
        subject += f", phase {result['phase']}"
    if "test" in result:
        subject += f", tested on {result['test']}"
    within = f" pooled, and {bounded(result, WITHIN)} within folds" if len(result["folds"]) > 1 else ""
    return f"AUC {bounded(result)}{within}, on {sample_size(result)} ({subject})."


def show(result: Result) -> None:
    """The answer, what qualifies it, and then the detail."""
    say(headline(result))
    if "verdict" in result:
        say(result["verdict"]["sentence"])
    say()
    for remark in result["notes"]:
        say(remark)
    if result.get("operating_point") and not is_brief():
        say(in_words(Calibration(**result["operating_point"])))
    for name, table in tables_of(result).items():
        if name == "controls" or not is_brief():
            show_table(*table)


def _auc_table(aucs: Mapping[str, Result], digits: int, title: str) -> Table:
    """Of models' `fold_aucs`."""
    folds = sorted({fold for model in aucs.values() for fold in model["folds"]})
    rows = []
    for name, model in aucs.items():
        by_fold = [shown(model["folds"][fold], digits) if fold in model["folds"] else "-" for fold in folds]
        deviation = "-" if model["sd"] is None else shown(model["sd"], digits)
        rows.append([name, *by_fold, shown(model["mean"], digits), deviation, shown(model["pooled"], digits)])
    return Table(["model", *(f"fold {fold}" for fold in folds), "mean", "sd", "pooled"], rows, title)


def out_of_fold_table(models: Mapping[str, pd.DataFrame], title: str) -> Table:
    """The AUCs of models' predictions, which are in a run's format."""
    supported = [decimals_for(int(frame["label"].sum()), len(frame)) for frame in models.values()]
    aucs = {name: fold_aucs(frame) for name, frame in models.items()}
    return _auc_table(aucs, min(supported, default=0), title)


def show_run(run: Run) -> None:
    models = models_of(run)
    for table in out_of_fold_table(models, f"Out-of-fold AUC of {run.path}"), _dice(dice_of(run)):
        if table.rows:
            show_table(*table)
    if run.config.monitor == "fold":
        say(OPTIMISTIC)
    if run.control.exists() and run.has_scores():
        lack = lack_of_control(run, run.trained())
        if lack and lack.is_unequal:
            say(about_control(lack))
