from typing import Any

from ciffnet.layers.base import Module, Shape, Tensor, serialisable
from ciffnet.layers.bfu import BFU


@serialisable
class BFF(Module):
    """Binary feature fusion (section III-D, figure 6): a cascade of BFUs that compares two vectors.

    Args:
        width: Width of each BFU, and of the output.
        bfus: Length of the cascade.

    Shapes:
        `a` `(..., m)` and `b` `(..., n)` give `(..., width)`.

    Example:
        `BFF(16)(ops.ones((2, 8)), ops.ones((2, 8)))` has shape `(2, 16)`.
    """

    def __init__(self, width: int = 256, bfus: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(bfus=bfus)
        self.width = width
        self.bfus = bfus
        self.cascade = [
            BFU(width, last=n == bfus - 1, dtype=self.dtype_policy, name=f"unit_{n}") for n in range(bfus)
        ]

    def build(self, a_shape: Shape, b_shape: Shape) -> None:
        for unit in self.cascade:
            unit.build(a_shape, b_shape)
            a_shape = b_shape = (*a_shape[:-1], self.width)

    def call(self, a: Tensor, b: Tensor) -> Tensor:
        for unit in self.cascade[:-1]:
            a, b = unit(a, b)
        return self.cascade[-1](a, b)

    def compute_output_shape(self, a_shape: Shape, b_shape: Shape) -> Shape:
        return (*a_shape[:-1], self.width)
