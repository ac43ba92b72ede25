"""Solving a `Programme` of hinge losses quickly from a guess, and the linear SVM as such a programme."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ciffnet.baselines.interior_point import TOLERANCE, solve
from ciffnet.baselines.programme import Programme

_FEW_ROWS = 4000  # Below this, a guess saves nothing.


def minimise(programme: Programme, guess: np.ndarray | None = None) -> np.ndarray:
    """Return the best z, or warn with `ConvergenceWarning`. A guess at it only saves time.

    A group's maximum has candidates: its rows, and 0. Near the guess, most groups' winner is not in doubt,
    and their term is linear. Keeping only the candidates that come close gives a small programme that lies
    below the whole one. If the two agree at its solution, that solves both.
    """
    rows, groups = len(programme.a), len(programme.sizes)
    if guess is None or rows < _FEW_ROWS:
        return _solve_whole(programme)
    # The candidates are all the rows, and then each group's 0. This is the group of each.
    owner = np.concatenate([np.repeat(np.arange(groups), programme.sizes), np.arange(groups)])
    gaps = _gaps(programme, owner, guess)
    closest = np.argsort(gaps / programme.cost[owner])
    kept = gaps == 0
    doubts = max(rows // 16, 500)  # how many candidates to keep besides the winners
    while True:
        kept[closest[: groups + doubts]] = True
        if kept.sum() > groups + rows / 3:  # So large a share would save no time.
            return _solve_whole(programme)
        z = _solve_if_bounded(_restricted(programme, owner, kept))
        if z is None:
            doubts *= 2
            continue
        gaps = _gaps(programme, owner, z)
        lost = np.full(groups, np.inf)  # by how much each group's kept candidates fall short of its maximum
        np.minimum.at(lost, owner[kept], gaps[kept])
        if programme.cost @ lost < TOLERANCE * (1 + programme.cost @ gaps[rows:]):
            return z
        if np.count_nonzero(lost) < doubts:  # It was nearly right, so add the winners that it missed.
            kept |= gaps == 0
            doubts += doubts // 4
        else:
            doubts *= 2


def _solve_whole(programme: Programme) -> np.ndarray:
    z, converged = solve(programme)
    if not converged:
        warnings.warn(
            "The solver did not converge, so the fit may be poor. Scale the features with BagScaler, or "
            "lower C.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return z


def _gaps(programme: Programme, owner: np.ndarray, z: np.ndarray) -> np.ndarray:
    """How far each candidate lies under its group's maximum at z."""
    values = programme.a @ z + programme.b
    maxima = programme.maxima(values)
    return np.concatenate([maxima[owner[: len(values)]] - values, maxima])


def _restricted(programme: Programme, owner: np.ndarray, kept: np.ndarray) -> Programme:
    """The programme on the kept candidates. A group with only one becomes part of the linear term."""
    curvature, linear, a, b, cost, _ = programme
    in_doubt = np.bincount(owner, kept) > 1
    group = owner[: len(a)]
    doubtful_rows = kept[: len(a)] & in_doubt[group]
    settled_rows = kept[: len(a)] & ~in_doubt[group]
    slope = linear + np.where(settled_rows, cost[group], 0) @ a
    sizes = np.bincount(group, doubtful_rows).astype(int)
    return Programme(curvature, slope, a[doubtful_rows], b[doubtful_rows], cost[in_doubt], sizes[in_doubt])


def _solve_if_bounded(programme: Programme) -> np.ndarray | None:
    """The best z, or None if there is none or the solver does not reach it."""
    if not _is_bounded(programme):
        return None
    z, converged = solve(programme)
    return z if converged else None


def _is_bounded(programme: Programme) -> bool:
    """Whether the objective rises far out on both sides of the unknown that has no curvature.

    With too few doubtful groups it does not, and the solver's steps would grow until they overflow.
    """
    flat = programme.curvature == 0
    linear, a = programme.linear[flat], programme.a[:, flat]
    rise_to_right = programme.cost @ programme.maxima(a) + linear
    rise_to_left = programme.cost @ programme.maxima(-a) - linear
    return bool(np.all(np.minimum(rise_to_right, rise_to_left) > TOLERANCE * (rise_to_right + rise_to_left)))


def linear_svm(
    x: np.ndarray, signs: np.ndarray, cost: np.ndarray, guess: tuple[np.ndarray, float] | None = None
) -> tuple[np.ndarray, float]:
    """The (w, b) that minimise ½‖w‖² + Σ cost·hinge(sign·(w·x + b)). The intercept is not penalised."""
    rows, features = x.shape
    if (signs == signs[0]).all():
        return np.zeros(features), float(signs[0])
    # z is w, followed by the intercept for instances whose mean has been taken away.
    centre = x.mean(axis=0)
    programme = Programme(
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
    z = minimise(programme, start)
    return z[:-1], float(z[-1] - z[:-1] @ centre)
