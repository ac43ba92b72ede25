"""Where in an image a network finds what raises its score. docs/method.md has the method.

On HAM10000, no method beat deleting the darkest places. LayerCAM came closest, but it hardly changes when the
classifier's weights are shuffled (a rank correlation of 0.92, against 0.22 or less), so it is not used.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from ciffnet.backend.engine import Engine
from ciffnet.data.loading import Images, load_ahead
from ciffnet.data.siblings import EMPTY
from ciffnet.inference.predictor import Predictor
from ciffnet.layers import Zoom
from ciffnet.layers.base import Tensor
from ciffnet.models.backbones.depths import summaries
from ciffnet.models.network import Network, is_backbone, with_backbone_call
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


def has_heat_maps(network: Network) -> bool:
    """Whether its feature maps lie over the whole image. Those that follow a zoom do not."""
    return not (
        network.spec.takes_features
        or any(isinstance(one, Zoom) for one in network.extractor("primary").layers)
    )


def heat_maps(
    predictor: Predictor, networks: Sequence[Network], records: Records, rows: np.ndarray
) -> np.ndarray:
    """Return maps of shape (rows, SIDE, SIDE), each scaled from 0 to 1. No lesion gets its siblings."""
    engine, metadata = predictor.engine, networks[0].metadata.of(records)
    each = [Evidence(engine, network) for network in networks]
    compiled = [predictor.compiled("heat", one.layers, one) for one in each]
    batches = (
        {"primary": part, "primary_view": np.zeros_like(part), "metadata": metadata[part]}
        for part in np.resize(rows, (-(-len(rows) // _AT_ONCE), _AT_ONCE))
    )
    found = [
        sum(engine.fetch(one(batch))[:_AT_ONCE] for one in compiled)
        for batch in load_ahead(batches, Images([records], networks[0].config), ["primary"], engine)
    ]
    heat = np.maximum(np.concatenate(found)[: len(rows)], 0)
    return np.asarray(heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-30))


class Evidence:
    """Computes how much more each position adds to the logit than the average one does, to first order.

    A blank image's features are subtracted first. Otherwise padding and position embeddings would draw the
    same pattern on every lesion.
    """

    def __init__(self, engine: Engine, network: Network) -> None:
        self.engine, self.network = engine, network
        self.layers = network.layers | (
            {"backbone": network.frozen_backbone} if network.frozen_backbone else {}
        )
        self.cuts = {name: Cut.of(layer) for name, layer in self.layers.items() if is_backbone(name)}

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensor:
        images = self.engine.model_inputs(batch["primary"])
        maps: dict[str, list[Tensor]] = {}  # by the name of each backbone that the network calls
        blank: dict[str, list[Tensor]] = {}

        def recording(backbone: keras.Model, x: Tensor) -> Tensor:
            cut, mean_colour = self.cuts[backbone.name], ops.mean(ops.cast(x, "float32"), (1, 2), True)
            maps[backbone.name] = cut.maps(x)
            blank[backbone.name] = cut.maps(ops.broadcast_to(mean_colour, x.shape))
            return cut.after(maps[backbone.name])

        def logits(given: list[list[Tensor]]) -> Tensor:
            outputs = {name: self.cuts[name].after(own) for name, own in zip(maps, given, strict=True)}
            features = self._features(images, lambda backbone, _: outputs[backbone.name])
            vectors = ops.concatenate([features, batch["metadata"]], axis=-1)
            alone = {
                "primary": vectors,
                "context": vectors,
                "index": ops.full((images.shape[0], 1), EMPTY, "int32"),
            }
            head = self.network.head
            return head({name: alone[name] for name in head.input}, training=False)["logit"]

        self._features(images, recording)
        heat = 0
        for name, gradients in zip(maps, self.engine.gradient(logits, list(maps.values())), strict=True):
            for as_grid, *tensors in zip(
                self.cuts[name].as_grids, maps[name], blank[name], gradients, strict=True
            ):
                own, of_blank, gradient = (ops.cast(as_grid(one), "float32") for one in tensors)
                features = own - of_blank
                shares = ops.sum(
                    gradient * (features - ops.mean(features, (1, 2), keepdims=True)), -1, keepdims=True
                )
                # Each depth counts by its total, whatever its number of places.
                heat += ops.image.resize(shares, (SIDE, SIDE))[..., 0] * shares.shape[1] * shares.shape[2]
        return heat

    def _features(self, images: Tensor, call: Callable[[keras.Model, Tensor], Tensor]) -> Tensor:
        frozen, extractor = self.network.frozen_backbone, self.network.extractor("primary")
        return with_backbone_call(extractor, call)(call(frozen, images) if frozen else images, training=False)
