from typing import Any

import keras
from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class SA(Module):
    """One self-attention branch of MKSA (section III-B, figure 4).

    A k×k convolution with stride k gives each area of the map a query, a key and a value, in that order
    along its filters. A map that k does not divide is padded with zeros, evenly on both sides.

    Args:
        kernel_size: k, the side of an area.
        width: Length of a query, key or value.

    Shapes:
        `(batch, height, width, channels)` to `(batch, areas, width)`.

    Example:
        `SA(2)(ops.ones((1, 8, 8, 32)))` has shape `(1, 16, 64)`.
    """

    def __init__(self, kernel_size: int = 1, width: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(kernel_size=kernel_size, width=width)
        self.kernel_size = kernel_size
        self.width = width

    def build(self, input_shape: Shape) -> None:
        k = self.kernel_size
        self.project = keras.layers.Conv2D(
            3 * self.width, k, strides=k, padding="same", dtype=self.dtype_policy, name="project"
        )
        self.project.build(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        tokens = ops.cast(self._project_areas(inputs), "float32")
        query, key, value = ops.split(tokens, 3, axis=-1)
        logits = ops.matmul(query * self.width**-0.5, ops.swapaxes(key, 1, 2))
        # The softmax of a single token is 1, and Keras would warn about computing it.
        attention = ops.softmax(logits) if logits.shape[-1] != 1 else ops.ones_like(logits)
        return ops.cast(ops.matmul(attention, value), self.compute_dtype)

    def _project_areas(self, maps: Tensor) -> Tensor:
        """Apply `project` as one matrix product, which trains up to three times as fast on a CPU."""
        k, (_, height, width, channels) = self.kernel_size, ops.shape(maps)
        down, across = -height % k, -width % k
        maps = ops.pad(
            maps, [(0, 0), (down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)]
        )
        rows, columns = (height + down) // k, (width + across) // k
        areas = ops.swapaxes(ops.reshape(maps, (-1, k, columns, k * channels)), 1, 2)
        kernel = ops.reshape(self.project.kernel, (-1, 3 * self.width))
        tokens = ops.matmul(ops.reshape(areas, (-1, k * k * channels)), kernel) + self.project.bias
        return ops.reshape(tokens, (-1, rows * columns, 3 * self.width))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        _, rows, columns, _ = self.project.compute_output_shape(input_shape)
        areas = None if rows is None or columns is None else rows * columns
        return input_shape[0], areas, self.width
