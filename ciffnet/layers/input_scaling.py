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
        scale = ops.array(list(self.scale), self.compute_dtype)
        offset = ops.array(list(self.offset), self.compute_dtype)
        pixels = ops.cast(inputs, self.compute_dtype)
        if self.bgr:
            pixels = ops.flip(pixels, axis=-1)
        return pixels * scale + offset

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
