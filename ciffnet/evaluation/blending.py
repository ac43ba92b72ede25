"""Blends several models with a logistic regression over their ranks and the metadata.

Every figure is cross-fitted, even the choice of the best single model.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.controls import FEWEST_IN_CATEGORY, filled_ages, normal_scores
from ciffnet.evaluation.cross_fitting import can_cross_fit, cross_predict, parts
from ciffnet.evaluation.metrics import auc
from ciffnet.evaluation.model_scores import ModelScores
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.tables import metadata

_BEST = "best member"  # the name under which blend.json has the best single model
# The models are strongly correlated, and weaker regularisation would fit their noise.
_INVERSE_REGULARISATION = 0.01


class Blends:
    """Fits the blends: the best model, the mean, a weighted mean, and that with more and more metadata.

    Args:
        models: The models' out-of-fold scores.
        metadata: Whether to add age, sex, site, and the patient's numbers of images and visits.

    Attributes:
        scores: Each blend's out-of-fold scores, by its name.
        written: The name of the last blend, which has all the inputs and is the one that is written.
    """

    def __init__(self, models: ModelScores, metadata: bool) -> None:
        self._models = models
        self._metadata = metadata
        self._names = models.canonical_order  # No figure may depend on the order in which they were given.
        self._part = parts(models.rows.assign(fold=_commonest_folds(models.folds[self._names])))
        labels = models.rows["label"].to_numpy()
        if not can_cross_fit(labels, self._part):
            raise InputError(
                "A blend is fitted on the other folds, so each class must be in two or more of them."
            )
        ranks = ranked(models.scores[self._names], models.folds)
        self.scores = {_BEST: _best_model(ranks, labels, self._part), "mean": ranks.mean(axis=1)}
        inputs = self._inputs(ranks, models.rows)
        for name, features in inputs.items():
            self.scores[name] = _cross_fitted(features, labels, self._part)
        self.written = list(inputs)[-1]
        self._regression = _Regression.fit(inputs[self.written], labels)

    def _inputs(self, ranks: np.ndarray, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        """The features of each blend that is a regression, by the blend's name."""
        if not self._metadata:
            return {"weighted": ranks}
        clinical, visits = metadata_features(rows, self._models.rows)
        return {
            "weighted": ranks,
            "with age, sex and site": np.hstack([ranks, clinical]),
            "with count and visits too": np.hstack([ranks, clinical, visits]),
        }

    def summary(self) -> dict[str, Any]:
        """The blends' figures and the models' weights, for `blend.json`."""
        compared = Comparison(self._models.rows.assign(fold=self._part), self.scores)
        # The metadata's weights come after the models', and are not reported.
        weights = dict(zip(self._names, self._regression.weights.tolist(), strict=False))
        return {
            "blends": [compared.summary(name, over=_BEST) for name in self.scores],
            "written": self.written,
            "weights": {name: weights[name] for name in self._models.scores},
            "notes": self._notes(),
        }

    def _notes(self) -> list[str]:
        notes = [
            *self._models.notes,
            "Scores are ranked within folds first, so pooled AUCs differ from `compare`'s.",
        ]
        if self._models.folds_differ:
            notes.append("The models' folds differ, so the blend is cross-validated on the commonest.")
        if self._metadata:
            notes.append(
                "A patient's numbers of images and of visits (distinct ages) describe how the data was "
                "collected. --no-metadata leaves them out, and age, sex and site too."
            )
        return notes

    def predict(self, scores: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
        """Blend the models' `scores` of the test images in `rows`, by the regression fitted on all folds."""
        one_fold = pd.DataFrame(0, scores.index, scores.columns)
        inputs = self._inputs(ranked(scores[self._names], one_fold), rows)
        return self._regression.probabilities(inputs[self.written])


def _commonest_folds(folds: pd.DataFrame) -> pd.Series | int:
    """The folds that most models share, however they number them, or 0 if no model has any."""
    divisions = {name: pd.factorize(own)[0].tobytes() for name, own in folds.items() if own.nunique() > 1}
    if not divisions:
        return 0
    sharing = Counter(divisions.values())
    return folds[max(divisions, key=lambda name: sharing[divisions[name]])]


def ranked(scores: pd.DataFrame, folds: pd.DataFrame) -> np.ndarray:
    """Replace each model's scores by the normal quantiles of their ranks within that model's folds."""
    return np.column_stack(
        [normal_scores(pd.DataFrame({"fold": folds[name]}), scores[name].to_numpy()) for name in scores]
    )


def _normalise_metadata(rows: pd.DataFrame) -> pd.DataFrame:
    """Map sex and site to the categories that every model takes, and limit age to its range."""
    categories = {name: metadata.category_of(rows[name], name).fillna("") for name in metadata.CATEGORIES}
    return rows.assign(age=rows["age"].where(rows["age"] >= 0).clip(upper=metadata.OLDEST), **categories)


def metadata_features(rows: pd.DataFrame, training: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The clinical features and those of visits, each clipped to its range in the `training` rows.

    The regression is linear, so a patient with far more lesions than any it saw would swamp the scores.
    """
    rows, training = _normalise_metadata(rows), _normalise_metadata(training)
    clinical, visits = _clinical_features(training, training), _visit_features(training)
    return (
        np.clip(_clinical_features(rows, training), clinical.min(axis=0), clinical.max(axis=0)),
        np.clip(_visit_features(rows), visits.min(axis=0), visits.max(axis=0)),
    )


def _clinical_features(rows: pd.DataFrame, training: pd.DataFrame) -> np.ndarray:
    """Age, sex and site. The `training` rows decide the categories, and the age where it is unknown."""
    columns = [filled_ages(rows, training)]
    for name in "sex", "site":
        counts = training[name].value_counts().sort_index()
        columns += [rows[name] == value for value in counts.index[counts >= FEWEST_IN_CATEGORY]]
    return np.column_stack(columns).astype(float)


def _visit_features(rows: pd.DataFrame) -> np.ndarray:
    """How the patient's images were collected."""
    counts = np.log(rows["count"]), rows["visits"], rows["visit"], np.log(rows["images_in_visit"])
    return np.column_stack(counts)


class _Regression(NamedTuple):
    """A logistic regression on standardised features, so that weights are per standard deviation."""

    mean: np.ndarray
    deviation: np.ndarray
    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> "_Regression":
        mean, deviation = features.mean(axis=0), features.std(axis=0)
        deviation[deviation < 1e-9] = np.inf  # A feature that does not vary here tells nothing elsewhere.
        model = LogisticRegression(C=_INVERSE_REGULARISATION, max_iter=1000, tol=1e-6)
        model.fit((features - mean) / deviation, labels)
        return cls(mean, deviation, model.coef_[0], float(model.intercept_[0]))

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        # A matrix product may round equal rows differently, which would break ties between images.
        terms = (features - self.mean) / self.deviation * self.weights
        return np.asarray(expit(terms.sum(axis=1) + self.intercept))


def _cross_fitted(features: np.ndarray, labels: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Each part's probabilities, from a regression that was fitted on the others."""

    def regress(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        return _Regression.fit(features[training], labels[training]).probabilities(features[held_out])

    return cross_predict(regress, part)


def _best_model(ranks: np.ndarray, labels: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Each part's scores from the model that is best on the others."""

    def choose(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        aucs = [auc(labels[training], model[training]) or 0 for model in ranks.T]
        return ranks[held_out, np.argmax(aucs)]

    return cross_predict(choose, part)
