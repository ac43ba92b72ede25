"""A logistic regression over the members' ranks and the metadata, judged by cross-fitting."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from ciffnet.evaluation.controls import filled_ages, normal_scores
from ciffnet.evaluation.metrics import auc

_C = 0.01  # Members are strongly correlated, and weaker regularisation fits their noise.
_FEWEST_OF_A_KIND = 10


def ranked(scores: pd.DataFrame, folds: pd.DataFrame) -> np.ndarray:
    """Each member's normal scores, within its own folds."""
    return np.column_stack(
        [normal_scores(pd.DataFrame({"fold": folds[name]}), scores[name].to_numpy()) for name in scores]
    )


def clinical_features(rows: pd.DataFrame, training: pd.DataFrame) -> np.ndarray:
    """Age, sex and site. The `training` rows decide the categories, and the age where it is unknown."""
    columns = [filled_ages(rows, training)]
    for name in "sex", "site":
        counts = training[name].value_counts().sort_index()
        columns += [rows[name] == value for value in counts.index[counts >= _FEWEST_OF_A_KIND]]
    return np.column_stack(columns).astype(float)


def visit_features(rows: pd.DataFrame) -> np.ndarray:
    """The patient's images and visits, this image's visit, and its images. A visit is a distinct age."""
    age = rows["age"].fillna(-1)
    ages, visit = age.groupby(rows["patient_id"]), age.groupby([rows["patient_id"], age])
    counts = (
        np.log(rows["count"]),
        ages.transform("nunique"),
        ages.rank("dense"),
        np.log(visit.transform("size")),
    )
    return np.column_stack(counts)


class Stack(NamedTuple):
    """The weights are per standard deviation of each feature."""

    mean: np.ndarray
    deviation: np.ndarray
    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> "Stack":
        mean, deviation = features.mean(axis=0), features.std(axis=0)
        deviation[deviation < 1e-9] = np.inf  # A feature that does not vary here tells nothing elsewhere.
        model = LogisticRegression(C=_C, max_iter=1000, tol=1e-6).fit((features - mean) / deviation, labels)
        return cls(mean, deviation, model.coef_[0], float(model.intercept_[0]))

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(expit((features - self.mean) / self.deviation @ self.weights + self.intercept))


def cross_fitted(features: np.ndarray, labels: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Each part's probabilities, from a stack that was fitted on the others."""
    found = np.zeros(len(labels))
    for own in (part == name for name in np.unique(part)):
        found[own] = Stack.fit(features[~own], labels[~own]).probabilities(features[own])
    return found


def best_member(ranks: np.ndarray, labels: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Each part's scores from the member that is best on the others."""
    found = np.zeros(len(labels))
    for own in (part == name for name in np.unique(part)):
        found[own] = ranks[own, np.argmax([auc(labels[~own], one[~own]) or 0 for one in ranks.T])]
    return found
