from collections.abc import Sequence
from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class InputScaling(Module):
    """Turn 0-255 RGB into what a backbone's weights were trained on.

    Args:
        scale: A factor for each output channel.
        offset: Added to each output channel, after the factor.
        bgr: Reverse the channels first.

    Shapes:
        `(..., 3)`, unchanged.

    Example:
        `InputScaling([1 / 127.5] * 3, [-1] * 3)` maps 0-255 to -1..1.
    """

    def __init__(
        self, scale: Sequence[float], offset: Sequence[float], bgr: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.scale = tuple(scale)
        self.offset = tuple(offset)
        self.bgr = bgr

    def call(self, inputs: Tensor) -> Tensor:
        scale, offset = (ops.array(list(values), self.compute_dtype) for values in (self.scale, self.offset))
        pixels = ops.cast(inputs, self.compute_dtype)
        return (ops.flip(pixels, axis=-1) if self.bgr else pixels) * scale + offset

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
