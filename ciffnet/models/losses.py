"""The compound loss (section III-F, equations 10 to 12), and the loss that each phase trains with."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from ciffnet.config import Config
from ciffnet.layers.base import Tensor, serialisable
from ciffnet.models import custom

Tensors = Mapping[str, Tensor]
LesionLoss = Callable[[Tensor, Tensor], Tensor]  # from labels and logits to each lesion's loss


def cross_entropy(labels: Tensor, logits: Tensor, gamma: float = 0.0) -> Tensor:
    """Return each lesion's binary cross-entropy (equation 11). A `gamma` above 0 makes it the focal loss."""
    wrongness = ops.cast(logits, "float32") * (1 - 2 * ops.cast(labels, "float32"))
    loss = ops.softplus(wrongness)
    return loss * ops.exp(gamma * ops.log_sigmoid(wrongness)) if gamma else loss


def weight_of_class(labels: Tensor, class_weights: Any) -> Tensor:
    """Return each lesion's weight. `class_weights` has that of a negative, and then that of a positive."""
    labels = ops.cast(labels, "float32")
    return class_weights[0] * (1 - labels) + class_weights[1] * labels


def compound_loss(
    labels: Tensor,
    logits: Tensor,
    context_labels: Tensor,
    context_logits: Tensor,
    index: Tensor,
    primary_weight: float = 0.8,
    class_weights: tuple[float, float] = (1.0, 1.0),
    gamma: float = 0.0,
) -> Tensor:
    """Compute each primary's loss: its own, and the mean of its siblings' (equations 10 and 12).

    Args:
        labels: The primaries' labels, of shape (P,).
        logits: Their logits, of shape (P,).
        context_labels: The context images' labels, of shape (C,). One of -1 means no label, and so no loss.
        context_logits: Their logits, of shape (C,).
        index: Of shape (P, slots). Each primary's context images, with -1 for an empty slot.
        primary_weight: The paper's alpha.
        class_weights: Factors for negative and positive lesions.
        gamma: The focal loss's exponent. With 0, the loss is the cross-entropy.

    Returns:
        A tensor of shape (P,).

    Example:
        ```python
        outputs = model(inputs)
        compound_loss(labels, outputs["logit"], labels, outputs["context_logit"], inputs["index"])
        ```
    """

    def lesion_loss(labels: Tensor, logits: Tensor) -> Tensor:
        return cross_entropy(labels, logits, gamma) * weight_of_class(labels, class_weights)

    own = lesion_loss(labels, logits)
    return _compound(own, lesion_loss, context_labels, context_logits, index, primary_weight)


def _compound(
    own: Tensor, lesion_loss: LesionLoss, labels: Tensor, logits: Tensor, index: Tensor, primary_weight: float
) -> Tensor:
    """Add the mean loss of each primary's labelled siblings. `labels` and `logits` are the context's."""
    is_labelled = ops.take(ops.greater_equal(labels, 0), ops.maximum(index, 0))
    present = ops.cast(ops.logical_and(ops.greater_equal(index, 0), is_labelled), "float32")
    of_context = lesion_loss(ops.maximum(labels, 0), logits)
    by_slot = ops.take(of_context, ops.maximum(index, 0))
    mean_of_siblings = ops.sum(by_slot * present, axis=1) / ops.maximum(ops.sum(present, axis=1), 1)
    return primary_weight * own + (1 - primary_weight) * mean_of_siblings


@serialisable
class CompoundLoss(keras.losses.Loss):
    """The compound loss, for the `compile` of a model from `build_ciffnet`.

    It needs both outputs and the input `index` at once, which that model's `compute_loss` gives it. For a
    model without context it is the cross-entropy.

    Args:
        primary_weight: The primary's share of the loss, which the paper calls alpha.
        class_weights: Factors for negative and positive lesions.
        gamma: The focal loss's exponent. With 0, the loss is the cross-entropy.

    Example:
        ```python
        model.compile("adam", loss=CompoundLoss(primary_weight=0.8))
        ```
    """

    def __init__(
        self,
        primary_weight: float = 0.8,
        class_weights: tuple[float, float] = (1.0, 1.0),
        gamma: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.primary_weight, self.class_weights, self.gamma = primary_weight, class_weights, gamma

    def call(self, y_true: Tensors, y_pred: Tensors) -> Tensor:
        """Both have `logit` and, with context, `context_logit`. `y_true` then has the `index` too."""
        labels, logits = y_true["logit"], y_pred["logit"]
        if "context_logit" not in y_pred:
            return cross_entropy(labels, logits, self.gamma) * weight_of_class(labels, self.class_weights)
        context = y_true["context_logit"], y_pred["context_logit"], ops.cast(y_true["index"], "int32")
        return compound_loss(labels, logits, *context, self.primary_weight, self.class_weights, self.gamma)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("primary_weight", "class_weights", "gamma")}
        return super().get_config() | own


def lesion_loss_of(config: Config) -> LesionLoss:
    """Return the loss of a single lesion that the settings ask for, before any class weights."""
    if config.loss:
        own = custom.rebuild(config.loss)
        return lambda labels, logits: custom.call_loss(own, labels, logits)
    return lambda labels, logits: cross_entropy(labels, logits, config.focal_exponent)


def ciffnet_loss(batch: Tensors, outputs: Tensors, lesion_loss: LesionLoss, config: Config) -> Tensor:
    """Return each primary's loss in any phase of CIFF-Net.

    Args:
        batch: The labels, as `data/sampling.py` describes them.
        outputs: The head's outputs.
        lesion_loss: The loss of a single lesion, with its class's weight.
        config: The settings.

    Returns:
        The compound loss where the head uses context, and otherwise the primary's own.
    """
    loss = lesion_loss(batch["label"], outputs["logit"] + batch.get("logit_offset", 0.0))
    if "context_logit" in outputs:
        context = batch["context_label"], outputs["context_logit"], batch["index"]
        loss = _compound(loss, lesion_loss, *context, config.primary_weight)
    if "diagnosis" in outputs:
        loss = loss + config.diagnosis_weight * diagnosis_loss(batch["diagnosis"], outputs["diagnosis"])
    return loss


def diagnosis_loss(allowed: Tensor, logits: Tensor) -> Tensor:
    """Cross-entropy where a row may allow several classes: minus the log of their summed probability."""
    return ops.logsumexp(logits, axis=-1) - ops.logsumexp(ops.where(allowed > 0, logits, -1e30), axis=-1)
