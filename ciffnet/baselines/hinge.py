"""The one quadratic programme behind every linear and spherical model here:

minimise  ½ Σ curvature·z² + linear·z + Σ_i cost_i · max(0, max over rows j of group i: a_j·z + b_j)
"""

import numpy as np

from ciffnet.baselines.interior_point import TOLERANCE, solve

_FEW_ROWS = 4000  # below this, a guess saves nothing


def minimise(
    curvature: np.ndarray,
    linear: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    cost: np.ndarray,
    sizes: np.ndarray,
    guess: np.ndarray | None = None,
) -> np.ndarray:
    """Return z. Group i has the next `sizes[i]` rows of `a` and `b`. At most one curvature may be 0.

    A guess at z only saves time. Near it, most groups' maximum is not in doubt, and their term is linear.
    Treating it so gives a small problem that lies below the whole one. If the two agree at its solution, that
    solves both.
    """
    n = len(a)
    if guess is None or n < _FEW_ROWS:
        return solve(curvature, linear, a, b, cost, sizes)[0]
    groups = np.arange(len(sizes))
    owner = np.concatenate([np.repeat(groups, sizes), groups])  # of each row, and then of each group's 0

    def behind(z: np.ndarray) -> np.ndarray:
        values = a @ z + b
        top = np.maximum(np.maximum.reduceat(values, np.cumsum(sizes) - sizes), 0)
        return np.concatenate([top[owner[:n]] - values, top])

    gaps, doubts = behind(guess), max(n // 16, 500)
    closest, kept = np.argsort(gaps / cost[owner]), gaps == 0
    while True:
        kept[closest[: len(sizes) + doubts]] = True
        if kept.sum() > len(sizes) + n / 3:
            return solve(curvature, linear, a, b, cost, sizes)[0]
        doubtful = np.bincount(owner, kept) > 1
        rows, settled = (kept[:n] & side[owner[:n]] for side in (doubtful, ~doubtful))
        slope, counts = linear + (cost[owner[:n]] * settled) @ a, np.bincount(owner[:n], rows).astype(int)
        solved = False
        if _is_bounded(curvature, slope, a[rows], cost[doubtful], counts[doubtful]):
            z, solved = solve(curvature, slope, a[rows], b[rows], cost[doubtful], counts[doubtful])
        if solved:
            gaps, lost = behind(z), np.full(len(sizes), np.inf)
            np.minimum.at(lost, owner[kept], gaps[kept])
            if cost @ lost < TOLERANCE * (1 + cost @ gaps[n:]):
                return z
            if np.count_nonzero(lost) < doubts:
                kept |= gaps == 0
                doubts += doubts // 4
                continue
        doubts *= 2


def _is_bounded(
    curvature: np.ndarray, linear: np.ndarray, a: np.ndarray, cost: np.ndarray, sizes: np.ndarray
) -> bool:
    """Whether the objective rises far out on both sides of the unknown that has no curvature.

    With too few doubtful groups it does not, and the solver's steps would grow until they overflow.
    """
    flat, starts = curvature == 0, np.cumsum(sizes) - sizes
    rises = [
        sign * linear[flat] + cost @ np.maximum(np.maximum.reduceat(sign * a[:, flat], starts), 0)
        for sign in (1, -1)
    ]
    return bool(np.all(np.minimum(*rises) > TOLERANCE * np.add(*rises)))


def linear_svm(
    x: np.ndarray, signs: np.ndarray, cost: np.ndarray, guess: tuple[np.ndarray, float] | None = None
) -> tuple[np.ndarray, float]:
    """The (w, b) that minimise ½‖w‖² + Σ cost·hinge(sign·(w·x + b)). The intercept is not penalised."""
    if (signs == signs[0]).all():
        return np.zeros(x.shape[1]), float(signs[0])
    centre, ones = x.mean(axis=0), np.ones(len(x))
    a = np.column_stack([x - centre, ones]) * -signs[:, None]
    curvature = np.append(np.ones(x.shape[1]), 0)
    start = None if guess is None else np.append(guess[0], guess[1] + guess[0] @ centre)
    z = minimise(curvature, 0 * curvature, a, ones, cost, ones.astype(int), start)
    return z[:-1], float(z[-1] - z[:-1] @ centre)
