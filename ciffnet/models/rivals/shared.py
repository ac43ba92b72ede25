"""The small pieces that several rivals use."""

import keras
from keras import layers, ops

from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models.losses import LesionLoss, Tensors, cross_entropy
from ciffnet.models.network import mean_probability


def logit(x: Tensor) -> Tensor:
    """One logit does what the authors' softmax over two classes does."""
    return layers.Dense(1, dtype="float32", name="logit")(x)[:, 0]


def linear_classifier(name: str, channels: int, dropout: float = 0.0) -> keras.Model:
    vectors = keras.Input((channels,))
    return keras.Model(vectors, logit(layers.Dropout(dropout, name="drop")(vectors)), name=name)


def averaging_head(*classifiers: keras.Model) -> keras.Model:
    """Give each classifier its own part of the vector, and average their probabilities."""
    vectors = keras.Input((sum(one.input.shape[-1] for one in classifiers),), name="primary")
    if len(classifiers) == 1:
        return keras.Model({"primary": vectors}, {"logit": classifiers[0](vectors)}, name="head")
    parts = ops.split(vectors, len(classifiers), axis=-1)
    logits = [classifier(part) for classifier, part in zip(classifiers, parts, strict=True)]
    return keras.Model({"primary": vectors}, {"logit": mean_probability(logits)}, name="head")


def activation_map(classifier: keras.Model, maps: Tensor) -> Tensor:
    """The class activation map: a linear classifier's logit at each place. No gradient passes through it."""
    logits = classifier(ops.reshape(maps, (-1, maps.shape[-1])))
    return ops.stop_gradient(ops.reshape(logits, (-1, *maps.shape[1:3])))


def pooled(maps: Tensor) -> Tensor:
    return ops.mean(ops.cast(maps, "float32"), axis=(1, 2))


def pair_loss(
    batch: Tensors, outputs: Tensors, lesion_loss: LesionLoss, config: Config, *, weight: float
) -> Tensor:
    """Each image's loss, and `weight` times the cross-entropy of whether the two share a class."""
    own = lesion_loss(batch["label"], outputs["logit"])
    partner = lesion_loss(batch["partner_label"], outputs["partner_logit"])
    same = cross_entropy(ops.equal(batch["label"], batch["partner_label"]), outputs["same_logit"])
    return own + partner + weight * same
