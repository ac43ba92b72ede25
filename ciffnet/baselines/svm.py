"""The SVM baselines: one on each bag's mean, and the mi-SVM model with its two ways to solve it.

`MISVM` uses the model's own heuristic, and `MILRL` Lagrangian relaxation.
"""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.svm import SVC

from ciffnet.baselines.bags import BagClassifier, BagList, Bags, ClassWeight
from ciffnet.baselines.solver import linear_svm

_FLAT_RANGE = 1e-3  # The margin is 1, so scores that span less than this come from w = 0.
_PATIENCE = 5  # The relaxation ends after so many rounds without a gain.
_GUESSES = 12  # Each SVM starts from the best of this many earlier ones.
_FITS_PER_ROUND = 4  # The relaxation may fit so many SVMs a round on average, which bounds its time.
_MIN_GAIN = 1e-3  # A loop ends when a round improves its objective by less than this share.


class CollapseWarning(UserWarning):
    """Scoring all instances alike fits the bags better than any hyperplane that was found."""


class BagSVM(BagClassifier):
    """An SVM on each bag's mean. An instance's score is that of a bag with it alone.

    Args:
        C: The penalty on errors, as in scikit-learn's `SVC`.
        kernel: "linear" or "rbf".
        gamma: The RBF kernel's coefficient, as in `SVC`.
        class_weight: None, "balanced" or a dict: a factor on each bag's error.

    Examples:
        >>> import numpy as np
        >>> bags = np.random.default_rng(0).normal(size=(40, 5, 3))
        >>> labels = np.arange(40) % 2
        >>> bags[labels == 1, 0] += 6  # One instance of each positive bag stands out.
        >>> model = BagSVM().fit(bags, labels)
        >>> model.predict(bags[:4]).tolist()
        [0, 1, 0, 1]
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        kernel: str = "linear",
        gamma: float | str = "scale",
        class_weight: ClassWeight = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.gamma = gamma
        self.class_weight = class_weight

    def decision_function(self, bags: BagList) -> np.ndarray:
        means = self._checked(bags).means()
        return self._score(means)

    def _fit(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        if self.kernel == "linear":
            self.coef_, self.intercept_ = linear_svm(bags.means(), np.where(positive, 1, -1), cost)
        elif self.kernel == "rbf":
            # The fit is not random, but without a seed `SVC` would draw one from NumPy's global generator.
            svc = SVC(C=1, gamma=self.gamma, random_state=0)
            self.svc_ = svc.fit(bags.means(), positive, sample_weight=cost)
        else:
            raise ValueError(f"kernel must be 'linear' or 'rbf', not {self.kernel!r}.")

    def _score(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coef_ + self.intercept_ if self.kernel == "linear" else self.svc_.decision_function(x)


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
    """Fits SVMs to labellings of the instances, and keeps the feasible solutions that it finds."""

    def __init__(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        self.bags, self.positive = bags, positive
        self.free = positive[bags.bag_of]  # Only in a positive bag may an instance have either label.
        self.cost = cost[bags.bag_of]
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
            repaired[self.bags.argmax(scores)[self.positive]] = 1
            self.planes[key] = _Plane(
                w, b, repaired, self.objective(w, b, repaired), np.ptp(scores) < _FLAT_RANGE
            )
        return self.planes[key]

    def objective(self, w: np.ndarray, b: float, labels: np.ndarray) -> float:
        return float(w @ w / 2 + self.cost @ _hinge(labels * (self.bags.x @ w + b)))

    def best(self, allow_flat: bool = False) -> _Plane:
        """The plane of least objective. Unless `allow_flat`, any plane is preferred to a flat one."""
        return min(self.planes.values(), key=lambda plane: (plane.flat and not allow_flat, plane.objective))

    def alternate(self, labels: np.ndarray, max_iter: int) -> None:
        """Fit and repair until nothing more is gained."""
        before = np.inf
        for _ in range(max_iter):
            plane = self.fit(labels)
            if plane.flat or plane.objective > before * (1 - _MIN_GAIN):
                break
            labels = plane.labels
            before = plane.objective

    def relax(self, labels: np.ndarray, multipliers: np.ndarray, max_iter: int) -> tuple[np.ndarray, float]:
        """Descend on the Lagrangian, which is the objective + Σ multiplier·violation.

        Returns the labels at which it stops, and its value there.
        """
        value = np.inf
        for _ in range(max_iter):
            plane = self.fit(labels)
            scores = self.bags.x @ plane.w + plane.b
            # An instance is labelled +1 if that adds less to its loss than its bag's multiplier.
            added_loss = self.cost * (_hinge(scores) - _hinge(-scores))
            labels = _signs(self.free & (added_loss < multipliers[self.bags.bag_of]))
            before = value
            value = self.objective(plane.w, plane.b, labels) + multipliers @ self.violations(labels)
            if before - value < _MIN_GAIN * abs(value):
                break
        return labels, value

    def violations(self, labels: np.ndarray) -> np.ndarray:
        """For each positive bag, 1 less its number of +1 labels. For each negative bag, 0."""
        return np.where(self.positive, 1 - np.bincount(self.bags.bag_of, labels > 0), 0)


class MISVM(BagClassifier):
    """mi-SVM (Andrews et al., 2002): a hyperplane and a label for every instance, found in turns.

    It minimises ½‖w‖² + C·Σ hinge(label·(w·x + b)), with all labels −1 in a negative bag and at least one
    +1 in a positive bag. On a weak signal w = 0 can be best: then it warns with `CollapseWarning`, and
    keeps the best hyperplane that it found, if it found any.

    Args:
        C: The penalty on errors, as in scikit-learn's `SVC`.
        class_weight: None, "balanced" or a dict: a factor on each bag's errors.
        max_iter: The maximum number of rounds in any one loop.

    Attributes:
        coef_, intercept_: The hyperplane.
        instance_labels_: For each training bag, its instances' labels, −1 or +1.
        objective_: The objective at that hyperplane and those labels.
        collapsed_: Whether it warned.

    Examples:
        >>> import numpy as np
        >>> bags = np.random.default_rng(0).normal(size=(40, 5, 3))
        >>> labels = np.arange(40) % 2
        >>> bags[labels == 1, 0] += 6  # One instance of each positive bag stands out.
        >>> model = MISVM(C=1).fit(bags, labels)
        >>> model.predict(bags[:4]).tolist()
        [0, 1, 0, 1]
    """

    def __init__(self, C: float = 0.1, *, class_weight: ClassWeight = None, max_iter: int = 20) -> None:
        self.C = C
        self.class_weight = class_weight
        self.max_iter = max_iter

    def _fit(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        if self.max_iter < 1:
            raise ValueError("max_iter must be 1 or more.")
        search = _Search(bags, positive, cost)
        self._optimise(search)
        best = search.best()
        self.coef_ = np.zeros_like(best.w) if best.flat else best.w
        self.intercept_ = best.b
        self.instance_labels_ = bags.split(best.labels)
        self.objective_ = best.objective
        self.collapsed_ = bool(search.best(allow_flat=True).flat)
        if self.collapsed_:
            kept = "all bags score alike" if best.flat else "it keeps the best other hyperplane instead"
            message = f"{type(self).__name__} collapsed to w = 0, since the signal is weak: {kept}."
            warnings.warn(message, CollapseWarning, stacklevel=3)

    def _optimise(self, search: _Search) -> None:
        search.alternate(search.bag_labels, self.max_iter)

    def _score(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coef_ + self.intercept_


class MILRL(MISVM):
    """MIL-RL (Astorino, Fuduli and Gaudioso, 2019): the model of `MISVM`, by Lagrangian relaxation.

    The constraint "at least one +1" gets a multiplier in each positive bag, which subgradient steps adjust.
    Every fit is repaired to a feasible solution, and the best is refined as mi-SVM would. The attributes
    are those of `MISVM`.

    Args:
        C: The penalty on errors, as in scikit-learn's `SVC`.
        class_weight: None, "balanced" or a dict: a factor on each bag's errors.
        max_iter: The maximum number of rounds in any one loop.

    Examples:
        >>> import numpy as np
        >>> bags = np.random.default_rng(0).normal(size=(40, 5, 3))
        >>> labels = np.arange(40) % 2
        >>> bags[labels == 1, 0] += 6  # One instance of each positive bag stands out.
        >>> model = MILRL(C=1).fit(bags, labels)
        >>> model.predict(bags[:4]).tolist()
        [0, 1, 0, 1]
    """

    def _optimise(self, search: _Search) -> None:
        labels = search.bag_labels
        multipliers = np.zeros(len(search.positive))
        lowest = np.inf
        idle = 0  # rounds since the last gain
        for _ in range(self.max_iter):
            labels, relaxed = search.relax(labels, multipliers, self.max_iter)
            best = search.best(allow_flat=True).objective
            idle = 0 if best < lowest * (1 - _MIN_GAIN) else idle + 1
            lowest = min(lowest, best)
            if len(search.planes) >= _FITS_PER_ROUND * self.max_iter:
                break
            direction = search.violations(labels)
            direction[(multipliers == 0) & (direction < 0)] = 0  # No multiplier can fall below 0.
            if not direction.any() or best - relaxed < 1e-4 * best or idle == _PATIENCE:
                break
            step = (best - relaxed) * direction / (direction @ direction)
            multipliers = np.maximum(multipliers + step, 0)
        search.alternate(search.best().labels, self.max_iter)
