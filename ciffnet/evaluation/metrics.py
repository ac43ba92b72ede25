"""One model's figures without intervals: AUC and its relatives, and summaries by fold, patient and seed.

A figure that the data cannot define, such as the AUC of one class, is None.

The scores of models that differ only in their training seed are an array with a row for each seed. A figure
is then the mean of the seeds' figures. The figure of their mean score would describe an ensemble instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

LEAST_SENSITIVITY = 0.8  # of ISIC 2024's partial AUC
MEASURES = ("auc", "average_precision", "pauc")
LARGEST = {"pauc": 1 - LEAST_SENSITIVITY}  # The other measures reach 1.


class Ranking:
    """Labels sorted by score once, so that a resample only needs its count of images at each level."""

    def __init__(self, labels: ArrayLike, scores: ArrayLike) -> None:
        self.positive = np.asarray(labels) == 1
        scores = np.asarray(scores, dtype=float)
        # Only the scores of positives bend the curves. Level 2i+1 ties with the i-th highest of them, and
        # the even levels hold the negatives in between.
        steps = np.unique(-scores[self.positive])
        self.level = np.searchsorted(steps, -scores, "left") + np.searchsorted(steps, -scores, "right")
        self.levels = 2 * len(steps) + 1
        cell = np.where(self.positive, self.levels + self.level, self.level)
        self.counts = np.bincount(cell, minlength=2 * self.levels).reshape(2, -1)

    def curve(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The false and true positives at each threshold, from the highest down. None for one class."""
        false, true = np.concatenate([np.zeros((2, 1)), self.counts.cumsum(axis=1)], axis=1)
        has_both_classes = false[-1] and true[-1]
        return (false, true) if has_both_classes else None

    def measure(self) -> dict[str, float | None]:
        return {name: defined(values[0]) for name, values in measures(self.counts[..., None]).items()}


def measures(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the MEASURES, or NaN, from counts of shape (class, `Ranking` level, resample)."""
    negatives, positives = counts.sum(axis=1)
    # The ROC curve is a staircase. Each step has an odd level, with the positives `found` there and the
    # negatives `tied` with them, and then an even level, with the negatives `after` them.
    found = counts[1, 1::2]
    tied = counts[0, 1::2]
    after = counts[0, 2::2]
    true_positives = found.cumsum(axis=0)
    false_positives = counts[0, 0] + (tied + after).cumsum(axis=0) - after
    area = (tied * (true_positives - found / 2) + after * true_positives).sum(axis=0)

    # Ties make a step a slope, which rises from `low` to `high` above the least sensitivity.
    high = np.maximum(true_positives - LEAST_SENSITIVITY * positives, 0)
    low = np.maximum(high - found, 0)
    share_above = np.where(found > 0, (high - low) / np.maximum(found, 1), 1)
    area_above = (tied * share_above * (high + low) / 2 + after * high).sum(axis=0)

    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    average_precision = ratio((found * precision).sum(axis=0), positives)
    return {
        "auc": ratio(area, positives * negatives),
        "average_precision": np.where(negatives > 0, average_precision, np.nan),
        "pauc": ratio(area_above, positives * negatives),
    }


def mean_curve(labels: ArrayLike, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """False and true positives along the ROC curve of `scores`, which has a row for each seed.

    The false positives are the seeds' mean at each sensitivity, so the area is their mean AUC.
    """
    each = []
    for own in scores:
        if (curve := Ranking(labels, own).curve()) is None:
            return None
        false, true = curve
        found = np.arange(1, true[-1] + 1)
        after = np.searchsorted(true, found)
        per_positive = (false[after] - false[after - 1]) / (true[after] - true[after - 1])  # 0 but for ties
        reached = false[after - 1] + per_positive * (found - true[after - 1])
        each.append([0, *np.column_stack([reached - per_positive, reached]).ravel(), false[-1]])
    return np.mean(each, axis=0), np.repeat(np.arange(true[-1] + 1), 2)


def ordered_pairs(counts: np.ndarray) -> np.ndarray:
    """The pairs whose positive is on an earlier level than their negative. A tie counts a half."""
    negatives, positives = counts
    return (negatives * (positives.cumsum(axis=0) - positives / 2)).sum(axis=0)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide `part` by `whole`, with NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def defined(value: float) -> float | None:
    """Turn NaN into None, which JSON can hold."""
    return None if np.isnan(value) else float(value)


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """The area under the ROC curve, or None if the labels are all of one class."""
    return Ranking(labels, scores).measure()["auc"]


def confusion(labels: ArrayLike, flagged: ArrayLike) -> dict[str, float | None]:
    """The accuracy, sensitivity and specificity of yes-or-no predictions."""
    positive = np.asarray(labels) == 1
    right = positive == np.asarray(flagged, dtype=bool)
    among = {"accuracy": right, "sensitivity": right[positive], "specificity": right[~positive]}
    return {name: float(own.mean()) if len(own) else None for name, own in among.items()}


def threshold_for(labels: ArrayLike, scores: ArrayLike, sensitivity: float) -> float | None:
    """The highest threshold at which `score >= threshold` finds that share of the positives."""
    positives = np.sort(np.asarray(scores, dtype=float)[np.asarray(labels) == 1])[::-1]
    if not len(positives):
        return None
    # Rounding can put a whole product just above itself, as in 0.55 × 100, which must not ask for one more.
    needed = max(int(np.ceil(sensitivity * len(positives) - 1e-9)), 1)
    return float(positives[needed - 1])


def fold_aucs(predictions: pd.DataFrame) -> dict[str, Any]:
    """Measure a run's stored predictions fold by fold.

    Args:
        predictions: A frame with `fold`, `label`, and the score in `target`.

    Returns:
        The AUC of each of the `folds`, their `mean` and `sd`, and the `pooled` AUC of all rows.
    """
    folds = {int(fold): auc(own["label"], own["target"]) for fold, own in predictions.groupby("fold")}
    known = [value for value in folds.values() if value is not None]
    return {
        "folds": folds,
        "mean": float(np.mean(known)) if known else None,
        "sd": float(np.std(known, ddof=1)) if len(known) > 1 else None,
        "pooled": auc(predictions["label"], predictions["target"]),
    }


def are_probabilities(rows: pd.DataFrame) -> bool:
    return bool(rows["score"].between(0, 1).all())


def at_half(rows: pd.DataFrame) -> dict[str, float | None] | None:
    """The figures of flagging scores from 0.5 up, which only makes sense of probabilities."""
    if not are_probabilities(rows):
        return None
    return confusion(rows["label"], rows["score"] >= 0.5)


def within_patient(rows: pd.DataFrame) -> dict[str, Any]:
    """Rank each positive among its patient's lesions, from 1. A tie counts against the positive."""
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


def describe_cohort(rows: pd.DataFrame) -> dict[str, Any]:
    """Summarise a cohort, for comparison with another. Each list holds the three quartiles."""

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


def by_seed(values: ArrayLike) -> np.ndarray:
    """Give the values a row for each seed. One model's values become a single row."""
    return np.atleast_2d(np.asarray(values))


def mean_over_seeds(figures: Sequence[Any]) -> Any:
    """Average each number in nested dicts and lists. A number that any seed lacks is left out or None."""
    first = figures[0]
    if all(one == first for one in figures):
        return first
    if any(one is None for one in figures):
        return None
    if isinstance(first, dict):
        shared = [key for key in first if all(key in one for one in figures)]
        return {key: mean_over_seeds([one[key] for one in figures]) for key in shared}
    if isinstance(first, list):
        return [mean_over_seeds(items) for items in zip(*figures, strict=True)]
    return float(np.mean(figures))


def spread_of_aucs(labels: pd.Series, scores: ArrayLike) -> dict[str, Any]:
    """Each seed's pooled AUC, with their mean and standard deviation."""
    aucs = [auc(labels, own) for own in by_seed(scores)]
    known = [value for value in aucs if value is not None]
    deviation = float(np.std(known, ddof=1)) if len(known) > 1 else None
    return {"aucs": aucs, "mean": mean_over_seeds(aucs), "sd": deviation}
