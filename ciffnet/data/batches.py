"""A batch of row numbers, and what the samplers that draw them share.

A batch has P primaries and, where there is context, a pool of C context images:

    primary, primary_view   (P,)  rows, and the numbers that pick their augmented views
    label, real             (P,)  `real` is 0 in padding, which repeats real rows
    context, context_view   (C,)  the pool
    context_label           (C,)
    index                   (P, slots)  each primary's places in the pool, or EMPTY
    slot                    (P,)  in patient groups, each primary's own place in the pool
    partner, partner_view, partner_label   (P,)  in pairs, the other image
"""

import numpy as np

from ciffnet.config import Config
from ciffnet.data.siblings import BLACK, EMPTY

Batch = dict[str, np.ndarray]
Rng = np.random.Generator


def random_views(rng: Rng, count: int) -> np.ndarray:
    return rng.integers(8, 2**62, count)


def class_weights(labels: np.ndarray, config: Config, sampled: bool = False) -> tuple[float, float]:
    """Weights that give positives `positive_share` of the loss, unless they are `sampled` to that share."""
    share, wanted = float(labels.mean()), config.positive_share
    instead = config.imbalance == "oversample" and not sampled and share < wanted
    if (config.imbalance == "weights" or instead) and 0 < share < 1:
        return (1 - wanted) / (1 - share), wanted / share
    return 1.0, 1.0


def with_context(
    pool: np.ndarray, views: np.ndarray, index: np.ndarray, labels: np.ndarray, config: Config, rng: Rng
) -> Batch:
    """Drop context at random (section IV-D4), and with the paper's option, put black in every gap."""
    index = np.where(rng.random(index.shape) < config.context_dropout, EMPTY, index)
    known = labels[pool]
    if config.missing_context == "black":
        index = np.where(index == EMPTY, len(pool), index)
        pool, views, known = np.append(pool, BLACK), np.append(views, 0), np.append(known, 0)
    return {
        "context": pool,
        "context_view": views,
        "context_label": known.astype(np.float32),
        "index": index.astype(np.int32),
    }
