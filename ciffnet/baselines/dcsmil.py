"""DC-SMIL: a sphere that touches every positive bag and no negative one."""

from math import ceil
from typing import NamedTuple

import numpy as np
from sklearn.metrics import euclidean_distances, roc_curve

from ciffnet.baselines.bags import BagClassifier, Bags, ClassWeight
from ciffnet.baselines.solver import QuadraticProgram, minimise

_MAX_CANDIDATES = 2000
_CANDIDATES_AT_ONCE = 64


class _Descent(NamedTuple):
    centre: np.ndarray
    radius_squared: float
    objectives: list[float]


class DCSMIL(BagClassifier):
    """Spherical multiple-instance learning (Vocaturo et al., SEBD 2021, equation 2).

    It minimises r² + C·(how deep each negative bag reaches into the sphere + how far each positive bag
    stays outside), in squared distances. An instance scores r² − ‖x − w‖².

    Args:
        C: The penalty on errors. It must exceed 1 / the positive bags' total weight.
        class_weight: None, "balanced" or a dict: a factor on each bag's error.
        n_starts: Descents to make: from the positive instances' mean, then from promising instances.
        max_iter: The maximum number of steps in one descent.
        tol: A descent stops when a step lowers the objective by less than this fraction.
        tune_threshold: The sphere has no margin. Shift scores to the best balanced accuracy in training.

    Attributes:
        center_, radius_: The sphere.
        objective_, objective_history_: Equation 2 at the end, and after each step of the best descent.
        threshold_: What is subtracted from scores; 0 unless it is tuned.

    Examples:
        >>> import numpy as np
        >>> bags = np.random.default_rng(0).normal(size=(40, 5, 3))
        >>> labels = np.arange(40) % 2
        >>> bags[labels == 1, 0] += 6  # One instance of each positive bag stands out.
        >>> model = DCSMIL(tune_threshold=True).fit(bags, labels)
        >>> model.predict(bags[:4]).tolist()
        [0, 1, 0, 1]
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        class_weight: ClassWeight = None,
        n_starts: int = 5,
        max_iter: int = 50,
        tol: float = 1e-6,
        tune_threshold: bool = False,
    ) -> None:
        self.C = C
        self.class_weight = class_weight
        self.n_starts = n_starts
        self.max_iter = max_iter
        self.tol = tol
        self.tune_threshold = tune_threshold

    def _fit(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        if self.n_starts < 1 or self.max_iter < 1:
            raise ValueError("n_starts and max_iter must be 1 or more.")
        if cost[positive].sum() <= 1 + 1e-9:
            raise ValueError(
                f"C = {self.C:g} makes DC-SMIL's subproblem unbounded: with these {positive.sum()} positive "
                f"bags it must exceed {self.C / cost[positive].sum():g}."
            )
        origin = bags.x.mean(axis=0)
        bags.x = bags.x - origin
        visited: set[bytes] = set()
        descents = [self._descend(bags, positive, cost, w, visited) for w in self._starts(bags, positive)]
        distinct = [descent for descent in descents if descent.objectives]
        best = min(distinct, key=lambda descent: descent.objectives[-1])
        self.center_ = best.centre + origin
        self.radius_ = float(np.sqrt(best.radius_squared))
        self.objective_ = best.objectives[-1]
        self.objective_history_ = np.array(best.objectives)
        self.threshold_ = 0.0
        if self.tune_threshold:
            self.threshold_ = _best_threshold(positive, bags.maxima(self._score(bags.x + origin)))

    def _score(self, x: np.ndarray) -> np.ndarray:
        return self.radius_**2 - ((x - self.center_) ** 2).sum(axis=1) - self.threshold_

    def _starts(self, bags: Bags, positive: np.ndarray) -> list[np.ndarray]:
        """The mean, and the instances that are nearest to the positive bags relative to the negative ones."""
        inside = bags.x[positive[bags.bag_of]]
        candidates = inside[:: ceil(len(inside) / _MAX_CANDIDATES)]
        ratios = []
        for part in np.array_split(candidates, ceil(len(candidates) / _CANDIDATES_AT_ONCE)):
            nearest = np.minimum.reduceat(euclidean_distances(part, bags.x), bags.starts, axis=1)
            ratios.append(nearest[:, positive].mean(axis=1) / (nearest[:, ~positive].mean(axis=1) + 1e-12))
        return [inside.mean(axis=0), *candidates[np.argsort(np.concatenate(ratios))[: self.n_starts - 1]]]

    def _descend(
        self, bags: Bags, positive: np.ndarray, cost: np.ndarray, w: np.ndarray, visited: set[bytes]
    ) -> _Descent:
        """Fix each positive bag's nearest instance as its witness, solve the convex rest, and repeat.

        With t = r² − ‖w‖², the margin r² − ‖x − w‖² = t + 2x·w − ‖x‖² is affine in (w, t). The convex
        problem lies above equation 2 and touches it at the current point, so the objective cannot rise.
        """
        x = bags.x
        norms = (x**2).sum(axis=1)
        signs = np.where(positive, -1.0, 1.0)
        objectives: list[float] = []
        radius_squared = 0.0
        z = None  # w, followed by t
        for _ in range(self.max_iter):
            witnesses = bags.argmax(2 * x @ w - norms)[positive]
            if witnesses.tobytes() in visited:
                break  # This descent or an earlier one has already gone on from these witnesses.
            visited.add(witnesses.tobytes())
            rows = np.union1d(witnesses, np.flatnonzero(~positive[bags.bag_of]))
            sign = signs[bags.bag_of[rows]]
            program = QuadraticProgram(  # Its smooth part is r² = ‖w‖² + t.
                curvature=np.append(np.full(len(w), 2.0), 0),
                linear=np.append(np.zeros(len(w)), 1),
                a=np.column_stack([2 * x[rows], np.ones(len(rows))]) * sign[:, None],
                b=-sign * norms[rows],
                cost=cost,
                sizes=np.where(positive, 1, bags.sizes),
            )
            z = minimise(program, guess=z)
            w, t = z[:-1], z[-1]
            radius_squared = max(t + w @ w, 0)
            margins = bags.maxima(radius_squared - ((x - w) ** 2).sum(axis=1))
            objectives.append(float(radius_squared + cost @ np.maximum(signs * margins, 0)))
            if len(objectives) > 1 and objectives[-2] - objectives[-1] < self.tol * objectives[-1]:
                break
        return _Descent(w, radius_squared, objectives)


def _best_threshold(positive: np.ndarray, scores: np.ndarray) -> float:
    """The threshold with the best balanced accuracy, halfway between two neighbouring scores."""
    fpr, tpr, thresholds = roc_curve(positive, scores, drop_intermediate=False)
    best = 1 + int(np.argmax((tpr - fpr)[1:]))  # The first threshold is at infinity.
    return float(thresholds[best : best + 2].mean())
