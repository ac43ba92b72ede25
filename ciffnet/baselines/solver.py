"""The quadratic program behind every linear and spherical model here, and its solver.

The program has many rows and few unknowns. `minimise` uses a guess to leave out most of the rows, and
`_interior_point` solves what remains.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning

_TOLERANCE = 1e-8
_ROUGH_TOLERANCE = 1e-4  # Where rounding or the count of steps ends the search, a gap this small will do.
_MAX_STEPS = 200
_MIN_ROWS_FOR_GUESS = 4000  # Below this, a guess saves no time.


class QuadraticProgram(NamedTuple):
    """Minimise ½ Σ curvature·z² + linear·z + Σ_i cost_i · max(0, max over rows j of group i: a_j·z + b_j).

    Group i has the next `sizes[i]` rows of `a` and `b`. At most one curvature may be 0.
    """

    curvature: np.ndarray
    linear: np.ndarray
    a: np.ndarray
    b: np.ndarray
    cost: np.ndarray
    sizes: np.ndarray

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """From a value for each row, the highest of each group, or 0 if that is higher."""
        starts = np.cumsum(self.sizes) - self.sizes
        return np.maximum(np.maximum.reduceat(values, starts), 0)


def linear_svm(
    x: np.ndarray, signs: np.ndarray, cost: np.ndarray, guess: tuple[np.ndarray, float] | None = None
) -> tuple[np.ndarray, float]:
    """The (w, b) that minimise ½‖w‖² + Σ cost·hinge(sign·(w·x + b)). The intercept is not penalised."""
    rows, features = x.shape
    if (signs == signs[0]).all():
        return np.zeros(features), float(signs[0])
    # z is w, followed by the intercept for instances whose mean has been taken away.
    centre = x.mean(axis=0)
    program = QuadraticProgram(
        curvature=np.append(np.ones(features), 0),
        linear=np.zeros(features + 1),
        a=np.column_stack([x - centre, np.ones(rows)]) * -signs[:, None],
        b=np.ones(rows),
        cost=cost,
        sizes=np.ones(rows, int),
    )
    start = None
    if guess is not None:
        w, b = guess
        start = np.append(w, b + w @ centre)
    z = minimise(program, start)
    return z[:-1], float(z[-1] - z[:-1] @ centre)


def minimise(program: QuadraticProgram, guess: np.ndarray | None = None) -> np.ndarray:
    """Return the best z, or warn with `ConvergenceWarning`. A guess at it only saves time.

    A group's maximum has candidates: its rows, and 0. Near the guess, most groups have a clear winner,
    and their term is linear. Keeping only the candidates that come close gives a small program that lies
    below the whole one. If the two agree at its solution, that solves both.
    """
    rows, groups = len(program.a), len(program.sizes)
    if guess is None or rows < _MIN_ROWS_FOR_GUESS:
        return _solve_whole(program)
    # The candidates are all the rows, and then each group's 0. This is the group of each.
    group_of = np.concatenate([np.repeat(np.arange(groups), program.sizes), np.arange(groups)])
    gaps = _gaps(program, group_of, guess)
    closest = np.argsort(gaps / program.cost[group_of])
    kept = gaps == 0
    runners_up = max(rows // 16, 500)  # how many candidates to keep besides the winners
    while True:
        kept[closest[: groups + runners_up]] = True
        if kept.sum() > groups + rows / 3:  # So large a share would save no time.
            return _solve_whole(program)
        z = _solve_if_bounded(_restricted(program, group_of, kept))
        if z is None:
            runners_up *= 2
            continue
        gaps = _gaps(program, group_of, z)
        shortfall = np.full(groups, np.inf)  # of each group's best kept candidate from its maximum
        np.minimum.at(shortfall, group_of[kept], gaps[kept])
        if program.cost @ shortfall < _TOLERANCE * (1 + program.cost @ gaps[rows:]):
            return z
        if (
            np.count_nonzero(shortfall) < runners_up
        ):  # It was nearly right, so add the winners that it missed.
            kept |= gaps == 0
            runners_up += runners_up // 4
        else:
            runners_up *= 2


def _solve_whole(program: QuadraticProgram) -> np.ndarray:
    z, converged = _interior_point(program)
    if not converged:
        warnings.warn(
            "The solver did not converge, so the fit may be poor. Scale the features with BagScaler, or "
            "lower C.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return z


def _gaps(program: QuadraticProgram, group_of: np.ndarray, z: np.ndarray) -> np.ndarray:
    """How far each candidate lies under its group's maximum at z."""
    values = program.a @ z + program.b
    maxima = program.maxima(values)
    return np.concatenate([maxima[group_of[: len(values)]] - values, maxima])


def _restricted(program: QuadraticProgram, group_of: np.ndarray, kept: np.ndarray) -> QuadraticProgram:
    """The program on the kept candidates. A group with only one becomes part of the linear term."""
    curvature, linear, a, b, cost, _ = program
    contested = np.bincount(group_of, kept) > 1
    group = group_of[: len(a)]
    contested_rows = kept[: len(a)] & contested[group]
    linear_rows = kept[: len(a)] & ~contested[group]
    slope = linear + np.where(linear_rows, cost[group], 0) @ a
    sizes = np.bincount(group, contested_rows).astype(int)
    return QuadraticProgram(
        curvature, slope, a[contested_rows], b[contested_rows], cost[contested], sizes[contested]
    )


def _solve_if_bounded(program: QuadraticProgram) -> np.ndarray | None:
    """The best z, or None if there is none or the solver does not reach it."""
    if not _is_bounded(program):
        return None
    z, converged = _interior_point(program)
    return z if converged else None


def _is_bounded(program: QuadraticProgram) -> bool:
    """Whether the objective rises far out on both sides of the unknown that has no curvature.

    With too few contested groups it does not, and the solver's steps would grow until they overflow.
    """
    flat = program.curvature == 0
    linear, a = program.linear[flat], program.a[:, flat]
    rise_to_right = program.cost @ program.maxima(a) + linear
    rise_to_left = program.cost @ program.maxima(-a) - linear
    least_rise = np.minimum(rise_to_right, rise_to_left)
    return bool(np.all(least_rise > _TOLERANCE * (rise_to_right + rise_to_left)))


def _interior_point(program: QuadraticProgram) -> tuple[np.ndarray, bool]:
    """Mehrotra's predictor-corrector method. Return z, and whether it converged.

    The program must be bounded. With each group's slack eliminated, a step solves one dense system of the
    size of z. It takes about as many steps whatever the costs are.
    """
    curvature, linear, a, b, cost, sizes = program
    n = len(a)
    z = np.zeros(a.shape[1])
    # Each group's term starts above its true value, so that every slack is positive.
    worst = program.maxima(b) + max(np.abs(b).mean(), 1e-6)
    # One slack and one multiplier for each row, then for each group's bound at 0.
    slack = np.concatenate([np.repeat(worst, sizes) - b, worst])
    dual = np.concatenate([np.repeat(cost / (sizes + 1), sizes), cost / (sizes + 1)])
    infeasibility = 1.0  # the share of the starting point's dual residual that remains
    for _ in range(_MAX_STEPS):
        gap = slack @ dual
        objective = curvature @ z**2 / 2 + linear @ z + cost @ slack[n:]
        if gap < _TOLERANCE * (1 + abs(objective)) and infeasibility < _TOLERANCE:
            break
        try:
            newton = _Newton(program, z, slack, dual)
        except LinAlgError:  # Rounding allows no further step.
            break
        # The predictor aims at the optimum itself. The less it gains, the more the corrector centres.
        _, d_slack, d_dual, max_step = newton.towards(np.zeros(len(slack)))
        centring = ((slack + max_step * d_slack) @ (dual + max_step * d_dual) / gap) ** 3
        products = centring * gap / len(slack) - max_step * d_slack * d_dual
        d_z, d_slack, d_dual, max_step = newton.towards(products)
        step = 0.995 * max_step
        z = z + step * d_z
        slack = slack + step * d_slack
        dual = dual + step * d_dual
        infeasibility *= 1 - step
    return z, bool(infeasibility < _TOLERANCE and gap < _ROUGH_TOLERANCE * (1 + abs(objective)))


class _Newton:
    """The Newton system at one point, factorised once for the predictor and the corrector."""

    def __init__(self, program: QuadraticProgram, z: np.ndarray, slack: np.ndarray, dual: np.ndarray) -> None:
        curvature, linear, a, _, _, sizes = program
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
