"""An epoch as a list of batches of row numbers. All of an epoch's randomness is drawn here.

A batch has P primaries and, where there is context, a pool of C context images:

    primary, primary_view   (P,)  rows, and the numbers that pick their augmented views
    label, real             (P,)  `real` is 0 in padding, which repeats real rows
    context, context_view   (C,)  the pool
    context_label           (C,)
    index                   (P, slots)  each primary's places in the pool, or EMPTY
    slot                    (P,)  in patient groups, each primary's own place in the pool
    partner, partner_view, partner_label   (P,)  in pairs, the other image
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.data.context import BLACK, EMPTY, first_allowed, next_in_ring, patient_rows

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


def primaries(rows: np.ndarray, labels: np.ndarray, config: Config, rng: Rng) -> np.ndarray:
    """An epoch's primaries in random order: each row once, and positives more often if oversampled."""
    positives = rows[labels[rows] == 1]
    if config.imbalance == "oversample" and len(positives):
        wanted = round((len(rows) - len(positives)) * config.positive_share / (1 - config.positive_share))
        rows = np.concatenate([rows, np.resize(rng.permutation(positives), max(wanted - len(positives), 0))])
    return rng.permutation(rows)


def single_images(rows: np.ndarray, labels: np.ndarray, config: Config, rng: Rng) -> list[Batch]:
    """Images shuffled across patients. The last batch is filled up from the first."""
    order = primaries(rows, labels, config, rng)
    shape = -(-len(order) // config.batch_size), config.batch_size
    picked, real = np.resize(order, shape), np.arange(np.prod(shape)).reshape(shape) < len(order)
    views = np.resize(random_views(rng, len(order)), shape)
    return [
        {"primary": p, "primary_view": v, "label": labels[p].astype(np.float32), "real": r.astype(np.float32)}
        for p, v, r in zip(picked, views, real, strict=True)
    ]


def pairs(rows: np.ndarray, labels: np.ndarray, config: Config, rng: Rng) -> list[Batch]:
    """Each image with a random partner, which in every second pair is of the other class.

    Either may come first, so that both places see the same share of positives.
    """
    batches, classes = single_images(rows, labels, config, rng), [rows[labels[rows] == y] for y in (0, 1)]
    for number, batch in enumerate(batches):
        size = len(batch["primary"])
        wanted = labels[batch["primary"]] ^ (np.arange(size) + number) % 2
        both = np.array([batch["primary"], np.choose(wanted, [rng.choice(one, size) for one in classes])])
        first, second = rng.permuted(both, axis=0)
        batch |= {"primary": first, "partner": second, "partner_view": random_views(rng, size)}
        batch |= {
            "label": labels[first].astype(np.float32),
            "partner_label": labels[second].astype(np.float32),
        }
    return batches


def random_siblings(rows: np.ndarray, table: pd.DataFrame, count: int, rng: Rng) -> np.ndarray:
    """For each row of `table` that is in `rows`, up to `count` random rows of its patient's other lesions."""
    patient, lesion = table["patient"].to_numpy(), table["lesion"].to_numpy()
    siblings = np.full((len(table), count), EMPTY)
    for places in patient_rows(patient[rows]):
        own = rng.permutation(rows[places])
        chosen = next_in_ring(own, lesion, count)
        siblings[own, : chosen.shape[1]] = chosen
    return siblings


def with_siblings(rows: np.ndarray, table: pd.DataFrame, config: Config, rng: Rng) -> list[Batch]:
    """Single images, each with siblings of its own. In a cache these cost only a look-up."""
    labels = table["target"].to_numpy()
    batches = single_images(rows, labels, config, rng)
    siblings = random_siblings(rows, table, config.context, rng)
    for batch in batches:
        chosen = siblings[batch["primary"]]
        pool = np.where(chosen == EMPTY, batch["primary"][:, None], chosen).ravel()
        index = np.where(chosen == EMPTY, EMPTY, np.arange(chosen.size).reshape(chosen.shape))
        batch |= _context(pool, random_views(rng, len(pool)), index, labels, config, rng)
    return batches


def _context(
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


class Group(NamedTuple):
    """Rows of one patient, each other's context. The first `primaries` of them are scored."""

    rows: np.ndarray
    primaries: int


def patient_groups(rows: np.ndarray, patient: np.ndarray, config: Config, rng: Rng) -> list[Group]:
    """Make every row a primary once, in a group that is topped up to `context + 1` images."""
    groups = []
    most = min(config.context + 1, config.batch_size)
    for places in patient_rows(patient[rows]):
        own = rng.permutation(rows[places])
        size = min(config.context + 1, len(own))
        for start in range(0, len(own), most):
            groups.append(Group(own[(start + np.arange(size)) % len(own)], min(most, len(own) - start)))
    return groups


def _first_fit(needs: np.ndarray, capacity: tuple[int, int]) -> np.ndarray:
    """The bin of each (primaries, images) pair, taken in order."""
    free = np.tile(np.array(capacity)[:, None], len(needs))
    bins, used = np.zeros(len(needs), int), 0
    for number, (scored, images) in enumerate(needs):
        bins[number] = chosen = np.argmax((free[0, : used + 1] >= scored) & (free[1, : used + 1] >= images))
        free[:, chosen] -= scored, images
        used = max(used, int(chosen) + 1)
    return bins


def _in_packing_order(groups: Sequence[Group], rng: Rng) -> tuple[list[Group], np.ndarray]:
    """Largest first, and at random among those of one size."""
    ordered = sorted((groups[n] for n in rng.permutation(len(groups))), key=lambda group: -len(group.rows))
    return ordered, np.array([(group.primaries, len(group.rows)) for group in ordered])


def batch_shape(rows: np.ndarray, patient: np.ndarray, config: Config) -> tuple[int, int]:
    """The (P, C) near `batch_size` primaries in which an epoch takes the fewest extractor passes."""
    rng = np.random.default_rng(0)
    _, needs = _in_packing_order(patient_groups(rows, patient, config, rng), rng)
    size, least = config.batch_size, int(needs[:, 1].max())
    natural = max(round(size * needs[:, 1].sum() / len(rows)), least)
    pools = range(max(natural - 6, least, size), natural + 7)
    if config.shared_extractor:  # only the pool is encoded
        return min(((c, c) for c in pools), key=lambda shape: (_first_fit(needs, shape).max() + 1) * shape[1])
    shapes = [
        (p, c) for p in range(max(size - size // 16, 1), size + size // 16 + 1) for c in pools if c >= p
    ]
    return min(shapes, key=lambda shape: (_first_fit(needs, shape).max() + 1) * sum(shape))


def packed_groups(
    rows: np.ndarray, table: pd.DataFrame, shape: tuple[int, int], config: Config, rng: Rng
) -> list[Batch]:
    """Patient groups packed into batches of one shape, so that no step is traced twice."""
    labels, lesion = table["target"].to_numpy(), table["lesion"].to_numpy()
    groups, needs = _in_packing_order(patient_groups(rows, table["patient"].to_numpy(), config, rng), rng)
    bins = patient_rows(_first_fit(needs, shape))
    batches = []
    for number in rng.permutation(len(bins)):
        members = [groups[member] for member in bins[number]]
        pool = np.concatenate([group.rows for group in members])
        owner = np.repeat(np.arange(len(members)), [len(group.rows) for group in members])
        scored = np.flatnonzero(np.concatenate([np.arange(len(g.rows)) < g.primaries for g in members]))
        slot = np.resize(scored, shape[0])
        allowed = (owner == owner[slot, None]) & (lesion[pool] != lesion[pool[slot], None])
        index = first_allowed(np.broadcast_to(np.arange(len(pool)), allowed.shape), allowed, config.context)
        index = np.pad(index, [(0, 0), (0, config.context - index.shape[1])], constant_values=EMPTY)
        pool, views = np.resize(pool, shape[1]), random_views(rng, shape[1])
        batch = {
            "primary": pool[slot],
            "primary_view": views[slot],
            "label": labels[pool[slot]].astype(np.float32),
            "real": (np.arange(shape[0]) < len(scored)).astype(np.float32),
            "slot": slot.astype(np.int32),
        }
        batches.append(batch | _context(pool, views, index, labels, config, rng))
    return batches
