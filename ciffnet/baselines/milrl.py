"""The mi-SVM model, solved by its own heuristic or by Lagrangian relaxation (MIL-RL)."""

import warnings
from typing import NamedTuple

import numpy as np

from ciffnet.baselines.bags import BagClassifier, Bags, ClassWeight
from ciffnet.baselines.hinge import linear_svm

_FLAT = 1e-3  # The margin is 1, so scores that span less than this come from w = 0.
_PATIENCE = 5  # The relaxation ends after so many rounds without a gain.
_GUESSES = 12  # Each SVM starts from the best of this many earlier ones.
_FITS_PER_ROUND = 4  # The relaxation may fit so many SVMs a round on average, which bounds its time.
_GAIN = 1e-3  # A loop ends when a round improves its objective by less than this share.


class CollapseWarning(UserWarning):
    """Scoring all instances alike fits the bags better than any hyperplane that was found."""


class _Plane(NamedTuple):
    w: np.ndarray
    b: float
    labels: np.ndarray  # of the instances, with a +1 in each positive bag
    objective: float
    flat: bool  # whether it scores all instances alike


def _hinge(margins: np.ndarray) -> np.ndarray:
    return np.maximum(1 - margins, 0)


def _signs(positive: np.ndarray) -> np.ndarray:
    return np.where(positive, 1, -1).astype(np.int8)


class _Search:
    """Fits SVMs to labellings of the instances, and keeps the best feasible solutions that it meets."""

    def __init__(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        self.bags, self.positive = bags, positive
        self.free = positive[bags.owner]  # Only in a positive bag may an instance have either label.
        self.cost = cost[bags.owner]
        self.bag_labels = _signs(self.free)
        self.planes: dict[bytes, _Plane] = {}

    def fit(self, labels: np.ndarray) -> _Plane:
        """The SVM of `labels`, repaired: labels follow its signs, and each positive bag's top is +1."""
        key = np.packbits(labels > 0).tobytes()
        if key not in self.planes:
            recent = [(plane.w, plane.b) for plane in self.planes.values() if not plane.flat][-_GUESSES:]
            guess = min(recent, key=lambda wb: self.objective(wb[0], wb[1], labels), default=None)
            w, b = linear_svm(self.bags.x, labels, self.cost, guess)
            scores = self.bags.x @ w + b
            repaired = _signs(self.free & (scores > 0))
            repaired[self.bags.top(scores)[self.positive]] = 1
            self.planes[key] = _Plane(w, b, repaired, self.objective(w, b, repaired), np.ptp(scores) < _FLAT)
        return self.planes[key]

    def objective(self, w: np.ndarray, b: float, labels: np.ndarray) -> float:
        return float(w @ w / 2 + self.cost @ _hinge(labels * (self.bags.x @ w + b)))

    def best(self, flat_too: bool = False) -> _Plane:
        """The plane of least objective. Unless `flat_too`, any plane is preferred to a flat one."""
        return min(self.planes.values(), key=lambda plane: (plane.flat and not flat_too, plane.objective))

    def alternate(self, labels: np.ndarray, most: int) -> None:
        """Fit and repair until nothing more is gained."""
        before = np.inf
        for _ in range(most):
            plane = self.fit(labels)
            if plane.flat or plane.objective > before * (1 - _GAIN):
                break
            labels = plane.labels
            before = plane.objective

    def relax(self, labels: np.ndarray, prices: np.ndarray, most: int) -> tuple[np.ndarray, float]:
        """Descend on the objective + Σ price·(1 − positive labels in the bag). Return labels and value."""
        value = np.inf
        for _ in range(most):
            plane = self.fit(labels)
            scores = self.bags.x @ plane.w + plane.b
            # An instance is labelled +1 if that adds less to its loss than its bag's price.
            worth = self.cost * (_hinge(scores) - _hinge(-scores)) < prices[self.bags.owner]
            labels = _signs(self.free & worth)
            before = value
            value = self.objective(plane.w, plane.b, labels) + prices @ self.shortfall(labels)
            if before - value < _GAIN * abs(value):
                break
        return labels, value

    def shortfall(self, labels: np.ndarray) -> np.ndarray:
        """For each positive bag, 1 less its number of +1 labels. For each negative bag, 0."""
        return np.where(self.positive, 1 - np.bincount(self.bags.owner, labels > 0), 0)


class MISVM(BagClassifier):
    """mi-SVM (Andrews et al., 2002): a hyperplane and a label for every instance, found in turns.

    It minimises ½‖w‖² + C·Σ hinge(label·(w·x + b)), with all labels −1 in a negative bag and at least one
    +1 in a positive bag. On a weak signal w = 0 can be best: then it warns with `CollapseWarning`, and
    keeps the best hyperplane that it met, if it met any.

    Args:
        C: The price of errors.
        class_weight: None, "balanced" or a dict: a factor on each bag's errors.
        max_iter: Most rounds of any one loop.

    Attributes:
        coef_, intercept_: The hyperplane.
        instance_labels_: For each training bag, its instances' labels, −1 or +1.
        objective_: The objective of those.
        collapsed_: Whether it warned.
    """

    def __init__(self, C: float = 0.1, *, class_weight: ClassWeight = None, max_iter: int = 20) -> None:
        self.C = C
        self.class_weight = class_weight
        self.max_iter = max_iter

    def _fit(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        if self.max_iter < 1:
            raise ValueError("max_iter must be 1 or more.")
        search = _Search(bags, positive, cost)
        self._explore(search)
        best = search.best()
        self.coef_ = np.zeros_like(best.w) if best.flat else best.w
        self.intercept_ = best.b
        self.instance_labels_ = bags.split(best.labels)
        self.objective_ = best.objective
        self.collapsed_ = bool(search.best(flat_too=True).flat)
        if self.collapsed_:
            kept = "all bags score alike" if best.flat else "it keeps the best hyperplane that it met instead"
            message = f"{type(self).__name__} collapsed to w = 0, since the signal is weak: {kept}."
            warnings.warn(message, CollapseWarning, stacklevel=3)

    def _explore(self, search: _Search) -> None:
        search.alternate(search.bag_labels, self.max_iter)

    def _score(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coef_ + self.intercept_


class MILRL(MISVM):
    """MIL-RL (Astorino, Fuduli and Gaudioso, 2019): the model of `MISVM`, by Lagrangian relaxation.

    "At least one +1" gets a price in each positive bag, which subgradient steps adjust. Every fit is
    repaired to a feasible solution, and the best is polished as mi-SVM would. The arguments and
    attributes are those of `MISVM`.
    """

    def _explore(self, search: _Search) -> None:
        labels = search.bag_labels
        prices = np.zeros(len(search.positive))
        lowest = np.inf
        idle = 0  # rounds since the last gain
        for _ in range(self.max_iter):
            labels, relaxed = search.relax(labels, prices, self.max_iter)
            best = search.best(flat_too=True).objective
            idle = 0 if best < lowest * (1 - _GAIN) else idle + 1
            lowest = min(lowest, best)
            if len(search.planes) >= _FITS_PER_ROUND * self.max_iter:
                break
            direction = search.shortfall(labels)
            direction[(prices == 0) & (direction < 0)] = 0  # No price can fall below 0.
            if not direction.any() or best - relaxed < 1e-4 * best or idle == _PATIENCE:
                break
            prices = np.maximum(prices + (best - relaxed) * direction / (direction @ direction), 0)
        search.alternate(search.best().labels, self.max_iter)
