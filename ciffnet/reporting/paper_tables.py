"""The tables of `evaluate --out`: the cohort, the flow of images, performance and subgroups."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.controls import NAMES
from ciffnet.evaluation.formatting import bounded
from ciffnet.evaluation.metrics import MEASURES
from ciffnet.evaluation.results import Evaluation
from ciffnet.evaluation.score_files import only_labelled, with_lesion_counts
from ciffnet.evaluation.subgroups import UNKNOWN, groupings_of, kept_columns
from ciffnet.reporting import tables
from ciffnet.reporting.tables import Result, Table, group_name
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.records.flow import NO_LABEL, Step, steps

_COHORT_TITLE = (
    "The cohort. Figures are images (share of the column), or medians (quartiles). A patient is positive if "
    "any of their lesions is."
)
_FLOW_TITLE = (
    "From the table to the analysis. A patient counts as excluded at the step that takes their last image."
)
_FLOW_COUNTS = ("images", "patients", "positives")
_RANKING = {
    "auc": "AUC",
    WITHIN: "AUC within folds",
    "average_precision": "average precision",
    "pauc": "partial AUC above 80% sensitivity",
}
_COUNTS = ("images", "patients", "positives", "positive_patients")
_OF_A_SUBGROUP = (*MEASURES, "gain", *tables.THRESHOLD_METRICS, *tables.CALIBRATION_LINE)


class PaperTable(NamedTuple):
    """One table in both of its forms."""

    frame: pd.DataFrame  # for a spreadsheet or a program, with every digit
    printed: list[Table]  # for a page, rounded and in parts that fit its width


def cohort(evaluation: Evaluation) -> PaperTable:
    """Describe who and what was analysed. With test records, the run's own images come first."""
    by, inputs = evaluation.by_columns, _inputs(evaluation)
    cohorts = {"analysed": (evaluation.rows, by | inputs)}
    if evaluation.external:
        run = evaluation.runs[0]
        rows = only_labelled(with_lesion_counts(run.images.rename(columns={"target": "label"})))
        development = rows, kept_columns(run, [*by, *inputs], rows)
        cohorts = {"development": development, "test": cohorts["analysed"]}
    lines = [{"data": data, **line} for data, own in cohorts.items() for line in _cohort_lines(*own, inputs)]
    frame = pd.DataFrame(lines).convert_dtypes()
    printed = []
    for data, own_lines in frame.groupby("data", sort=False):
        title = _COHORT_TITLE.replace("cohort", f"{data} cohort") if evaluation.external else _COHORT_TITLE
        printed.append(Table(["", "patients", "all", "negative", "positive"], _cohort_rows(own_lines), title))
    return PaperTable(frame, printed)


def _inputs(evaluation: Evaluation) -> dict[str, pd.Series]:
    """The columns that the model takes, but for those of `--by`."""
    if not evaluation.runs:
        return {}
    run, external = evaluation.runs[0], evaluation.external
    names = [one.name for one in run.description.inputs if one.name not in evaluation.by_columns]
    return kept_columns(external.records if external else run, names, evaluation.rows)


def _cohort_lines(
    rows: pd.DataFrame, own: Mapping[str, pd.Series], inputs: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Counts for all and for each subgroup, each column of numbers being preceded by its quartiles.

    A model may have dozens of `inputs`, so those that are numbers are not cut into bands.
    """
    yield {"column": "all", "group": "", **_counts(rows)}
    # A patient counts once towards the lesions per patient, and as positive if any of their lesions is.
    patients = rows.groupby("patient_id")[["count", "label"]].max()
    numbers = {"age": (rows["age"], rows["label"]), "lesion_count": (patients["count"], patients["label"])}
    numbers |= {column: (values, rows["label"]) for column, values in own.items()}
    groupings = groupings_of(rows, own)
    if "fold" in rows and "fold" not in groupings:
        groupings["fold"] = rows["fold"]
    for column, groups in groupings.items():
        if (groups == UNKNOWN).all():
            yield {"column": column, "group": UNKNOWN, **_counts(rows)}
            continue
        if column in numbers and pd.api.types.is_numeric_dtype(numbers[column][0]):
            yield {"column": column, "group": "median", **_quartiles(*numbers[column])}
            if column in inputs:
                groups = groups.where(groups == UNKNOWN)
        for group, of_group in rows.groupby(groups, observed=True):
            yield {"column": column, "group": group_name(column, str(group)), **_counts(of_group)}


def _counts(rows: pd.DataFrame) -> dict[str, int]:
    positives = rows[rows["label"] == 1]
    return {
        "patients": rows["patient_id"].nunique(),
        "positive_patients": positives["patient_id"].nunique(),
        "images": len(rows),
        "negatives": len(rows) - len(positives),
        "positives": len(positives),
    }


def _quartiles(values: pd.Series, labels: pd.Series) -> dict[str, float]:
    positive = labels == 1
    found: dict[str, float] = {}
    for name, own in ("images", values), ("negatives", values[~positive]), ("positives", values[positive]):
        keys = f"{name}_median", f"{name}_q1", f"{name}_q3"
        found |= dict(zip(keys, own.quantile([0.5, 0.25, 0.75]), strict=True))
    return found


def _cohort_rows(lines: pd.DataFrame) -> list[list[Any]]:
    whole, *others = lines.to_dict("records")
    kinds = "images", "negatives", "positives"
    negative_patients = f"{whole['patients'] - whole['positive_patients']:,}"
    printed = [
        ["images", "", *(f"{whole[kind]:,}" for kind in kinds)],
        ["patients", "", f"{whole['patients']:,}", negative_patients, f"{whole['positive_patients']:,}"],
    ]
    for line in others:
        name = f"{group_name(line['column'])}: {line['group']}"
        if pd.isna(line["images"]):
            printed.append([name, "", *(_median(line, kind) for kind in kinds)])
        else:
            printed.append(
                [name, f"{line['patients']:,}", *(_share(line[kind], whole[kind]) for kind in kinds)]
            )
    return printed


def _share(count: int, whole: int) -> str:
    return f"{count:,} ({count / whole:.1%})" if whole else "0"


def _median(line: Mapping[str, Any], kind: str) -> str:
    median, lower, upper = (line[f"{kind}_{name}"] for name in ("median", "q1", "q3"))
    return UNKNOWN if pd.isna(median) else f"{median:.4g} ({lower:.4g} to {upper:.4g})"


def study_flow(evaluation: Evaluation) -> PaperTable:
    """Count the images and patients from the table to the analysis, with each exclusion."""
    flows = _flows(evaluation)
    lines = [{"data": data, **line} for data, own in flows.items() for line in _flow_lines(*own)]
    printed = []
    for line in lines:
        is_exclusion = "excluded_images" in line
        name = f"excluded: {line['step']}" if is_exclusion else line["step"]
        counts = [line[f"excluded_{count}" if is_exclusion else count] for count in _FLOW_COUNTS]
        cells = ["unknown" if count is None else f"{count:,}" for count in counts]
        printed.append([f"{line['data']}, {name}" if len(flows) > 1 else name, *cells])
    columns = ["data", "step", *_FLOW_COUNTS, *(f"excluded_{count}" for count in _FLOW_COUNTS)]
    frame = pd.DataFrame(lines, columns=columns).convert_dtypes()
    return PaperTable(frame, [Table(["", *_FLOW_COUNTS], printed, _FLOW_TITLE)])


def _flows(evaluation: Evaluation) -> dict[str, tuple[list[Step], str]]:
    """By each data set's part in the study, its steps and what became of the images that remain."""
    if evaluation.file:
        return {"study": (evaluation.file.flow, "analysed")}
    run, external = evaluation.runs[0], evaluation.external
    described, images = run.description, run.images
    if external:
        records = external.records
        overlap = {"patients seen in training": _others(records.rows, external.rows)}
        flows = {
            "development": (_continued(described.records.flow, images, {}), "trained on"),
            "test": (_continued(records.manifest.flow, records.rows, overlap), "analysed"),
        }
    else:
        unscored = {"folds not trained to this phase": _others(images, evaluation.rows)}
        flows = {"study": (_continued(described.records.flow, images, unscored), "analysed")}
    for number, extra in enumerate(described.extras, start=1):
        if extra.flow:  # Each fold then leaves out those that are linked to its held-out patients.
            flows[f"extra {number} ({Path(extra.places[-1]).name})"] = extra.flow, "offered for training"
    return flows


def _others(rows: pd.DataFrame, analysed: pd.DataFrame) -> list[str]:
    names = rows["image_name"][rows["target"] != UNLABELLED]
    return names[~names.isin(analysed["image_name"])].tolist()


def _continued(prepared: Sequence[Step], rows: pd.DataFrame, exclusions: dict[str, list[str]]) -> list[Step]:
    """Records from before format version 3 do not know their table, so their flow starts with them."""
    unlabelled = rows["image_name"][rows["target"] == UNLABELLED].tolist()
    start, *later = steps(rows, {NO_LABEL: unlabelled} | exclusions)
    return [*(prepared or [start.model_copy(update={"name": "records"})]), *later]


def _flow_lines(flow: Sequence[Step], outcome: str) -> Iterator[dict[str, Any]]:
    def remaining(name: str, step: Step) -> dict[str, Any]:
        return {"step": name, **step.model_dump(include=set(_FLOW_COUNTS))}

    yield remaining(f"in the {flow[0].name}", flow[0])
    for before, after in pairwise(flow):
        line = remaining(after.name, after)
        for count in _FLOW_COUNTS:
            earlier = getattr(before, count)
            line[f"excluded_{count}"] = None if earlier is None else earlier - line[count]
        yield line
    yield remaining(outcome, flow[-1])


class _Figure(NamedTuple):
    model: str
    measure: str
    key: str
    among: Mapping[str, Any]  # It has the key, and any interval as KEY_ci.


def performance(evaluation: Evaluation) -> PaperTable:
    """The model's figures with their intervals, and those of its controls."""
    result = evaluation.result
    lines, printed = [], []
    for model, measure, key, among in _figures(result):
        lines.append({"model": model, "measure": measure, **_with_ends(among, key, "value")})
        if model == NAMES["model"]:
            printed.append([measure, bounded(among, key) if f"{key}_ci" in among else f"{among[key]:.3g}"])
    frame = pd.DataFrame(lines).rename(columns={"value_low": "low", "value_high": "high"})
    own = Table(["", "estimate (95% interval)"], printed, _performance_title(result))
    return PaperTable(frame, [own, tables.controls_table(result)])


def _figures(result: Result) -> Iterator[_Figure]:
    model, has_folds = NAMES["model"], len(result["folds"]) > 1
    for key, measure in _RANKING.items():
        if key != WITHIN or has_folds:
            yield _Figure(model, measure, key, result)
    if point := result["at_sensitivity"]:
        yield from (_Figure(model, measure, key, point) for key, measure in tables.THRESHOLD_METRICS.items())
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


def _performance_title(result: Result) -> str:
    title = f"Performance on {tables.sample_size(result)}."
    if (seeds := tables.seed_count(result)) > 1:
        title += f" Figures are means over {seeds} seeds, and intervals cover both patients and seeds."
    else:
        title += " Intervals are from resampling patients."
    if point := result["at_sensitivity"]:
        title += f" The threshold aims at {point['wanted']:.0%} sensitivity on other patients."
    return title


def by_subgroup(evaluation: Evaluation) -> PaperTable:
    """The model's figures in each subgroup."""
    lines = []
    for column, groups in evaluation.result["breakdown"].items():
        for group, figures in groups.items():
            line = {"column": column, "group": group_name(column, group)}
            line |= {count: figures[count] for count in _COUNTS}
            for key in _OF_A_SUBGROUP:
                line |= _with_ends(figures, key, key)
            lines.append(line | {"mean_risk": figures.get("mean_risk"), "note": figures["note"]})
    printed = tables.subgroup_tables(evaluation.result["breakdown"], keep_all=True)
    return PaperTable(pd.DataFrame(lines), [table for table in printed.values() if table.rows])


def _with_ends(figures: Mapping[str, Any], key: str, name: str) -> dict[str, float | None]:
    low, high = figures.get(f"{key}_ci") or (None, None)
    return {name: figures.get(key), f"{name}_low": low, f"{name}_high": high}
