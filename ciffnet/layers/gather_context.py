from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class GatherContext(Module):
    """Look up each primary's context in a pool, so that an image is encoded once for all its siblings.

    Shapes:
        `pool` `(images, width)` and integer `index` `(batch, slots)` give the context
        `(batch, slots, width)` and `present` `(batch, slots)`.

    Masking:
        An index of -1 is an empty slot.

    Example:
        `context, present = GatherContext()(ops.ones((3, 8)), ops.array([[1, 2], [0, -1]]))`
    """

    def call(self, pool: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        present = ops.cast(ops.greater_equal(index, 0), pool.dtype)
        return ops.take(pool, ops.maximum(index, 0), axis=0), present

    def compute_output_shape(self, pool_shape: Shape, index_shape: Shape) -> tuple[Shape, Shape]:
        return (*index_shape, pool_shape[-1]), index_shape
