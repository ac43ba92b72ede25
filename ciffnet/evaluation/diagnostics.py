"""Beyond AUC: thresholds, calibration, ranks within patients, and subgroups."""

from typing import Any

import numpy as np
import pandas as pd

from ciffnet.evaluation import risk
from ciffnet.evaluation.comparison import with_intervals
from ciffnet.evaluation.cross_fitting import cross_predict, parts
from ciffnet.evaluation.metrics import confusion, threshold_for

_BINS = 10
_MOST_GROUPS = 12
# Each band's name and its lowest value.
_AGE_BANDS: dict[str, float] = {"under 40": -np.inf, "40-54": 40, "55-69": 55, "70 and over": 70}
_COUNT_BANDS: dict[str, float] = {"1": 1, "2-5": 2, "6-10": 6, "11-30": 11, "over 30": 31}


def are_probabilities(rows: pd.DataFrame) -> bool:
    return bool(rows["score"].between(0, 1).all())


def at_half(rows: pd.DataFrame) -> dict[str, float | None] | None:
    """The figures of flagging scores from 0.5 up, which only makes sense of probabilities."""
    if not are_probabilities(rows):
        return None
    return confusion(rows["label"], rows["score"] >= 0.5)


def at_sensitivity(
    rows: pd.DataFrame, wanted: float, resamples: int = 1000, seed: int = 0, threshold: float | None = None
) -> dict[str, Any] | None:
    """The figures of flagging scores from `threshold` up.

    Without one, each part of the patients gets the threshold that reaches the `wanted` sensitivity on the
    other parts. The result is None if those have no positive.
    """
    labels = rows["label"].to_numpy()
    scores = rows["score"].to_numpy()

    def choose_threshold(training: np.ndarray, held_out: np.ndarray) -> float:
        chosen = threshold_for(labels[training], scores[training], wanted)
        return np.nan if chosen is None else chosen

    if threshold is None:
        part = parts(rows)
        by_row = cross_predict(choose_threshold, part)
        if np.isnan(by_row).any():
            return None
        first_of_each_part = np.unique(part, return_index=True)[1]
        thresholds = by_row[first_of_each_part].tolist()
    else:
        by_row = np.full(len(rows), threshold)
        thresholds = [threshold]
    flagged = scores >= by_row
    found = confusion(labels, flagged) | risk.calls(rows, flagged, resamples, seed)
    return {"wanted": wanted, "thresholds": thresholds, **found}


def of_risks(rows: pd.DataFrame, risks: np.ndarray | None) -> dict[str, Any] | None:
    """How well calibrated `risks` are, beside always saying these rows' share of positives."""
    if risks is None:
        return None
    found = calibration(rows.assign(score=risks))
    if found is None:
        return None
    found["mean_risk"] = found.pop("mean_score")
    found["brier_of_prevalence"] = found["prevalence"] * (1 - found["prevalence"])
    found["decision_curve"] = risk.decision_curve(rows["label"].to_numpy(), risks)
    return found


def calibration(rows: pd.DataFrame) -> dict[str, Any] | None:
    """Bins hold equal numbers of images: at 2% positives, bins of equal width would be nearly empty."""
    if not are_probabilities(rows):
        return None
    tenth = (rows["score"].rank(method="min") - 1) * _BINS // len(rows)
    bins = rows.groupby(tenth).agg(
        images=("label", "size"), predicted=("score", "mean"), observed=("label", "mean")
    )
    return {
        "brier": float(((rows["score"] - rows["label"]) ** 2).mean()),
        "ece": float(np.average((bins["predicted"] - bins["observed"]).abs(), weights=bins["images"])),
        "mean_score": float(rows["score"].mean()),
        "prevalence": float(rows["label"].mean()),
        "bins": bins.to_dict("records"),
    }


def within_patient(rows: pd.DataFrame) -> dict[str, Any]:
    """Each positive's place among its patient's scored lesions, from 1. A tie counts against it."""
    scores = rows.groupby("patient_id")["score"]
    rank = scores.rank(method="max", ascending=False).astype(int)
    positives = rows.assign(rank=rank, count=scores.transform("size"))[rows["label"] == 1]
    compared = positives[positives["count"] > 1]

    def mean(values: pd.Series) -> float | None:
        return float(values.mean()) if len(values) else None

    return {
        "compared": len(compared),
        "first": mean(compared["rank"] == 1),
        "top_three": mean(compared["rank"] <= 3),
        "first_by_chance": mean(1 / compared["count"]),
        "top_three_by_chance": mean((3 / compared["count"]).clip(upper=1)),
        "ranks": positives[["image_name", "patient_id", "rank", "count"]].to_dict("records"),
    }


def cohort(rows: pd.DataFrame) -> dict[str, Any]:
    """What sets one cohort apart from another. A list has a lower quartile, a median and an upper one."""

    def quartiles(values: pd.Series) -> list[float] | None:
        return values.quantile([0.25, 0.5, 0.75]).tolist() if values.notna().any() else None

    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "prevalence": float(rows["label"].mean()),
        "lesions_per_patient": quartiles(rows.groupby("patient_id")["count"].first()),
        "age": quartiles(rows["age"]),
        "scores_of_negatives": quartiles(rows["score"][rows["label"] == 0]),
        "scores_of_positives": quartiles(rows["score"][rows["label"] == 1]),
    }


def breakdown(rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any]:
    """The ranking measures of each subgroup, by sex, age, site and the patient's number of lesions."""
    subgroups = {
        "sex": _commonest(rows["sex"]),
        "age": _banded(rows["age"], _AGE_BANDS),
        "site": _commonest(rows["site"]),
        "lesion_count": _banded(rows["count"], _COUNT_BANDS),
    }
    found = {}
    for name, subgroup in subgroups.items():
        grouped = rows.groupby(subgroup, observed=True)
        found[name] = {str(value): with_intervals(own, resamples, seed) for value, own in grouped}
    return found


def _banded(column: pd.Series, bands: dict[str, float]) -> pd.Series:
    banded = pd.cut(column, [*bands.values(), np.inf], right=False, labels=list(bands))
    return banded.cat.add_categories("unknown").fillna("unknown")


def _commonest(column: pd.Series) -> pd.Series:
    """Keep the commonest values, so that a column of free text does not make an endless table."""
    # Sorting by value first keeps the rows' order from deciding among values that are equally common.
    common = column.value_counts().sort_index().nlargest(_MOST_GROUPS).index
    return column.where(column.isin(common), "other").mask(column == "").fillna("unknown")
