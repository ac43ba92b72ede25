"""Depthwise convolutions for a CPU, on which XLA's own take ten times as long."""

from typing import Any, NamedTuple

import jax
import keras
from jax import numpy as jnp

from ciffnet.backend.graph import Block


class ShiftedSum(NamedTuple):
    """Stands in for a depthwise layer: the sum of the input's shifted copies, each times its weights."""

    layer: keras.layers.DepthwiseConv2D

    @property
    def variables(self) -> list[keras.Variable]:
        return list(self.layer.variables)

    def __call__(self, x: jax.Array, *, training: bool) -> jax.Array:
        layer, (height, width) = self.layer, self.layer.kernel_size
        shape = layer.compute_output_shape(x.shape)
        pads = jax.lax.padtype_to_pads(x.shape[1:3], (height, width), layer.strides, layer.padding.upper())
        padded, kernel = jnp.pad(x.astype(jnp.float32), [(0, 0), *pads, (0, 0)]), layer.kernel.value[..., 0]
        span = len(x), padded.shape[1] - height + 1, padded.shape[2] - width + 1, x.shape[-1]

        @jax.checkpoint  # Else each shifted copy would be kept for the gradient.
        def add_copy(total: jax.Array, place: jax.Array) -> tuple[jax.Array, None]:
            row, column = place // width, place % width
            shifted = jax.lax.dynamic_slice(padded, (0, row, column, 0), span)
            return total + shifted[:, :: layer.strides[0], :: layer.strides[1]] * kernel[row, column], None

        y = jax.lax.scan(add_copy, jnp.zeros(shape), jnp.arange(height * width))[0]
        return layer.activation(y + layer.bias.value if layer.use_bias else y).astype(layer.compute_dtype)


def with_shifted_sums(whole: Block) -> Block:
    nodes = [
        node._replace(operation=ShiftedSum(node.operation)) if _is_plain_depthwise(node.operation) else node
        for node in whole.nodes
    ]
    return whole._replace(nodes=nodes)


def _is_plain_depthwise(layer: Any) -> bool:
    return type(layer) is keras.layers.DepthwiseConv2D and (layer.depth_multiplier, *layer.dilation_rate) == (
        1,
        1,
        1,
    )
