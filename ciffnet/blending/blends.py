"""The blends of the members' out-of-fold scores: their figures, and the one that is written."""

from typing import Any

import numpy as np
import pandas as pd

from ciffnet.blending import stacking
from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.cross_fitting import can_cross_fit, parts
from ciffnet.runs.members import Members
from ciffnet_support.errors import InputError, listing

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
        self._part = parts(members.rows.assign(fold=_first_folds(members)))
        labels = members.rows["label"].to_numpy()
        if not can_cross_fit(labels, self._part):
            raise InputError(
                "A blend is fitted on the other folds, so each class must be in two or more of them."
            )
        ranks = stacking.ranked(members.scores, members.folds)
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
        clinical = np.hstack([ranks, stacking.clinical_features(rows, self._members.rows)])
        return {
            "weighted": ranks,
            "with age, sex and site": clinical,
            "with count and visits too": np.hstack([clinical, stacking.visit_features(rows)]),
        }

    def summary(self) -> dict[str, Any]:
        """What `blend.json` holds."""
        compared = Comparison(self._members.rows.assign(fold=self._part), self.scores)
        names = list(self._members.scores)
        weights = self._stack.weights[: len(names)]  # Those of the metadata follow.
        return {
            "blends": [
                {"name": name, **compared.figures(name), **compared.gain(name, _BEST)} for name in self.scores
            ],
            "written": self.written,
            "weights": dict(zip(names, weights.tolist(), strict=True)),
            "notes": self._notes(),
        }

    def _notes(self) -> list[str]:
        notes = list(self._members.notes)
        if self._members.folds_differ:
            notes.append(
                "The members' folds differ, so a little of each fold's labels leaks in through the weights."
            )
        if self._metadata:
            notes.append(
                "Count and visits describe how images were collected, not skin. --no-metadata leaves all out."
            )
        return notes

    def predict(self, scores: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
        """The written blend, fitted on all folds, of the members' `scores` for the test images in `rows`."""
        if self._metadata:
            _require_metadata(self._members.rows, rows)
        one_fold = pd.DataFrame(0, scores.index, scores.columns)
        inputs = self._inputs(stacking.ranked(scores, one_fold), rows)
        return self._stack.probabilities(inputs[self.written])


def _first_folds(members: Members) -> pd.Series | int:
    """The folds of the first member that has any, or else 0."""
    for _, folds in members.folds.items():
        if folds.nunique() > 1:
            return folds
    return 0


def _require_metadata(training: pd.DataFrame, test: pd.DataFrame) -> None:
    """Refuse test rows that lack what the blend learnt from, since it would score them worse in silence."""
    if lacking := _known_metadata(training) - _known_metadata(test):
        raise InputError(
            f"The test images have no {listing(sorted(lacking))}. Add that, or give --no-metadata."
        )


def _known_metadata(rows: pd.DataFrame) -> set[str]:
    known = {name for name in ("age", "sex", "site") if rows[name].fillna("").ne("").any()}
    if rows["count"].max() > 1:
        known.add("patient_id")
    return known
