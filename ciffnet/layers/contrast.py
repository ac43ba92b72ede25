from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class Contrast(Module):
    """How far each of a lesion's features lies from its siblings' mean. It is not in the paper.

    A BFU has to learn to subtract, which a few hundred melanomas do not teach it for hundreds of features.

    Shapes:
        `primary` `(batch, width)`, `context` `(batch, slots, width)` and boolean `present` `(batch, slots)`
        give `(batch, width)`.

    Masking:
        Slots that are not `present` are left out of the mean. With none present, the output is 0.

    Example:
        `Contrast()(ops.ones((2, 8)), ops.ones((2, 10, 8)), ops.ones((2, 10), "bool"))` has shape `(2, 8)`.
    """

    def call(self, primary: Tensor, context: Tensor, present: Tensor) -> Tensor:
        present = ops.cast(present, self.compute_dtype)
        count = ops.sum(present, axis=1, keepdims=True)
        mean = ops.einsum("bs,bsw->bw", present, context) / ops.maximum(count, 1)
        return ops.abs(primary - mean) * ops.minimum(count, 1)

    def compute_output_shape(self, primary_shape: Shape) -> Shape:
        return primary_shape
