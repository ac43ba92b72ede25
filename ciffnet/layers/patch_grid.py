from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


def tokens_as_map(tokens: Tensor, side: int) -> Tensor:
    """The last `side * side` tokens are the patches, row by row."""
    return ops.reshape(tokens[:, -(side**2) :], (-1, side, side, tokens.shape[-1]))


@serialisable
class PatchGrid(Module):
    """Lay a vision transformer's patch tokens out as a feature map, without the class and register tokens.

    Args:
        side: Patches along one side of the image.

    Shapes:
        `(batch, leading + side * side, channels)` to `(batch, side, side, channels)`.

    Example:
        `PatchGrid(3)(ops.ones((2, 10, 8)))` has shape `(2, 3, 3, 8)`.
    """

    def __init__(self, side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(side=side)
        self.side = side

    def call(self, inputs: Tensor) -> Tensor:
        return tokens_as_map(inputs, self.side)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.side, self.side, input_shape[-1]
