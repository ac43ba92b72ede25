"""Greedy selection among blocks of features, by ridge regression on their Gram matrices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve
from sklearn.metrics import roc_auc_score

_RIDGE = 1.0  # times the number of features
LEAST_GAIN = 0.002


class Task(NamedTuple):
    """Rows are those of the main records, followed by those of the other sets.

    Attributes:
        grams: Each candidate's products of all rows with the main ones, standardised on the main ones.
        folds: Those of the main rows.
        others: The rows of each other set.
    """

    grams: Mapping[str, np.ndarray]
    labels: np.ndarray
    folds: np.ndarray
    others: Sequence[np.ndarray]

    def aucs(self, names: Sequence[str], rows: np.ndarray) -> list[float]:
        """With only these main rows: their mean AUC in cross-validation, and then each other set's."""
        gram, folds = sum(self.grams[name] for name in names), self.folds[rows]
        assert isinstance(gram, np.ndarray)
        within = [self._aucs(gram, rows[folds != fold], [rows[folds == fold]]) for fold in np.unique(folds)]
        return [float(np.mean(within)), *self._aucs(gram, rows, self.others)]

    def _aucs(self, gram: np.ndarray, train: np.ndarray, tests: Sequence[np.ndarray]) -> list[float]:
        own = gram[np.ix_(train, train)]
        penalised = own + _RIDGE * own.diagonal().mean() * np.eye(len(train))
        dual = solve(penalised, self.labels[train] - self.labels[train].mean(), assume_a="pos")
        return [roc_auc_score(self.labels[test], gram[np.ix_(test, train)] @ dual) for test in tests]

    def choose(self, rows: np.ndarray) -> list[str]:
        """Add the candidate that most raises the mean of `aucs`, until none gains enough."""
        chosen: list[str] = []
        reached = 0.0
        while left := [name for name in self.grams if name not in chosen]:
            best, name = max((float(np.mean(self.aucs([*chosen, name], rows))), name) for name in left)
            if best < reached + LEAST_GAIN:
                break
            chosen, reached = [*chosen, name], best
        return chosen
