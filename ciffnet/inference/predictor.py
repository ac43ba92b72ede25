"""Running networks forward: from rows to feature vectors, and from vectors to scores."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ciffnet.backend.engine import Engine, Forward, Variables
from ciffnet.config import Config
from ciffnet.data.loading import Placed, Source, load_ahead
from ciffnet.data.siblings import BLACK, EMPTY, values_of
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network, layers_of, with_backbone_call
from ciffnet.runs import weights
from tfrecords_tools._support.terminal import progress

_PAIRS_AT_ONCE = 2560  # of a lesion and a sibling
_MOST_PRIMARIES, _FEW_PRIMARIES = 256, 16  # One patient is not padded to a whole batch.
_FEWEST_PADDED_SLOTS = 16


class Scores(NamedTuple):
    logit: np.ndarray
    attention: np.ndarray  # of the index's shape, and NaN where a user's fusion gives none


class Predictor:
    """Compiles each forward pass once, for all folds, phases and roles whose models have the same shape.

    A compiled pass may hold a copy of its model's weights, so ask for it again after they have changed.
    """

    def __init__(self, engine: Engine, config: Config) -> None:
        self.engine, self.config = engine, engine.resolve(config)
        self._compiled: dict[Hashable, Callable[[Variables], Forward]] = {}
        self._backbone_pass = cache(lambda backbone: engine.backbone_pass(backbone, self.config))
        self.with_fast_backbones = cache(lambda model: with_backbone_call(model, self._run_backbone))

    def compiled(
        self, purpose: Hashable, layers: Mapping[str, keras.Layer], function: Callable[..., Any]
    ) -> Forward:
        """Compile a function that calls only `layers`, or reuse one with this purpose and such layers."""
        named = weights.named(layers, seeds=True)
        key = purpose, tuple((name, tuple(variable.shape)) for name, variable in named.items())
        variables = list(named.values())
        if key not in self._compiled:
            self._compiled[key] = self.engine.compile_forward(function, variables, self.config)
        return self._compiled[key](variables)

    def maps(self, backbone: keras.Model, averaged: bool = False) -> Forward:
        """Return a pass from images to a backbone's maps in float32, or to each map's mean."""

        def maps(images: Tensor) -> Tensor:
            found = ops.cast(self._run_backbone(backbone, images), "float32")
            return ops.mean(found, (1, 2), keepdims=True) if averaged else found

        return self.compiled(("maps", averaged), {"backbone": backbone}, maps)

    def extractor(self, network: Network, role: str) -> Forward:
        """Return a pass from images, or from a frozen backbone's maps, to vectors."""
        model = network.extractor(role)
        layers = {name.removeprefix("context_"): layer for name, layer in layers_of(model).items()}
        return self.compiled("vectors", layers, lambda x: self.with_fast_backbones(model)(x, training=False))

    def scorer(self, network: Network) -> "Scorer":
        def head(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
            outputs = network.head({name: batch[name] for name in network.head.input}, training=False)
            return {
                name: ops.cast(outputs[name], "float32") for name in ("logit", "attention") if name in outputs
            }

        return Scorer(self.engine, network, self.compiled("scores", layers_of(network.head), head))

    def _run_backbone(self, backbone: keras.Model, images: Tensor) -> Tensor:
        if self.engine.accelerators:  # The rewritten forms were only measured to help a CPU.
            return backbone(images, training=False)
        return self._backbone_pass(backbone).predict(images)

    def batches(
        self,
        work: Callable[[Placed], list[Placed]],
        source: Source,
        rows: np.ndarray,
        views: np.ndarray,
        label: str,
        batch_size: int | None = None,
    ) -> Iterator[list[np.ndarray]]:
        """Load each row once, in batches of one shape, and yield what `work` gives for each."""
        size = batch_size or self.config.batch_size
        starts, most_pending = range(0, len(rows), size), self.engine.batches_between_waits
        batches = (
            {
                "primary": np.resize(rows[s : s + size], size),
                "primary_view": np.resize(views[s : s + size], size),
            }
            for s in starts
        )
        pending: deque[tuple[int, list[Placed]]] = deque()
        with progress(label, len(rows)) as advance:
            for start, batch in zip(
                starts, load_ahead(batches, source, ["primary"], self.engine), strict=True
            ):
                pending.append((min(size, len(rows) - start), work(batch)))
                is_last = start == starts[-1]
                if is_last or len(pending) >= most_pending:
                    # The later half stays in the devices' queue, which keeps them busy meanwhile.
                    while len(pending) > (0 if is_last else most_pending // 2):
                        count, results = pending.popleft()
                        yield [self.engine.fetch(result)[:count] for result in results]
                        advance(count)

    def stream(
        self, forward: Forward, source: Source, rows: np.ndarray, views: np.ndarray, label: str
    ) -> Iterator[np.ndarray]:
        """Yield the results of one pass over these rows' inputs, batch by batch."""
        for [found] in self.batches(
            lambda batch: [forward(self.engine.inputs(batch))], source, rows, views, label
        ):
            yield found

    def feature_batches(
        self, network: Network, source: Source, rows: np.ndarray, views: np.ndarray, label: str
    ) -> Iterator[np.ndarray]:
        """Yield these rows' vectors batch by batch, each of shape (rows, extractors, features)."""
        extractors = [self.extractor(network, role) for role in network.extractors]

        def encode(batch: Placed) -> list[Placed]:
            inputs = self.engine.inputs(batch)
            return [extractor(inputs) for extractor in extractors]

        return (np.stack(by_role, axis=1) for by_role in self.batches(encode, source, rows, views, label))

    def features(
        self, network: Network, source: Source, rows: np.ndarray, label: str = "Scoring", view: int = 0
    ) -> np.ndarray:
        return np.concatenate(
            list(self.feature_batches(network, source, rows, np.full(len(rows), view), label))
        )


class Scorer(NamedTuple):
    """A network's compiled head."""

    engine: Engine
    network: Network
    head: Forward

    def __call__(self, vectors: np.ndarray, index: np.ndarray) -> Scores:
        """Score each row of `index` beside the siblings that it lists.

        Args:
            vectors: Of shape (rows, extractors, size), as `with_metadata` gives them.
            index: Each lesion's siblings, as rows of `vectors`.

        Returns:
            The logits and the attention.
        """
        slots, filled = index.shape[1], black_in_gaps(index, self.network)
        counts = (filled != EMPTY).sum(axis=1)
        waiting, started = np.argsort(-counts, kind="stable"), []  # Lesions with few siblings need few slots.
        while len(waiting):
            width = self._padded_slots(counts[waiting[0]])
            most = _FEW_PRIMARIES if len(index) <= _FEW_PRIMARIES else _MOST_PRIMARIES
            size = min(max(_PAIRS_AT_ONCE // width, 1), most)
            size += -size % self.engine.replicas
            rows, waiting = waiting[:size], waiting[size:]
            own = filled[np.resize(rows, size), :width]
            own = np.pad(own, [(0, 0), (0, width - own.shape[1])], constant_values=EMPTY)
            started.append((rows, self._start(vectors, np.resize(rows, size), own)))
        logits, attention = np.empty(len(index)), np.zeros(index.shape, np.float32)
        for rows, result in started:
            outputs = self.engine.fetch(result)
            logits[rows] = outputs["logit"][: len(rows)]
            if "attention" in outputs:
                found = outputs["attention"][: len(rows), :slots]
                attention[rows, : found.shape[1]] = found
            elif self.network.uses_context:
                attention[rows] = np.nan
        return Scores(logits, attention)

    def _padded_slots(self, slots: int) -> int:
        """Round up to training's number of slots, or else to a power of two, so that few shapes compile."""
        context = self.network.config.context if self.network.uses_context else 1
        return context if slots <= context else max(power_of_two(int(slots)), _FEWEST_PADDED_SLOTS)

    def _start(self, vectors: np.ndarray, primaries: np.ndarray, index: np.ndarray) -> Placed:
        needed, place = np.unique(np.maximum(index, 0), return_inverse=True)
        in_pool = np.where(index == EMPTY, EMPTY, place.reshape(index.shape)).astype(np.int32)
        room = power_of_two(max(len(needed), 2 * len(index))) if self.network.uses_context else 1
        share = len(index) // self.engine.replicas
        own = slice(self.engine.local.start * share, self.engine.local.stop * share)
        split = {"primary": vectors[primaries[own], 0], "index": in_pool[own]}
        return self.head(self.engine.put(split, {"context": vectors[np.resize(needed, room), -1]}))


def with_metadata(features: np.ndarray, rows: np.ndarray, metadata: np.ndarray) -> np.ndarray:
    """Put each row's metadata after its features from each extractor."""
    if not metadata.size:
        return features
    known = np.repeat(values_of(rows, metadata)[:, None], features.shape[1], axis=1)
    return np.concatenate([features, known], axis=-1)


def fills_with_black(network: Network) -> bool:
    return network.uses_context and network.config.missing_context == "black"


def with_black(rows: np.ndarray, network: Network) -> np.ndarray:
    """Return the rows to encode before scoring `rows`: black comes last, if the model fills gaps with it."""
    return np.append(rows, BLACK) if fills_with_black(network) else rows


def black_in_gaps(index: np.ndarray, network: Network) -> np.ndarray:
    """Return the index with the black image, which follows the scored rows, wherever the model expects it."""
    if not fills_with_black(network):
        return index
    context = network.config.context
    index = np.pad(index, [(0, 0), (0, max(context - index.shape[1], 0))], constant_values=EMPTY)
    return np.where((index == EMPTY) & (np.arange(index.shape[1]) < context), len(index), index)


def power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()
