"""The maximum, for wherever a gradient passes through it."""

from collections.abc import Sequence

from keras import ops

from ciffnet.layers.base import Tensor


def peak(values: Tensor, axes: Sequence[int]) -> Tensor:
    """As `ops.max` with `keepdims`, but its gradient goes to one place.

    That of `ops.max` is divided among the values that equal the maximum. XLA may compute them a second
    time with other rounding, and then finds none and gives NaN.
    """
    for axis in axes:
        values = ops.take_along_axis(values, ops.argmax(values, axis, keepdims=True), axis)
    return values
