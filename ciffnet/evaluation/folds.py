"""Figures fold by fold, and sets of patients for cross-fitting."""

import numpy as np
import pandas as pd

from ciffnet.evaluation.metrics import auc
from tfrecords_tools.folds import balanced_split

_PARTS = 5


def fold_aucs(predictions: pd.DataFrame) -> dict[str, object]:
    """The AUCs of predictions as a run stores them, with the score under `target`."""
    rows = predictions.rename(columns={"target": "score"})
    folds = {int(k): auc(part["label"], part["score"]) for k, part in rows.groupby("fold")}
    defined = [value for value in folds.values() if value is not None]
    return {
        "folds": folds,
        "mean": float(np.mean(defined)) if defined else None,
        "sd": float(np.std(defined, ddof=1)) if len(defined) > 1 else None,
        "pooled": auc(rows["label"], rows["score"]),
    }


def parts(rows: pd.DataFrame) -> np.ndarray:
    """Sets of whole patients, for fitting on some and applying to others: the folds, if they are such."""
    if (
        "fold" in rows
        and rows["fold"].nunique() > 1
        and rows.groupby("patient_id")["fold"].nunique().max() == 1
    ):
        return rows["fold"].to_numpy()
    return balanced_split(pd.factorize(rows["patient_id"], sort=True)[0], rows["label"].to_numpy(), _PARTS, 0)
