"""The blends of the members' out-of-fold scores: their figures, and the one that is written."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.blending import stacking
from ciffnet.evaluation.comparison import SIDE_BY_SIDE, Comparison
from ciffnet.evaluation.cross_fitting import can_cross_fit, parts
from ciffnet.runs.members import Members
from tfrecords_tools._support.errors import InputError

_BEST = "best member"


class Blends:
    """Blends of ever more inputs, each fitted on the other folds. The last has them all, and is written.

    Attributes:
        scores: Each blend's out-of-fold scores, by its name.
        written: The name of the last.
    """

    def __init__(self, members: Members, metadata: bool) -> None:
        self._members = members
        self._metadata = metadata
        self._names = members.by_content  # No figure may depend on the order in which they were given.
        self._part = parts(members.rows.assign(fold=_commonest_folds(members.folds[self._names])))
        labels = members.rows["label"].to_numpy()
        if not can_cross_fit(labels, self._part):
            raise InputError(
                "A blend is fitted on the other folds, so each class must be in two or more of them."
            )
        ranks = stacking.ranked(members.scores[self._names], members.folds)
        self.scores = {_BEST: stacking.best_member(ranks, labels, self._part), "mean": ranks.mean(axis=1)}
        inputs = self._inputs(ranks, members.rows)
        for name, features in inputs.items():
            self.scores[name] = stacking.cross_fitted(features, labels, self._part)
        self.written = list(inputs)[-1]
        self._stack = stacking.Stack.fit(inputs[self.written], labels)

    def _inputs(self, ranks: np.ndarray, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        """The features of each blend that is a regression, by the blend's name."""
        if not self._metadata:
            return {"weighted": ranks}
        clinical, visits = stacking.metadata_features(rows, self._members.rows)
        return {
            "weighted": ranks,
            "with age, sex and site": np.hstack([ranks, clinical]),
            "with count and visits too": np.hstack([ranks, clinical, visits]),
        }

    def summary(self) -> dict[str, Any]:
        """What `blend.json` holds."""
        compared = Comparison(self._members.rows.assign(fold=self._part), self.scores)
        weights = dict(zip(self._names, self._stack.weights.tolist(), strict=False))  # The metadata's follow.
        return {
            "blends": [
                {"name": name, **compared.figures(name, SIDE_BY_SIDE), **compared.gain(name, _BEST)}
                for name in self.scores
            ],
            "written": self.written,
            "weights": {name: weights[name] for name in self._members.scores},
            "notes": self._notes(),
        }

    def _notes(self) -> list[str]:
        notes = list(self._members.notes)
        if self._members.folds_differ:
            notes.append("The members' folds differ, so the blend is cross-fitted on the commonest ones.")
        if self._metadata:
            notes.append(
                "Count and visits describe how images were collected, not skin. --no-metadata leaves all out."
            )
        return notes

    def predict(self, scores: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
        """The written blend, fitted on all folds, of the members' `scores` for the test images in `rows`."""
        one_fold = pd.DataFrame(0, scores.index, scores.columns)
        inputs = self._inputs(stacking.ranked(scores[self._names], one_fold), rows)
        return self._stack.probabilities(inputs[self.written])


def _commonest_folds(folds: pd.DataFrame) -> pd.Series | int:
    """The folds that most members share, however they number them, or 0 if no member has any."""
    divisions = {name: pd.factorize(own)[0].tobytes() for name, own in folds.items() if own.nunique() > 1}
    if not divisions:
        return 0
    sharing = Counter(divisions.values())
    return folds[max(divisions, key=lambda name: sharing[divisions[name]])]
