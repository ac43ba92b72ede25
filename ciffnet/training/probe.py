"""A logistic regression on standardised vectors, solved to convergence, as a classifier's first weights.

A few hundred steps of Adam with no penalty end far from this solution. docs/results.md has the figures.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

PARTS = 3
_PENALTIES = np.geomspace(1e3, 1e-4, 15)  # per dimension, from the strongest down
_MOST_ITERATIONS = 100


class Probe(NamedTuple):
    kernel: np.ndarray
    bias: float
    without_part: np.ndarray  # for each part, the kernel and then the bias of the fit that leaves it out

    def offsets(self, vectors: np.ndarray, part: np.ndarray) -> np.ndarray:
        """Return how each row's logit changes if the fit leaves out the row's part."""
        left_out = np.choose(part, [_logits(vectors, one) for one in self.without_part])
        return np.asarray(left_out - _logits(vectors, np.append(self.kernel, self.bias)))


def adapt_probe(
    vectors: np.ndarray, labels: np.ndarray, weights: np.ndarray, part: np.ndarray, kernel: np.ndarray
) -> Probe:
    """As `fit_probe`, but the penalty draws the solution towards a multiple of `kernel`.

    The old kernel's logit joins the vectors as one more feature, whose weight is that multiple. The feature
    is made large, so that its weight is small and the penalty hardly holds it.
    """
    old_logits, emphasis = vectors @ kernel, np.sqrt(len(kernel), dtype=np.float32)
    centre = old_logits[0].mean()
    joined = np.concatenate([vectors, emphasis * (old_logits - centre)[..., None]], axis=-1)
    as_before = np.append(np.zeros_like(kernel), 1 / emphasis)
    probe = fit_probe(joined, labels, weights, part, prior=as_before)
    solutions = np.vstack([np.append(probe.kernel, probe.bias), probe.without_part])
    change, multiple, bias = solutions[:, :-2], solutions[:, -2:-1] * emphasis, solutions[:, -1:]
    whole, *without_part = np.hstack([change + multiple * kernel, bias - multiple * centre])
    return Probe(whole[:-1], float(whole[-1]), np.array(without_part))


def fit_probe(
    vectors: np.ndarray, labels: np.ndarray, weights: np.ndarray, part: np.ndarray, prior: Any = 0
) -> Probe:
    """Fit `vectors` of shape (views, rows, features).

    The L2 penalty is the one under which each `part`'s plain views are best predicted from the other parts.
    """
    weights = weights / weights.mean()
    held_out = [part == number for number in range(PARTS)]
    prevalence = np.average(labels, weights=weights)
    start = np.append(np.zeros(vectors.shape[-1]) + prior, np.log(prevalence / (1 - prevalence)))
    solutions, best = [start] * PARTS, (np.inf, 0.0, [start])
    for place, penalty in enumerate(_PENALTIES * vectors.shape[-1]):
        pairs = list(zip(held_out, solutions, strict=True))
        solutions = [solve(vectors, labels, weights * ~own, penalty, begin, prior) for own, begin in pairs]
        loss = sum(
            _losses(vectors[0], labels, solution) @ (weights * own)
            for own, solution in zip(held_out, solutions, strict=True)
        )
        if loss < best[0]:
            best, best_place = (loss, penalty, solutions), place
        elif place > best_place + 1:  # Two weaker penalties in a row did no better.
            break
    solution = solve(vectors, labels, weights, best[1], np.mean(best[2], axis=0), prior)
    return Probe(solution[:-1], float(solution[-1]), np.array(best[2]))


def solve(
    vectors: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    penalty: float,
    start: np.ndarray,
    prior: Any = 0,
) -> np.ndarray:
    """Minimise the weighted loss, averaged over views, plus half the penalty times (kernel − prior)².

    scikit-learn would copy the vectors for each part. Here, a weight of 0 leaves a row out.
    """
    flat, views, total = vectors.reshape(-1, vectors.shape[-1]), len(vectors), max(weights.sum(), 1)
    labels, weights = np.tile(labels, views), np.tile(weights / views, views)

    # A strong penalty makes the loss far steeper in the kernel than in the bias, and L-BFGS would then stop
    # before the bias has moved. So it works on a rescaled kernel.
    scale = np.append(np.full(flat.shape[1], (1 + penalty / total) ** -0.5), 1)

    def objective(rescaled: np.ndarray) -> tuple[float, np.ndarray]:
        solution = scale * rescaled
        kernel, logits = solution[:-1] - prior, _logits(flat, solution)
        errors = weights * (expit(logits) - labels)
        loss = weights @ np.logaddexp(0, logits * (1 - 2 * labels)) + penalty * kernel @ kernel / 2
        gradient = np.append(errors.astype(np.float32) @ flat + penalty * kernel, errors.sum())
        return loss / total, scale * gradient / total

    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-7}
    return np.asarray(
        scale * minimize(objective, start / scale, jac=True, method="L-BFGS-B", options=options).x
    )


def _logits(vectors: np.ndarray, solution: np.ndarray) -> np.ndarray:
    return np.asarray((vectors @ solution[:-1].astype(np.float32)).astype(float) + solution[-1])


def _losses(vectors: np.ndarray, labels: np.ndarray, solution: np.ndarray) -> np.ndarray:
    return np.asarray(np.logaddexp(0, _logits(vectors, solution) * (1 - 2 * labels)))
