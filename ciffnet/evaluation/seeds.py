"""Figures of several models that differ only in the seed of their training.

An array of such models' scores has a row for each seed. A figure is the mean of the seeds' figures, and not
the figure of their mean score, which would be that of an ensemble.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ciffnet.evaluation.metrics import auc


def by_seed(values: ArrayLike) -> np.ndarray:
    """With a row for each seed, also where one model's values are given as they are."""
    return np.atleast_2d(np.asarray(values))


def mean_over_seeds(figures: Sequence[Any]) -> Any:
    """The mean of each number in nested dicts and lists. One that any seed lacks is left out or None."""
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
