"""Groups of one patient's images that are each other's context, packed into batches."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.data.batches import Batch, Rng, class_weights, random_views, with_context
from ciffnet.data.samplers.base import Sampler
from ciffnet.data.siblings import EMPTY, first_allowed, patient_rows

_POOL_LEEWAY = 6  # A pool may be so many images from its usual size, if groups then pack better.


class PatientGroups(Sampler):
    """Each image passes once through each extractor, however many siblings it serves."""

    whole_patients = True

    @property
    def _only_pool_is_encoded(self) -> bool:
        """The primaries are in the pool, so with one extractor they need no pass of their own."""
        return self.uses_context and self.one_extractor

    @cached_property
    def shape(self) -> tuple[int, int]:
        """It is chosen for the patients of all folds, so that all folds can share one compiled step."""
        own = np.flatnonzero(self.table["record_set"] == 0)
        return batch_shape(own, self.table["patient"].to_numpy(), self.config, self._only_pool_is_encoded)

    @property
    def roles(self) -> dict[str, int]:
        primaries, pool = self.shape
        if self._only_pool_is_encoded:
            return {"context": pool}
        return {"primary": primaries, "context": pool} if self.uses_context else {"primary": primaries}

    @property
    def class_weights(self) -> tuple[float, float]:
        return class_weights(self.labels[self.rows], self.config, sampled=False)

    def draw(self, rng: Rng) -> list[Batch]:
        return packed_groups(self.rows, self.table, self.shape, self.config, rng)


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


def batch_shape(
    rows: np.ndarray, patient: np.ndarray, config: Config, one_extractor: bool
) -> tuple[int, int]:
    """The (P, C) near `batch_size` primaries in which an epoch takes the fewest extractor passes."""
    rng = np.random.default_rng(0)
    _, needs = _in_packing_order(patient_groups(rows, patient, config, rng), rng)
    size, largest_group = config.batch_size, int(needs[:, 1].max())
    usual_pool = max(round(size * needs[:, 1].sum() / len(rows)), largest_group)
    pools = range(max(usual_pool - _POOL_LEEWAY, largest_group, size), usual_pool + _POOL_LEEWAY + 1)

    def passes(shape: tuple[int, int]) -> int:
        batches = int(_first_fit(needs, shape).max()) + 1
        return batches * (shape[1] if one_extractor else sum(shape))

    if one_extractor:  # Only the pool is encoded, so all of it may as well be scored.
        return min(((pool, pool) for pool in pools), key=passes)
    leeway = size // 16
    primaries = range(max(size - leeway, 1), size + leeway + 1)
    return min(((count, pool) for count in primaries for pool in pools if pool >= count), key=passes)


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
        batches.append(batch | with_context(pool, views, index, labels, config, rng))
    return batches
