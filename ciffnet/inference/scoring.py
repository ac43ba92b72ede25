"""Feature vectors to scores."""

from typing import NamedTuple

import numpy as np

from ciffnet.data.loader import Placed
from ciffnet.data.siblings import BLACK, EMPTY
from ciffnet.inference.passes import Passes
from ciffnet.models.network import Network

_PAIRS_AT_ONCE = 2560
_MOST_PRIMARIES = 256
_FEWEST_SLOTS = 16


class Scores(NamedTuple):
    logit: np.ndarray
    attention: np.ndarray  # of the same shape as the index


def with_black(rows: np.ndarray, network: Network) -> np.ndarray:
    """The rows to encode before scoring `rows`: black comes last, if the model fills gaps with it."""
    return np.append(rows, BLACK) if fills_with_black(network) else rows


def with_metadata(vectors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Put each row's metadata after its vector of each role."""
    if not known.size:
        return vectors
    return np.concatenate([vectors, np.repeat(known[:, None], vectors.shape[1], axis=1)], axis=-1)


def fills_with_black(network: Network) -> bool:
    return network.uses_context and network.config.missing_context == "black"


def black_in_gaps(index: np.ndarray, network: Network) -> np.ndarray:
    """The index with the black image, which follows the scored rows, wherever the model expects it."""
    if not fills_with_black(network):
        return index
    context = network.config.context
    index = np.pad(index, [(0, 0), (0, max(context - index.shape[1], 0))], constant_values=EMPTY)
    return np.where((index == EMPTY) & (np.arange(index.shape[1]) < context), len(index), index)


def power_of_two(count: int) -> int:
    """The least that is not under `count`. Sizes are padded to these, so that few shapes are compiled."""
    return 1 << (count - 1).bit_length()


class Scorer:
    """Vectors, as an `Encoder` and `with_metadata` give them, to logits, with the weights at its making."""

    def __init__(self, passes: Passes, network: Network) -> None:
        self.engine, self.network, self._classify = passes.engine, network, passes.classifier(network)

    def __call__(self, vectors: np.ndarray, index: np.ndarray) -> Scores:
        count, slots = index.shape
        index = black_in_gaps(index, self.network)
        width = self._padded_slots(index.shape[1])
        size = min(max(_PAIRS_AT_ONCE // width, 1), _MOST_PRIMARIES)
        size += -size % self.engine.replicas
        index = np.pad(index, [(0, -count % size), (0, width - index.shape[1])], constant_values=EMPTY)
        primaries = np.arange(len(index)) % count
        started = [
            self._start(vectors, primaries[first : first + size], index[first : first + size])
            for first in range(0, count, size)
        ]
        outputs = list(map(self.engine.fetch, started))
        logits = np.concatenate([one["logit"] for one in outputs])[:count].astype(np.float64)
        if "attention" not in outputs[0]:
            return Scores(logits, np.zeros((count, slots), np.float32))
        return Scores(logits, np.concatenate([one["attention"] for one in outputs])[:count, :slots])

    def _padded_slots(self, slots: int) -> int:
        """Under the usual settings, the controls with fewer siblings then have the full context's shape."""
        if not self.network.uses_context:
            return slots
        padded, context = max(power_of_two(slots), _FEWEST_SLOTS), self.network.config.context
        return min(padded, context) if slots <= context else padded

    def _start(self, vectors: np.ndarray, primaries: np.ndarray, index: np.ndarray) -> Placed:
        needed, place = np.unique(np.maximum(index, 0), return_inverse=True)
        in_pool = np.where(index == EMPTY, EMPTY, place.reshape(index.shape)).astype(np.int32)
        room = power_of_two(max(len(needed), 2 * len(index))) if self.network.uses_context else 1
        share = len(index) // self.engine.replicas
        own = slice(self.engine.local.start * share, self.engine.local.stop * share)
        split = {"primary": vectors[primaries[own], 0], "index": in_pool[own]}
        return self._classify(self.engine.put(split, {"context": vectors[np.resize(needed, room), -1]}))
