"""One stage of an architecture's training. Commands call the stages phases, and number them from 1."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ciffnet.config import Config, Scope
from ciffnet.data import samplers
from ciffnet.layers.base import Tensor
from ciffnet.models.loss import ClassWeights, lesion_loss
from tfrecords_tools.labels import Positive


class TrainingSet(NamedTuple):
    """What a stage may set its first weights from. The arrays have a value for each training row."""

    inputs: Callable[[], np.ndarray]  # what the extractor is given
    vectors: Callable[[], np.ndarray]  # of shape (views, rows, features); view 0 is the plain image
    labels: np.ndarray
    weights: np.ndarray  # in the loss
    groups: np.ndarray  # rows that no split may part
    positive_share: float  # of the loss
    positive: Positive
    metadata: Callable[
        [], np.ndarray
    ]  # with nothing dropped, and also of the rows that later stages train on


def primary_loss(
    config: Config, batch: Mapping[str, Tensor], outputs: Mapping[str, Tensor], weights: ClassWeights
) -> Tensor:
    return lesion_loss(batch["label"], outputs["logit"], weights, config.focal_exponent)


@dataclass(frozen=True)
class Stage:
    """What a stage trains, on what, and with which defaults.

    Attributes:
        batches: The name of their kind in `samplers.REGISTRY`.
        trains: The names of the parts that learn. Only its `optional_parts` may be lacking.
            With none, the stage repeats the result of the one before it.
        epochs, learning_rate: The defaults.
        build: Adds this stage's parts to the network.
        start: Sets the network's weights from the training set, before the first epoch.
        restart: Takes its place where the weights come from a run that is being fine-tuned.
        forward: The outputs in training, from the network, the batch and the call for backbones. By default
            they are those of `encode` and then `classify`.
        segment: Mask logits, from the network, images and the call for backbones. A stage with this trains on
            the rows that have masks, which are its images' fourth channel, and is judged by Dice.
        scores: False while the network cannot score a lesion yet.
        learns_input: Whether something before a backbone learns, and so needs the gradient of its input.
        loss: Each primary's loss, from the config, the batch, the network's outputs and the class weights.
        uses_context: Whether `classify` takes the primary's siblings from this stage on.
        rate_factors: Factors on the learning rate, by part.
        warmup_epochs: For so many epochs the backbone is held still.
        needs: What its batches must have beyond labels: `diagnosis`.
        reads: The scopes of the settings that affect it, besides those that affect every stage.
    """

    batches: str
    trains: tuple[str, ...]
    epochs: int
    learning_rate: float
    build: Callable[[Any], None] | None = None
    start: Callable[[Any, TrainingSet], None] | None = None
    loss: Callable[..., Tensor] = primary_loss
    restart: Callable[[Any, TrainingSet], None] | None = None
    forward: Callable[..., dict[str, Tensor]] | None = None
    segment: Callable[..., Tensor] | None = None
    scores: bool = True
    learns_input: bool = False
    uses_context: bool = False
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    warmup_epochs: int = 0
    needs: tuple[str, ...] = ()
    reads: tuple[Scope, ...] = ()

    @property
    def sampler(self) -> type[samplers.Sampler]:
        return samplers.REGISTRY[self.batches]

    def settings(self, config: Config) -> list[str]:
        """The settings that decide this stage's result, and that no resumed run may change."""
        scopes: list[Scope] = ["every stage", *self.reads]
        if config.freeze_backbone or self.sampler.cached_features:
            scopes.append("cache")
        return Config.names(resumable=False, scopes=scopes)
