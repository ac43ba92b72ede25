"""The Keras model that becomes the ONNX graph. It gives what `keras_model.compose`'s does."""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from ciffnet.data.siblings import EMPTY
from ciffnet.evaluation.risk import Calibration
from ciffnet.inference.keras_model import from_logit
from ciffnet.inference.scoring import fills_with_black
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network, mean_probability


class OnnxGraph(keras.Model):
    """A backbone that folds share runs once for all of them.

    A model that was trained with black images in its empty slots puts them there itself, so that an index
    of -1 is right for every model.
    """

    def __init__(self, networks: Sequence[Network], calibration: Calibration | None) -> None:
        super().__init__(name="ciffnet")
        self.networks, self.calibration = networks, calibration
        self.parts = [part for network in networks for part in network.parts.values()]
        self.built = True

    def call(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        adds_black = any(map(fills_with_black, self.networks))
        given = _with_black_in_gaps(inputs) if adds_black else inputs
        # Each entry keeps its images alive, so that no other tensor can take their id.
        passes: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

        def once(backbone: keras.Model, images: Tensor) -> Tensor:
            key = id(backbone), id(images)
            if key not in passes:
                passes[key] = images, backbone(images, training=False)
            return passes[key][1]

        def vectors(network: Network, role: str) -> Tensor:
            known = given.get(f"{role}_metadata")
            if network.spec.is_table_only:
                features = ops.zeros_like(given[f"{role}_metadata"][:, :1])
            else:
                features = network.encode(given[role], role, False, once)
            return features if known is None else ops.concatenate([features, known], axis=-1)

        each = []
        for network in self.networks:
            context = vectors(network, "context") if network.uses_context else None
            primary, index = vectors(network, "primary"), given.get("index")
            each.append(network.classify(primary, context, index, training=False))
        outputs = each[0] if len(each) == 1 else {"logit": mean_probability([one["logit"] for one in each])}
        if adds_black and "context_logit" in outputs:
            outputs["context_logit"] = outputs["context_logit"][1:]
        return outputs | from_logit(outputs["logit"], self.calibration)


def _with_black_in_gaps(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put a black image, of which nothing is known, before the context, and point the empty slots at it."""
    filled = dict(given) | {"index": given["index"] - EMPTY}
    for name in "context", "context_metadata":
        if name in given:
            filled[name] = ops.concatenate([ops.zeros_like(given[name][:1]), given[name]], axis=0)
    return filled
