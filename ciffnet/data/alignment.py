"""Training on several record sets without learning which one an image is from."""

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.data.loading import Loaded, Source
from ciffnet.data.siblings import values_of

_SAMPLE = 320  # of each class of each record set
_AT_ONCE = 32


def record_set_weights(rows: np.ndarray, table: pd.DataFrame, config: Config) -> np.ndarray:
    """Return each row's weight in the loss, with a mean of 1 over `rows`.

    Aligned sets all get the same prevalence. A set of n rows and prevalence p then counts by n · p · (1 − p),
    which is its information about the label, so that its few positives do not outweigh another's many.
    """
    owner, labels = table["record_set"].to_numpy(), table["target"].to_numpy()
    weights = np.array([1, *(config.extra_weights or [1] * owner.max())], float)[owner]
    if config.align_sources:
        overall = labels[rows].mean()
        for number in np.unique(owner[rows]):
            share = labels[rows][owner[rows] == number].mean()
            if 0 < share < 1:
                negative, positive = share / overall, (1 - share) / (1 - overall)
                weights[owner == number] *= np.where(labels[owner == number], positive, negative)
    if config.align_sources or config.imbalance in ("weights", "oversample"):
        # The class weights are worked out from the plain counts, so each class must keep its plain share.
        for label in np.unique(labels[rows]):
            weights[labels == label] /= weights[rows][labels[rows] == label].mean()
    return np.asarray(weights / weights[rows].mean(), np.float32)


class Aligned(Source):
    """Gives each channel of each `--extra` set the mean and spread that it has in the main records.

    The channels are an image's colours, or a frozen backbone's features. Classes are compared with
    themselves, since a set that is rich in melanomas should not be moved towards benign.
    """

    def __init__(self, source: Source, rows: np.ndarray, table: pd.DataFrame) -> None:
        self.source, self.owner = source, table["record_set"].to_numpy()
        labels, rng = table["target"].to_numpy()[rows], np.random.default_rng(0)
        samples = [
            [rng.permutation(rows[(self.owner[rows] == n) & (labels == y)])[:_SAMPLE] for y in (0, 1)]
            for n in range(self.owner.max() + 1)
        ]
        moments = [[self._moments(sample) for sample in pair] for pair in samples]
        channels = source.take(rows[:1], 0 * rows[:1]).shape[-1]
        self.scale = np.ones((len(samples), channels), np.float32)
        self.offset = np.zeros_like(self.scale)
        for n in range(1, len(samples)):
            # Each class counts by how well both samples measure it.
            trust = [
                len(a) * len(b) / (len(a) + len(b) or 1) for a, b in zip(samples[0], samples[n], strict=True)
            ]
            if sum(trust):
                ours, theirs = (np.average(np.broadcast_arrays(*moments[k]), 0, trust) for k in (0, n))
                self.scale[n] = np.clip(np.sqrt((ours[1] + 1e-12) / (theirs[1] + 1e-12)), 0.5, 2)
                self.offset[n] = ours[0] - self.scale[n] * theirs[0]

    def _moments(self, rows: np.ndarray) -> np.ndarray:
        """Each channel's mean and variance."""
        sums = np.zeros((2, 1))
        for start in range(0, len(rows), _AT_ONCE):
            part = rows[start : start + _AT_ONCE]
            values = np.asarray(self.source.take(part, 0 * part), float)
            values = values.reshape(-1, values.shape[-1])
            sums = sums + np.stack([values.mean(axis=0), (values**2).mean(axis=0)]) * len(part) / len(rows)
        return np.stack([sums[0], np.maximum(sums[1] - sums[0] ** 2, 0)])

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        owner = values_of(rows, self.owner)
        return self.source.load(rows, views) | {"scale": self.scale[owner], "offset": self.offset[owner]}
