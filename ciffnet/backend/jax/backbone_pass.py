"""A backbone's pass on JAX. XLA fuses the layers, so only recomputed blocks and chunks need code."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import keras
from jax import numpy as jnp

from ciffnet.backend import graph
from ciffnet.backend.backbone_pass import MARKER, BackbonePass, BlockFunction, Mode, Plan, Values, run_alone
from ciffnet.backend.graph import Node
from ciffnet.backend.jax.depthwise import with_shifted_sums

_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "stop_gradient")


class JaxPass(BackbonePass):
    def __init__(self, backbone: keras.Model, on_cpu: bool = False, replicas: int = 1) -> None:
        whole = graph.flatten(backbone)
        super().__init__(backbone, with_shifted_sums(whole) if on_cpu else whole)
        self.replicas = replicas

    def recomputing(self, function: BlockFunction) -> BlockFunction:
        return jax.checkpoint(function)

    def in_chunks(self, mode: Mode, images: jax.Array, plan: Plan) -> tuple[jax.Array, Values]:
        """A chunk takes as many images from each device. The last is filled up with repeats of the first."""
        share = len(images) // self.replicas
        size = math.ceil(share / plan.chunks)
        chunks = math.ceil(share / size)

        def chunked(batch: jax.Array) -> jax.Array:
            by_device = batch.reshape(self.replicas, share, *batch.shape[1:])
            filled = jnp.concatenate([by_device, by_device[:, : chunks * size - share]], axis=1)
            by_chunk = filled.reshape(self.replicas, chunks, size, *batch.shape[1:]).swapaxes(0, 1)
            return by_chunk.reshape(chunks, -1, *batch.shape[1:])

        def encode(seeds: Values, chunk: tuple[jax.Array, Values]) -> tuple[Values, tuple[jax.Array, Values]]:
            maps, changed = self.run(Mode(mode.values | seeds, chunk[1], True), chunk[0], plan.recomputed)
            statistics = {n: value for n, value in changed.items() if n not in seeds}
            return {n: changed.get(n, seed) for n, seed in seeds.items()}, (maps, statistics)

        # The seeds of stochastic depth have moved on already, and pass through unchanged.
        seeds = {n: value for n, value in mode.values.items() if jnp.issubdtype(value.dtype, jnp.integer)}
        inputs = jax.tree.map(chunked, (images, mode.masks))
        seeds, (maps, statistics) = jax.lax.scan(jax.checkpoint(encode, prevent_cse=False), seeds, inputs)
        shape = maps.shape[2:]
        by_device = maps.reshape(chunks, self.replicas, size, *shape).swapaxes(0, 1)
        maps = by_device.reshape(self.replicas, -1, *shape)[:, :share].reshape(-1, *shape)
        return maps, seeds | {n: each.mean(axis=0) for n, each in statistics.items()}

    def kept_values(self, node: Node) -> int:
        size = node.outputs[0].size
        # Only models list their layers in public.
        inner = node.operation._flatten_layers(False) if isinstance(node.operation, keras.Layer) else []
        if len(node.inputs) > 1 or not inner:
            return size
        # A layer of layers, such as a whole transformer, is traced, and all that it makes is counted.
        x = jax.ShapeDtypeStruct((MARKER, *node.inputs[0].shape), jnp.float32)
        made = _made_values(jax.make_jaxpr(lambda x: run_alone(node, x))(x).jaxpr)
        return max(sum(count // MARKER for count in made if count % MARKER == 0), size)


def _made_values(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _VIEWS:
            yield from (math.prod(result.aval.shape) for result in equation.outvars)
