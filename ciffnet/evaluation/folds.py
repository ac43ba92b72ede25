"""Figures fold by fold."""

import numpy as np
import pandas as pd

from ciffnet.evaluation.metrics import auc


def fold_aucs(predictions: pd.DataFrame) -> dict[str, object]:
    """The AUCs of predictions as a run stores them, with the score under `target`."""
    rows = predictions.rename(columns={"target": "score"})
    folds = {int(fold): auc(own["label"], own["score"]) for fold, own in rows.groupby("fold")}
    defined = [value for value in folds.values() if value is not None]
    return {
        "folds": folds,
        "mean": float(np.mean(defined)) if defined else None,
        "sd": float(np.std(defined, ddof=1)) if len(defined) > 1 else None,
        "pooled": auc(rows["label"], rows["score"]),
    }
