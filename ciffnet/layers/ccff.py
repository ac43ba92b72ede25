from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable
from ciffnet.layers.bff import BFF
from ciffnet.layers.cff import CFF


@serialisable
class CCFF(Module):
    """Comparative contextual feature fusion (section III-D, figure 5).

    BFF compares the primary vector with each context vector, and a CFF of its own fuses the comparisons.

    Args:
        width: Width of the BFF, and of the output.
        bfus: Length of the BFF's cascade.

    Shapes:
        `primary` `(batch, m)`, `context` `(batch, slots, n)` and boolean `present` `(batch, slots)` give
        the comparative vector `(batch, width)` and the weights `(batch, slots)`.

    Masking:
        As in `CFF`.

    Example:
        `fused, weights = CCFF(16)(ops.ones((2, 8)), ops.ones((2, 10, 8)), ops.ones((2, 10), "bool"))`
    """

    def __init__(self, width: int = 256, bfus: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.bfus = bfus
        self.bff = BFF(width, bfus, dtype=self.dtype_policy, name="bff")
        self.cff = CFF(dtype=self.dtype_policy, name="cff")

    def build(self, primary_shape: Shape, context_shape: Shape) -> None:
        self.bff.build((*context_shape[:-1], primary_shape[-1]), context_shape)
        self.cff.build((*context_shape[:-1], self.width))

    def call(self, primary: Tensor, context: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        context = ops.where(ops.cast(present, "bool")[..., None], context, ops.zeros_like(context))
        # Adding zeros repeats the primary for each slot, even if their number is unknown when tracing.
        beside_each = primary[:, None, :] + ops.zeros_like(context[..., :1])
        return self.cff(self.bff(beside_each, context), present)

    def compute_output_shape(self, primary_shape: Shape, context_shape: Shape) -> tuple[Shape, Shape]:
        return (primary_shape[0], self.width), (primary_shape[0], context_shape[1])
