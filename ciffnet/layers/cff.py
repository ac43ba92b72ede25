from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class CFF(Module):
    """Contextual feature fusion (section III-C, figure 7): many vectors become one.

    Feature attention multiplies each vector by `sigmoid(dense(relu(dense(x))))`. Each result gets a learnt
    logit, and the output is their sum, weighted by the softmax of the logits.

    Args:
        reduction: How many times narrower feature attention's hidden layer is than the vectors.

    Shapes:
        `features` `(batch, slots, width)` and boolean `present` `(batch, slots)` give the fused vector
        `(batch, width)` and the weights `(batch, slots)`.

    Masking:
        A slot that is not `present` has weight 0, whatever it holds. With none present, both outputs are 0.

    Example:
        `fused, weights = CFF()(ops.ones((2, 10, 32)), ops.ones((2, 10), "bool"))`
    """

    def __init__(self, reduction: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(reduction=reduction)
        self.reduction = reduction

    def build(self, features_shape: Shape) -> None:
        width = features_shape[-1]
        hidden = max(width // self.reduction, 1)
        self.squeeze = self.dense("squeeze", width, hidden, "relu")
        self.gate = self.dense("gate", hidden, width, "sigmoid")
        self.score = self.dense("score", width, 1, use_bias=False)

    def call(self, features: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        present = ops.cast(present, "bool")
        features = ops.where(present[..., None], features, ops.zeros_like(features))
        attended = features * self.gate(self.squeeze(features))
        logits = ops.cast(self.score(attended)[..., 0], "float32")  # -1e30 does not fit in float16
        logits = ops.where(present, logits, -1e30)
        # A softmax over the slots. With none present it is uniform, so the mask is applied once more.
        raised = ops.exp(logits - ops.stop_gradient(ops.max(logits, axis=1, keepdims=True)))
        weights = raised / ops.sum(raised, axis=1, keepdims=True) * ops.cast(present, "float32")
        weights = ops.cast(weights, self.compute_dtype)
        return ops.sum(attended * weights[..., None], axis=1), weights

    def compute_output_shape(self, features_shape: Shape) -> tuple[Shape, Shape]:
        batch, slots, width = features_shape
        return (batch, width), (batch, slots)
