"""A backbone's pass on JAX. XLA fuses the layers, so only recomputed blocks and chunks need code.

On a CPU, depthwise convolutions are replaced too, since XLA's own take ten times as long there.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import keras
from jax import numpy as jnp

from ciffnet.backend import graph
from ciffnet.backend.backbone_pass import MARKER, BackbonePass, BlockFunction, Mode, Plan, Values, run_alone
from ciffnet.backend.graph import Block, Node

_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "stop_gradient")


class JaxPass(BackbonePass):
    def __init__(self, backbone: keras.Model, on_cpu: bool = False, replicas: int = 1) -> None:
        whole = graph.flatten(backbone)
        super().__init__(backbone, with_shifted_sums(whole) if on_cpu else whole)
        self.replicas = replicas

    def recomputing(self, function: BlockFunction) -> BlockFunction:
        return jax.checkpoint(function)

    def in_chunks(self, mode: Mode, images: jax.Array, plan: Plan) -> tuple[jax.Array, Values]:
        """Each chunk takes equally many images from each device. Repeated images fill the last one."""
        share = len(images) // self.replicas
        size = math.ceil(share / plan.chunks)
        chunks = math.ceil(share / size)

        def chunked(batch: jax.Array) -> jax.Array:
            by_device = batch.reshape(self.replicas, share, *batch.shape[1:])
            filled = jnp.concatenate([by_device, by_device[:, : chunks * size - share]], axis=1)
            by_chunk = filled.reshape(self.replicas, chunks, size, *batch.shape[1:]).swapaxes(0, 1)
            return by_chunk.reshape(chunks, -1, *batch.shape[1:])

        def encode(seeds: Values, chunk: tuple[jax.Array, Values]) -> tuple[Values, jax.Array]:
            maps, changed = self.run(Mode(mode.values | seeds, chunk[1], True), chunk[0], plan.recomputed)
            return {n: changed.get(n, seed) for n, seed in seeds.items()}, maps

        # The seeds of stochastic depth have moved on already, and pass through unchanged.
        seeds = {n: value for n, value in mode.values.items() if jnp.issubdtype(value.dtype, jnp.integer)}
        inputs = jax.tree.map(chunked, (images, mode.masks))
        seeds, maps = jax.lax.scan(jax.checkpoint(encode, prevent_cse=False), seeds, inputs)
        shape = maps.shape[2:]
        by_device = maps.reshape(chunks, self.replicas, size, *shape).swapaxes(0, 1)
        maps = by_device.reshape(self.replicas, -1, *shape)[:, :share].reshape(-1, *shape)
        return maps, seeds

    def kept_values(self, node: Node) -> int:
        size = node.outputs[0].size
        # Only models list their layers in public.
        inner = node.operation._flatten_layers(False) if isinstance(node.operation, keras.Layer) else []
        if len(node.inputs) > 1 or not inner:
            return size
        # A layer with sublayers, such as a whole transformer, is traced, and all that it makes is counted.
        x = jax.ShapeDtypeStruct((MARKER, *node.inputs[0].shape), jnp.float32)
        made = _made_values(jax.make_jaxpr(lambda x: run_alone(node, x))(x).jaxpr)
        return max(sum(count // MARKER for count in made if count % MARKER == 0), size)


def _made_values(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _VIEWS:
            yield from (math.prod(result.aval.shape) for result in equation.outvars)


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

        @jax.checkpoint  # Otherwise each shifted copy would be kept for the gradient.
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
    is_depthwise = type(layer) is keras.layers.DepthwiseConv2D
    return is_depthwise and layer.depth_multiplier == 1 and tuple(layer.dilation_rate) == (1, 1)
