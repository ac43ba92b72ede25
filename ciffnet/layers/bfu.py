from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class BFU(Module):
    """Binary fusion unit (section III-D, figure 6).

    `z = dense([a, b])`, `a' = dense([a, z])` and `b' = dense([b, z])`, each with a ReLU.

    Args:
        width: Length of `z`, `a'` and `b'`.
        last: Return `z` alone, as the last unit of a cascade does, and not `(a', b')`.

    Shapes:
        `a` `(..., m)` and `b` `(..., n)` give tensors of shape `(..., width)`.

    Example:
        `a, b = BFU(16)(ops.ones((2, 8)), ops.ones((2, 8)))`
    """

    def __init__(self, width: int = 256, last: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(width=width)
        self.width = width
        self.last = last

    def build(self, a_shape: Shape, b_shape: Shape) -> None:
        self.compare = self.dense("compare", a_shape[-1] + b_shape[-1], self.width, "relu")
        if not self.last:
            self.refine_a = self.dense("refine_a", a_shape[-1] + self.width, self.width, "relu")
            self.refine_b = self.dense("refine_b", b_shape[-1] + self.width, self.width, "relu")

    def call(self, a: Tensor, b: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        z = self.compare(ops.concatenate([a, b], axis=-1))
        if self.last:
            return z
        refined_a = self.refine_a(ops.concatenate([a, z], axis=-1))
        refined_b = self.refine_b(ops.concatenate([b, z], axis=-1))
        return refined_a, refined_b

    def compute_output_shape(self, a_shape: Shape, b_shape: Shape) -> Shape:
        shape = (*a_shape[:-1], self.width)
        return shape if self.last else (shape, shape)
