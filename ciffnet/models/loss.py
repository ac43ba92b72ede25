"""The compound loss (section III-F, equations 10 to 12)."""

from keras import ops

from ciffnet.layers.base import Tensor

ClassWeights = tuple[float, float]  # of negative and of positive lesions


def lesion_loss(
    labels: Tensor, logits: Tensor, class_weights: tuple[float, float] = (1.0, 1.0), gamma: float = 0.0
) -> Tensor:
    """Each lesion's binary cross-entropy, from its logit (equation 11). `gamma` > 0 makes it focal."""
    labels = ops.cast(labels, "float32")
    wrongness = ops.cast(logits, "float32") * (1 - 2 * labels)
    loss = ops.softplus(wrongness) * (class_weights[0] * (1 - labels) + class_weights[1] * labels)
    return loss * ops.exp(gamma * ops.log_sigmoid(wrongness)) if gamma else loss


def diagnosis_loss(allowed: Tensor, logits: Tensor) -> Tensor:
    """Cross-entropy where a row may allow several classes: minus the log of their summed probability."""
    return ops.logsumexp(logits, axis=-1) - ops.logsumexp(ops.where(allowed > 0, logits, -1e30), axis=-1)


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
    """Each primary's loss: its own, and the mean over its context's real slots (equations 10 and 12).

    Args:
        labels, logits: Of the primaries, shape (P,).
        context_labels, context_logits: Of the context images, shape (C,).
        index: Shape (P, slots). Each primary's context images, with -1 for an empty slot.
        primary_weight: The paper's alpha.
        class_weights: Factors for negative and positive lesions.
        gamma: The focal loss's exponent; 0 is plain cross-entropy.
    """
    present = ops.cast(ops.greater_equal(index, 0), "float32")
    each = ops.take(lesion_loss(context_labels, context_logits, class_weights, gamma), ops.maximum(index, 0))
    contextual = ops.sum(each * present, axis=1) / ops.maximum(ops.sum(present, axis=1), 1)
    return (
        primary_weight * lesion_loss(labels, logits, class_weights, gamma) + (1 - primary_weight) * contextual
    )
