from collections.abc import Sequence
from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class Reorder(Module):
    """Put each vector's values in another order.

    Args:
        order: For each position of the output, the position of the input that it takes.

    Shapes:
        `(..., features)`, unchanged.

    Example:
        `Reorder([2, 0, 1])(ops.ones((4, 3)))`
    """

    def __init__(self, order: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.order = tuple(order)

    def call(self, vectors: Tensor) -> Tensor:
        return ops.take(vectors, ops.array(list(self.order), "int32"), axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
