"""Beyond AUC: thresholds, calibration, ranks within patients, and subgroups."""

from typing import Any

import numpy as np
import pandas as pd

from ciffnet.evaluation import risk
from ciffnet.evaluation.comparison import with_intervals
from ciffnet.evaluation.folds import parts
from ciffnet.evaluation.metrics import confusion, threshold_for

_BINS = 10
_MOST_GROUPS = 12
_BANDS = {
    "age": ([-np.inf, 40, 55, 70, np.inf], ["under 40", "40-54", "55-69", "70 and over"]),
    "count": ([1, 2, 6, 11, 31, np.inf], ["1", "2-5", "6-10", "11-30", "over 30"]),
}


def are_probabilities(rows: pd.DataFrame) -> bool:
    return bool(rows["score"].between(0, 1).all())


def at_half(rows: pd.DataFrame) -> dict[str, float | None] | None:
    return confusion(rows["label"], rows["score"] >= 0.5) if are_probabilities(rows) else None


def at_sensitivity(
    rows: pd.DataFrame, wanted: float, resamples: int = 1000, seed: int = 0, threshold: float | None = None
) -> dict[str, Any] | None:
    """Call each part of the patients at the threshold that reaches `wanted` on the others, or at this one."""
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    thresholds, place = [threshold], np.zeros(len(rows), int)
    if threshold is None:
        names, place = np.unique(parts(rows), return_inverse=True)
        thresholds = [
            threshold_for(labels[place != n], scores[place != n], wanted) for n in range(len(names))
        ]
    if None in thresholds:
        return None
    flagged = scores >= np.array(thresholds)[place]
    found = confusion(labels, flagged) | risk.calls(rows, flagged, resamples, seed)
    return {"wanted": wanted, "thresholds": thresholds, **found}


def of_risks(rows: pd.DataFrame, risks: np.ndarray | None) -> dict[str, Any] | None:
    """How well calibrated `risks` are, beside always saying these rows' share of positives."""
    if risks is None or not (found := calibration(rows.assign(score=risks))):
        return None
    found["mean_risk"], share = found.pop("mean_score"), found["prevalence"]
    curve = risk.decision_curve(rows["label"].to_numpy(), risks)
    return found | {"brier_of_prevalence": share * (1 - share), "decision_curve": curve}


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
    found = {}
    for name in ("sex", "age", "site", "count"):
        if name in _BANDS:
            edges, labels = _BANDS[name]
            group = pd.cut(rows[name], edges, right=False, labels=labels).cat.add_categories("unknown")
        else:
            group = rows[name].mask(~rows[name].isin(rows[name].value_counts().index[:_MOST_GROUPS]), "other")
            group = group.mask(rows[name] == "")
        groups = rows.groupby(group.fillna("unknown"), observed=True)
        found["lesion_count" if name == "count" else name] = {
            str(value): with_intervals(part, resamples, seed) for value, part in groups
        }
    return found
