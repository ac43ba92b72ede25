"""A logistic regression over the members' ranks and the metadata, judged by cross-fitting."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from ciffnet.evaluation.controls import FEWEST_OF_A_KIND, filled_ages, normal_scores
from ciffnet.evaluation.cross_fitting import cross_predict
from ciffnet.evaluation.metrics import auc
from tfrecords_tools import metadata

_C = 0.01  # Members are strongly correlated, and weaker regularisation fits their noise.


def ranked(scores: pd.DataFrame, folds: pd.DataFrame) -> np.ndarray:
    """Each member's normal scores, within its own folds."""
    return np.column_stack(
        [normal_scores(pd.DataFrame({"fold": folds[name]}), scores[name].to_numpy()) for name in scores]
    )


def _as_read(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with age, sex and site as every model reads them. An unknown word is a blank."""
    categories = {name: metadata.category_of(rows[name], name).fillna("") for name in metadata.CATEGORIES}
    return rows.assign(age=rows["age"].where(rows["age"] >= 0).clip(upper=metadata.OLDEST), **categories)


def metadata_features(rows: pd.DataFrame, training: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The clinical features and those of visits, each clipped to its range in the `training` rows.

    The regression is linear, so a patient with far more lesions than any it saw would swamp the scores.
    """
    rows, training = _as_read(rows), _as_read(training)
    return (
        _clipped(clinical_features(rows, training), clinical_features(training, training)),
        _clipped(visit_features(rows), visit_features(training)),
    )


def _clipped(features: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(features, seen.min(axis=0), seen.max(axis=0)))


def clinical_features(rows: pd.DataFrame, training: pd.DataFrame) -> np.ndarray:
    """Age, sex and site. The `training` rows decide the categories, and the age where it is unknown."""
    columns = [filled_ages(rows, training)]
    for name in "sex", "site":
        counts = training[name].value_counts().sort_index()
        columns += [rows[name] == value for value in counts.index[counts >= FEWEST_OF_A_KIND]]
    return np.column_stack(columns).astype(float)


def visit_features(rows: pd.DataFrame) -> np.ndarray:
    """How the patient's images were collected. A visit is a distinct age, since tables give no dates."""
    age = rows["age"].fillna(-1)
    by_patient = age.groupby(rows["patient_id"])
    visits = by_patient.transform("nunique")
    visit_number = by_patient.rank("dense")
    images_in_visit = age.groupby([rows["patient_id"], age]).transform("size")
    return np.column_stack([np.log(rows["count"]), visits, visit_number, np.log(images_in_visit)])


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
        # A matrix product may round a row by its place in the array, and so part images that are tied.
        terms = (features - self.mean) / self.deviation * self.weights
        return np.asarray(expit(terms.sum(axis=1) + self.intercept))


def cross_fitted(features: np.ndarray, labels: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Each part's probabilities, from a stack that was fitted on the others."""

    def stack(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        return Stack.fit(features[training], labels[training]).probabilities(features[held_out])

    return cross_predict(stack, part)


def best_member(ranks: np.ndarray, labels: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Each part's scores from the member that is best on the others."""

    def choose(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        aucs = [auc(labels[training], member[training]) or 0 for member in ranks.T]
        return ranks[held_out, np.argmax(aucs)]

    return cross_predict(choose, part)
