"""Where in an image a network finds what raises its score. docs/method.md has the method."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from ciffnet.backend.base import Engine
from ciffnet.data.loader import load_ahead
from ciffnet.data.siblings import EMPTY
from ciffnet.data.sources import stored_inputs
from ciffnet.inference.passes import Passes
from ciffnet.layers.base import Tensor
from ciffnet.models.depths import summaries
from ciffnet.models.network import Network, is_backbone
from tfrecords_tools.records import Records

SIDE = 64
_AT_ONCE = 4


class Cut(NamedTuple):
    """A backbone in two halves, which meet at the maps that are pooled."""

    before: keras.Model
    after: Callable[[list[Tensor]], Tensor]
    as_grids: list[Callable[[Tensor], Tensor]]  # for each of the maps

    @classmethod
    def of(cls, backbone: keras.Model) -> "Cut":
        if not (pools := summaries(backbone)):
            return cls(backbone, lambda maps: maps[0], [lambda maps: maps])
        pooled = [pool.input for pool in pools]
        halves = keras.Model(backbone.input, pooled), keras.Model(pooled, backbone.output)
        return cls(*halves, [pool.as_map for pool in pools])

    def maps(self, images: Tensor) -> list[Tensor]:
        return list(keras.tree.flatten(self.before(images, training=False)))


class Depth(NamedTuple):
    """A batch's feature maps at one depth, each of shape (images, height, width, channels)."""

    maps: Tensor
    blank: Tensor  # of the same images with nothing to see in them
    gradient: Tensor  # of the logit


def heat_maps(passes: Passes, networks: Sequence[Network], records: Records, rows: np.ndarray) -> np.ndarray:
    """Of shape (rows, SIDE, SIDE), from 0 to each image's peak at 1, for lesions judged without context."""
    engine, config = passes.engine, networks[0].config
    metadata = networks[0].metadata.of(records)
    evidence = [passes.of("heat", network.parts, Evidence(engine, network)) for network in networks]
    batches = (
        {"primary": part, "primary_view": np.zeros_like(part), "metadata": metadata[part]}
        for part in np.resize(rows, (-(-len(rows) // _AT_ONCE), _AT_ONCE))
    )
    found = [
        sum(engine.fetch(one(batch))[:_AT_ONCE] for one in evidence)
        for batch in load_ahead(batches, stored_inputs([records], config), ["primary"], engine)
    ]
    heat = np.maximum(np.concatenate(found)[: len(rows)], 0)
    return np.asarray(heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-30))


def logits_alone(
    network: Network, images: Tensor, metadata: Tensor, through: Callable[..., Tensor] | None = None
) -> Tensor:
    """Each image's logit without context. `through` is as in `Network.encode`."""
    vectors = ops.concatenate([network.encode(images, "primary", False, through), metadata], axis=-1)
    alone = ops.full((images.shape[0], 1), EMPTY, "int32")
    return network.classify(vectors, vectors, alone, training=False)["logit"]


def blank_like(images: Tensor) -> Tensor:
    return ops.broadcast_to(ops.mean(ops.cast(images, "float32"), (1, 2), keepdims=True), images.shape)


def summed(shares: Sequence[Tensor]) -> Tensor:
    """Each depth's shares, by place and channel, as one map of side SIDE where each counts by its total."""
    maps = [ops.sum(one, -1, keepdims=True) for one in shares]
    return sum(ops.image.resize(one, (SIDE, SIDE))[..., 0] * one.shape[1] * one.shape[2] for one in maps)


class Evidence:
    """Each place's share of the logit, to first order, beyond that of the image's average place.

    Features count from those of a blank image. Else padding and position embeddings draw the same pattern
    on every lesion.
    """

    def __init__(self, engine: Engine, network: Network) -> None:
        self.engine, self.network = engine, network
        self.cuts = {id(part): Cut.of(part) for name, part in network.parts.items() if is_backbone(name)}

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensor:
        return summed([centred_shares(depth) for depth in self.depths(batch)])

    def depths(
        self, batch: Mapping[str, Tensor], blanking: Callable[[Tensor], Tensor] = blank_like
    ) -> list[Depth]:
        """Of every backbone that the network calls. `blanking` takes from images what there is to see."""
        images = self.engine.model_inputs(batch["primary"])
        maps: dict[int, list[Tensor]] = {}  # by the id of each backbone that the network calls
        blank: dict[int, list[Tensor]] = {}

        def noting(backbone: keras.Model, x: Tensor) -> Tensor:
            cut = self.cuts[id(backbone)]
            maps[id(backbone)], blank[id(backbone)] = cut.maps(x), cut.maps(blanking(x))
            return cut.after(maps[id(backbone)])

        def logits(given: list[list[Tensor]]) -> Tensor:
            outputs = {key: self.cuts[key].after(own) for key, own in zip(maps, given, strict=True)}
            return logits_alone(self.network, images, batch["metadata"], lambda part, _: outputs[id(part)])

        self.network.encode(images, "primary", False, noting)
        depths = []
        for key, gradients in zip(maps, self.engine.gradient(logits, list(maps.values())), strict=True):
            as_grids = self.cuts[key].as_grids
            for as_grid, *tensors in zip(as_grids, maps[key], blank[key], gradients, strict=True):
                depths.append(Depth(*(ops.cast(as_grid(one), "float32") for one in tensors)))
        return depths


def centred_shares(depth: Depth) -> Tensor:
    features = depth.maps - depth.blank
    return depth.gradient * (features - ops.mean(features, (1, 2), keepdims=True))
