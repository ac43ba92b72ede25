"""Who and what was analysed, in all and by label, with what is unknown of them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pandas as pd

from ciffnet.evaluation.subgroups import UNKNOWN
from ciffnet.reporting import own_groups
from ciffnet.reporting.measuring import Evaluation
from ciffnet.reporting.paper.table import PaperTable
from ciffnet.reporting.tables import Table, group_name
from ciffnet.runs.score_files import with_lesion_counts

_TITLE = (
    "The cohort. Figures are images (share of the column), or medians (quartiles). A patient is positive if "
    "any of their lesions is."
)


def table(evaluation: Evaluation) -> PaperTable:
    """With test records, the images that the run was developed on come first."""
    by, inputs = evaluation.own_columns, _inputs(evaluation)
    cohorts = {"analysed": (evaluation.rows, by | inputs)}
    if evaluation.external:
        run = evaluation.runs[0]
        rows = with_lesion_counts(run.images.rename(columns={"target": "label"}))
        development = rows, own_groups.kept_of(run, [*by, *inputs], rows)
        cohorts = {"development": development, "test": cohorts["analysed"]}
    lines = [{"data": data, **line} for data, cohort in cohorts.items() for line in _lines(*cohort, inputs)]
    frame = pd.DataFrame(lines).convert_dtypes()
    printed = []
    for data, own_lines in frame.groupby("data", sort=False):
        title = _TITLE.replace("cohort", f"{data} cohort") if evaluation.external else _TITLE
        printed.append(Table(["", "patients", "all", "negative", "positive"], _printed(own_lines), title))
    return PaperTable(frame, printed)


def _inputs(evaluation: Evaluation) -> dict[str, pd.Series]:
    """The columns that the model takes, but for those of `--by`."""
    if not evaluation.runs:
        return {}
    run, external = evaluation.runs[0], evaluation.external
    names = [one.name for one in run.description.inputs if one.name not in evaluation.own_columns]
    return own_groups.kept_of(external.records if external else run, names, evaluation.rows)


def _lines(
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
    groupings = own_groups.groupings(rows, own)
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
        for group, members in rows.groupby(groups, observed=True):
            yield {"column": column, "group": group_name(column, str(group)), **_counts(members)}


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
    for name, own in {
        "images": values,
        "negatives": values[~positive],
        "positives": values[positive],
    }.items():
        keys = f"{name}_median", f"{name}_q1", f"{name}_q3"
        found |= dict(zip(keys, own.quantile([0.5, 0.25, 0.75]), strict=True))
    return found


def _printed(lines: pd.DataFrame) -> list[list[Any]]:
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
