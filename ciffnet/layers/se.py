from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class SE(Module):
    """Squeeze and excitation (Hu et al., 2018), a comparator of Table II: a gate on each channel.

    Args:
        reduction: How many times narrower the hidden layer is than the map has channels.

    Shapes:
        `(batch, height, width, channels)`, unchanged.

    Example:
        `SE()(ops.ones((2, 8, 8, 32)))`
    """

    def __init__(self, reduction: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(reduction=reduction)
        self.reduction = reduction

    def build(self, input_shape: Shape) -> None:
        hidden = max(input_shape[-1] // self.reduction, 1)
        self.squeeze = self.dense("squeeze", input_shape[-1], hidden, "relu")
        self.excite = self.dense("excite", hidden, input_shape[-1])

    def call(self, inputs: Tensor) -> Tensor:
        gate = ops.sigmoid(self._channel_logits(ops.mean(inputs, axis=(1, 2))))
        return inputs * gate[:, None, None]

    def _channel_logits(self, pooled: Tensor) -> Tensor:
        return self.excite(self.squeeze(pooled))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
