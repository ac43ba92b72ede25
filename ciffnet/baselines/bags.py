"""Bags of instances: checking them, scaling them, and what all their classifiers share."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_is_fitted

BagList = Sequence[ArrayLike] | np.ndarray
ClassWeight = str | Mapping[Any, float] | None


def _as_array(bag: ArrayLike, number: int) -> np.ndarray:
    try:
        array = np.asarray(bag, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"Bag {number} is ragged or not numeric: it must be a 2-D array.") from None
    if not array.size:
        raise ValueError(f"Bag {number} is empty.")
    if array.ndim != 2:
        raise ValueError(f"Bag {number} has shape {array.shape}, not (instances, features).")
    return array


class Bags:
    """Checked bags, stacked: `x` has every instance, and bag i the `sizes[i]` rows from `starts[i]`."""

    def __init__(self, bags: BagList, features: int | None = None) -> None:
        arrays = []
        for number, bag in enumerate(bags):
            array = _as_array(bag, number)
            features = features or array.shape[1]
            if array.shape[1] != features:
                raise ValueError(
                    f"Bag {number} has {array.shape[1]} features, where {features} are expected."
                )
            arrays.append(array)
        if not arrays:
            raise ValueError("The list of bags is empty.")
        self.x = np.concatenate(arrays)
        self.sizes = np.array([len(array) for array in arrays])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.bag_of = np.repeat(np.arange(len(arrays)), self.sizes)  # each instance's bag
        finite = np.isfinite(self.x).all(axis=1)
        if not finite.all():
            raise ValueError(f"Bag {self.bag_of[~finite][0]} contains NaN or infinity.")

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """From a value for each instance, the highest of each bag."""
        return np.maximum.reduceat(values, self.starts)

    def argmax(self, values: np.ndarray) -> np.ndarray:
        """The row of each bag's highest value."""
        rows = np.where(values == self.maxima(values)[self.bag_of], np.arange(len(values)), len(values))
        return np.minimum.reduceat(rows, self.starts)

    def means(self) -> np.ndarray:
        return np.add.reduceat(self.x, self.starts) / self.sizes[:, None]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.starts[1:])


class BagScaler(TransformerMixin, BaseEstimator):
    """Standardise each feature over all instances.

    Args:
        n_components: Then keep at most this many principal components, scaled to a mean variance of 1.

    Examples:
        >>> bags = [[[1, 10], [3, 30]], [[2, 50]]]
        >>> [bag.shape for bag in BagScaler(n_components=1).fit_transform(bags)]
        [(2, 1), (1, 1)]
    """

    def __init__(self, n_components: int | None = None) -> None:
        self.n_components = n_components

    def fit(self, bags: BagList, y: ArrayLike | None = None) -> Self:
        """Learn the scaling from a list of 2-D arrays, and return the scaler. `y` is ignored."""
        x = Bags(bags).x
        self.n_features_in_ = x.shape[1]
        self.scaler_ = StandardScaler().fit(x)
        self.components_ = None
        if self.n_components is not None:
            pca = PCA(min(self.n_components, *x.shape), random_state=0).fit(self.scaler_.transform(x))
            self.components_ = pca.components_ / (np.sqrt(pca.explained_variance_.mean()) or 1)
        return self

    def transform(self, bags: BagList) -> list[np.ndarray]:
        """Return the scaled bags, as a list of 2-D arrays."""
        check_is_fitted(self)
        stacked = Bags(bags, self.n_features_in_)
        scaled = self.scaler_.transform(stacked.x)
        return stacked.split(scaled if self.components_ is None else scaled @ self.components_.T)


class BagClassifier(ClassifierMixin, BaseEstimator):
    """A bag is as positive as its most positive instance. `classes_[1]` is the positive class."""

    C: float
    class_weight: ClassWeight
    classes_: np.ndarray
    n_features_in_: int

    def fit(self, bags: BagList, y: ArrayLike) -> Self:
        """Fit the model.

        Args:
            bags: A list of arrays of shape (instances, features). Their numbers of instances may differ.
            y: One label for each bag, of any two values.

        Returns:
            The fitted estimator.
        """
        stacked = Bags(bags)
        labels = np.asarray(y)
        if labels.shape != stacked.sizes.shape:
            raise ValueError(f"{len(stacked.sizes)} bags need as many labels, not shape {labels.shape}.")
        if (labels != labels).any():  # Unlike `np.isnan`, this also takes labels that are text.
            raise ValueError("The labels contain NaN.")
        classes = np.unique(labels)
        if len(classes) != 2:
            found = "one class" if len(classes) == 1 else f"{len(classes)} classes"
            raise ValueError(f"The labels need exactly two classes, and have {found}.")
        if not (isinstance(self.C, numbers.Real) and 0 < float(self.C) < np.inf):
            raise ValueError(f"C must be a finite number above 0, not {self.C!r}.")
        cost = self.C * compute_sample_weight(self.class_weight, labels)
        if not (np.isfinite(cost) & (cost > 0)).all():
            raise ValueError(f"class_weight must be finite and above 0, not {self.class_weight!r}.")
        self._fit(stacked, labels == classes[1], cost)
        self.classes_ = classes
        self.n_features_in_ = stacked.x.shape[1]
        return self

    def instance_scores(self, bags: BagList) -> list[np.ndarray]:
        """Return an array for each bag, with the score of each of its instances."""
        stacked = self._checked(bags)
        return stacked.split(self._score(stacked.x))

    def decision_function(self, bags: BagList) -> np.ndarray:
        """Return each bag's score. A bag that scores 0 or more is predicted to be positive."""
        stacked = self._checked(bags)
        return stacked.maxima(self._score(stacked.x))

    def predict(self, bags: BagList) -> np.ndarray:
        """Return each bag's label, which is one of `classes_`."""
        positive = self.decision_function(bags) >= 0
        return self.classes_[positive.astype(int)]

    def _checked(self, bags: BagList) -> Bags:
        check_is_fitted(self)
        return Bags(bags, self.n_features_in_)

    def _fit(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        """Fit to checked bags. `positive` and `cost`, which is C times the class weight, are per bag."""
        raise NotImplementedError

    def _score(self, x: np.ndarray) -> np.ndarray:
        """The score of each row of instances."""
        raise NotImplementedError
