"""What the four rival systems of Table II share.

The paper's citations were matched by description. All four have our augmentation, validation and schedules,
and Adam at the authors' rates, but not the authors' decays or AMSGrad. One logit stands for a softmax over
two classes. At the default `width`, their layers are as wide as the authors'.

In an epoch of pairs, half of the partners are of the other class. Random pairs of ISIC 2020 would share their
class 97% of the time.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models.loss import ClassWeights, lesion_loss
from ciffnet.models.network import Network, is_backbone
from ciffnet.models.stage import Stage, TrainingSet, primary_loss

Through = Callable[[keras.Model, Tensor], Tensor]  # calls a backbone
Tensors = Mapping[str, Tensor]


class Rival(Network):
    """It judges one image, and its layers are as wide as its authors' at the default `width` of 256."""

    unsupported = (
        "freeze_backbone",
        "comparator",
        "depths",
        "metadata",
        "inputs",
        "diagnosis_weight",
        "probe",
        "mixup",
    )

    def extract(self, images: Tensor, through: Through, training: bool | None) -> Tensor:
        raise NotImplementedError

    def extractor_parts(self, role: str) -> dict[str, keras.Model]:
        return self.parts

    def encode(
        self, inputs: Tensor, role: str, training: bool | None = None, through: Through | None = None
    ) -> Tensor:
        vectors = self.extract(
            inputs, through or (lambda backbone, x: backbone(x, training=training)), training
        )
        return ops.cast(vectors, "float32")

    def maps(self) -> Tensor:
        """An input for a part that takes a backbone's map."""
        return keras.Input(self.spec.map_shape)


def stage(
    config: Config, batches: Any, trains: tuple[str, ...], epochs: int, rate: float, **more: Any
) -> Stage:
    factors = dict.fromkeys(filter(is_backbone, trains), config.backbone_rate)
    shared: dict[str, Any] = {"rate_factors": factors, "warmup_epochs": config.warmup_epochs}
    return Stage(batches, trains, epochs, rate, reads=("extractor", "fusion"), **shared, **more)


def logit(x: Tensor) -> Tensor:
    """One logit does what the authors' softmax over two classes does."""
    return layers.Dense(1, dtype="float32", name="logit")(x)[:, 0]


def add_linear_head(network: Network, name: str, dropout: float = 0.0) -> None:
    vectors = keras.Input(network.spec.map_shape[-1:])
    network.add(name, vectors, logit(layers.Dropout(dropout, name="drop")(vectors)))


def start_at_prevalence(*heads: str) -> Callable[[Network, TrainingSet], None]:
    def start(network: Network, training: TrainingSet) -> None:
        share = training.positive_share
        for name in heads:
            network.parts[name].get_layer("logit").bias.assign([np.log(share / (1 - share))])

    return start


def activation_map(head: keras.Model, maps: Tensor) -> Tensor:
    """The class activation map: a linear head's logit at each place. No gradient passes through it."""
    logits = head(ops.reshape(maps, (-1, maps.shape[-1])), training=False)
    return ops.stop_gradient(ops.reshape(logits, (-1, *maps.shape[1:3])))


def pooled(maps: Tensor) -> Tensor:
    return ops.mean(ops.cast(maps, "float32"), axis=(1, 2))


def pair_loss(weight: float) -> Callable[..., Tensor]:
    """Each image's cross-entropy, and `weight` times that of whether the two share a class."""

    def loss(config: Config, batch: Tensors, outputs: Tensors, weights: ClassWeights) -> Tensor:
        partner = lesion_loss(
            batch["partner_label"], outputs["partner_logit"], weights, config.focal_exponent
        )
        same = lesion_loss(ops.equal(batch["label"], batch["partner_label"]), outputs["same_logit"])
        return primary_loss(config, batch, outputs, weights) + partner + weight * same

    return loss
