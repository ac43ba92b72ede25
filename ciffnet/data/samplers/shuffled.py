"""Single images or their cached features, shuffled across patients."""

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.data.batches import Batch, Rng, random_views, with_context
from ciffnet.data.samplers.base import Sampler
from ciffnet.data.siblings import EMPTY, next_in_ring, patient_rows


class ShuffledImages(Sampler):
    """Each row once in an epoch. Where there is context, each primary has siblings of its own."""

    allows_mixup = True

    @property
    def roles(self) -> dict[str, int]:
        size = self.config.batch_size
        if self.uses_context:
            return {"primary": size, "context": size * self.config.context}
        return {"primary": size}

    def draw(self, rng: Rng) -> list[Batch]:
        labels = self.labels
        batches = single_images(self.rows, labels, self.config, rng)
        if not self.uses_context:
            return batches
        siblings = random_siblings(self.rows, self.table, self.config.context, rng)
        for batch in batches:
            chosen = siblings[batch["primary"]]
            pool = np.where(chosen == EMPTY, batch["primary"][:, None], chosen).ravel()
            index = np.where(chosen == EMPTY, EMPTY, np.arange(chosen.size).reshape(chosen.shape))
            batch |= with_context(pool, random_views(rng, len(pool)), index, labels, self.config, rng)
        return batches


class CachedFeatures(ShuffledImages):
    """The same batches from a cache, in which a sibling costs only a look-up."""

    whole_patients = True
    cached_features = True
    allows_mixup = False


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


def random_siblings(rows: np.ndarray, table: pd.DataFrame, count: int, rng: Rng) -> np.ndarray:
    """For each row of `table` that is in `rows`, up to `count` random rows of its patient's other lesions."""
    patient, lesion = table["patient"].to_numpy(), table["lesion"].to_numpy()
    siblings = np.full((len(table), count), EMPTY)
    for places in patient_rows(patient[rows]):
        own = rng.permutation(rows[places])
        chosen = next_in_ring(own, lesion, count)
        siblings[own, : chosen.shape[1]] = chosen
    return siblings
