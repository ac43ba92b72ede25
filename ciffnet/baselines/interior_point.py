"""Mehrotra's interior-point method for a `Programme`, which has many rows and few unknowns.

With each group's slack eliminated, a step solves one dense system of the size of z. It takes about as many
steps whatever the costs are.
"""

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.sparse import csr_array

from ciffnet.baselines.programme import Programme

TOLERANCE = 1e-8
_ROUGH_TOLERANCE = 1e-4  # Where rounding or the count of steps ends the search, a gap this small will do.
_MOST_STEPS = 200


def solve(programme: Programme) -> tuple[np.ndarray, bool]:
    """Return z, and whether it converged. The programme must be bounded."""
    curvature, linear, a, b, cost, sizes = programme
    n = len(a)
    z = np.zeros(a.shape[1])
    # Each group's term starts above its true value, so that every slack is positive.
    worst = programme.maxima(b) + max(np.abs(b).mean(), 1e-6)
    # One slack and one multiplier for each row, then for each group's bound at 0.
    slack = np.concatenate([np.repeat(worst, sizes) - b, worst])
    dual = np.concatenate([np.repeat(cost / (sizes + 1), sizes), cost / (sizes + 1)])
    unmet = 1.0  # the share of the starting point's dual residual that remains
    for _ in range(_MOST_STEPS):
        gap = slack @ dual
        objective = curvature @ z**2 / 2 + linear @ z + cost @ slack[n:]
        if gap < TOLERANCE * (1 + abs(objective)) and unmet < TOLERANCE:
            break
        try:
            newton = _Newton(programme, z, slack, dual)
        except LinAlgError:  # Rounding allows no further step.
            break
        # The predictor aims at the optimum itself. The less it gains, the more the corrector centres.
        _, d_slack, d_dual, reach = newton.towards(np.zeros(len(slack)))
        centring = ((slack + reach * d_slack) @ (dual + reach * d_dual) / gap) ** 3
        d_z, d_slack, d_dual, reach = newton.towards(centring * gap / len(slack) - reach * d_slack * d_dual)
        step = 0.995 * reach
        z = z + step * d_z
        slack = slack + step * d_slack
        dual = dual + step * d_dual
        unmet *= 1 - step
    return z, bool(unmet < TOLERANCE and gap < _ROUGH_TOLERANCE * (1 + abs(objective)))


class _Newton:
    """The Newton system at one point, factorised once for the predictor and the corrector."""

    def __init__(self, programme: Programme, z: np.ndarray, slack: np.ndarray, dual: np.ndarray) -> None:
        curvature, linear, a, _, _, sizes = programme
        n = len(a)
        bounds = np.append(0, np.cumsum(sizes))
        self.a, self.sizes, self.starts = a, sizes, bounds[:-1]
        self.slack, self.dual = slack, dual
        self.one_row_each = n == len(sizes)  # This is so for an SVM, and allows shorter sums.
        self.residual = curvature * z + linear + dual[:n] @ a
        self.ratio = dual / slack
        self.total = self._by_group(self.ratio)
        if self.one_row_each:
            scaled = a * np.sqrt(self.ratio[:n] * self.ratio[n:] / self.total)[:, None]
            matrix = scaled.T @ scaled
        else:  # Each row first loses its group's mean, so that nothing large is subtracted afterwards.
            means = csr_array((self.ratio[:n] / np.repeat(self.total, sizes), np.arange(n), bounds)) @ a
            scaled = a - np.repeat(means, sizes, axis=0)
            scaled *= np.sqrt(self.ratio[:n, None])
            means *= np.sqrt(self.ratio[n:, None])
            matrix = scaled.T @ scaled + means.T @ means
        self.factor = cho_factor(matrix + np.diag(curvature + 1e-14 * matrix.diagonal()), check_finite=False)

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """Each group's sum, of a value for each row and then one for each group's bound at 0."""
        n = len(self.a)
        return values[n:] + (values[:n] if self.one_row_each else np.add.reduceat(values[:n], self.starts))

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """Each group's value, repeated for its rows."""
        return values if self.one_row_each else np.repeat(values, self.sizes)

    def towards(self, products: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """The changes that bring slack × dual to `products`, and how much of them keeps both positive."""
        n = len(self.a)
        wanted = products / self.slack - self.dual
        shift = self._by_group(wanted) / self.total
        right = self.residual + (wanted[:n] - self.ratio[:n] * self._spread(shift)) @ self.a
        d_z = -cho_solve(self.factor, right, check_finite=False)
        moved = self.a @ d_z
        shift += self._by_group(np.concatenate([self.ratio[:n] * moved, np.zeros(len(shift))])) / self.total
        d_slack = np.concatenate([self._spread(shift) - moved, shift])
        d_dual = wanted - self.ratio * d_slack
        # Unlike Python's max, NumPy's passes a NaN on, so a broken step never counts as a full one.
        shrinking = np.max([1, -(d_slack / self.slack).min(), -(d_dual / self.dual).min()])
        return d_z, d_slack, d_dual, 1 / shrinking
