"""A backbone's pass on TensorFlow: fused units, recomputed blocks and chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from ciffnet.backend import graph
from ciffnet.backend.backbone_pass import (
    MARKER,
    BackbonePass,
    BlockFunction,
    Mode,
    Plan,
    Values,
    learning_batch_norms,
    run_alone,
)
from ciffnet.backend.engine import Engine
from ciffnet.backend.graph import Block, Node
from ciffnet.backend.tensorflow.convolutions import Unit, merge_units

# On a CPU, prediction takes so few images at a time that the largest map stays in the processor's cache.
_CACHED_VALUES = 5_000_000
_EARLY_RATIO = 8  # Blocks count as early while their maps are within this ratio of the largest.
# For a single image, oneDNN may fall back on a reference convolution that takes a hundred times as long.
_FEWEST_IMAGES = 2
# A trace of these would show steps that are fused into one map when they run.
_ONE_MAP = keras.layers.BatchNormalization, keras.layers.Conv2D, keras.layers.DepthwiseConv2D
_VIEWS = ("Placeholder", "Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient")


def is_being_compiled() -> bool:
    """Whether the function that is being traced will go to XLA as a whole."""
    return tf.__internal__.get_enclosing_xla_context() is not None


class TensorFlowPass(BackbonePass):
    """With `xla`, the backbone is compiled separately unless its caller is being compiled already."""

    def __init__(
        self, backbone: keras.Model, on_cpu: bool = False, xla: bool = False, engine: Engine | None = None
    ) -> None:
        self._engine, self._draws_with_xla = engine, xla
        # XLA cannot exchange BatchNorm's statistics between replicas.
        xla = xla and not any(norm.synchronized for norm in learning_batch_norms(backbone))
        self.on_cpu, self.xla, self._dtype = on_cpu and not xla, xla, backbone.output.dtype
        whole = graph.flatten(backbone)
        super().__init__(backbone, merge_units(whole) if self.on_cpu else whole)
        self._compiled = tf.function(super().run, jit_compile=True, autograph=False)

    def read(self) -> Values:
        return {n: tf.convert_to_tensor(value) for n, value in super().read().items()}

    def draw_mask(self, layer: keras.Layer, ones: tf.Tensor) -> tf.Tensor:
        """Drop the same images in every form of the step: each replica draws for the whole batch."""
        draw: Callable[[tf.Tensor], tf.Tensor] = partial(super().draw_mask, layer)
        if self._engine is None:
            return draw(ones)
        if self._draws_with_xla and not is_being_compiled():  # XLA has a random generator of its own.
            draw = self._engine.with_xla(draw, layer.variables)
        return self._engine.own_share(draw(tf.repeat(ones, self._engine.replicas, axis=0)))

    def run(self, mode: Mode, x: tf.Tensor, recomputed: int) -> tuple[tf.Tensor, Values]:
        if self.xla and not is_being_compiled():
            return self._compiled(mode, x, recomputed)
        return super().run(mode, x, recomputed)

    def predict(self, images: tf.Tensor) -> tf.Tensor:
        count, part = images.shape[0], max(_CACHED_VALUES // self.largest, _FEWEST_IMAGES)
        if self.on_cpu and count == 1:
            return super().predict(tf.repeat(images, _FEWEST_IMAGES, axis=0))[:1]
        if not self.on_cpu or self.has_summaries or count is None or count < 2 * part:
            return super().predict(images)
        mode = Mode(self.read(), {}, False)

        def through(blocks: list[Block], x: tf.Tensor) -> tf.Tensor:
            for block in blocks:
                function, weights = self.block_function(block, mode, {})
                [x], _ = function(x, *weights)
            return x

        # The late blocks take the whole batch: they have small maps, and large kernels to read at each call.
        early = 1 + max(
            n for n, block in enumerate(self.blocks) if block.largest * _EARLY_RATIO > self.largest
        )
        part = next(n for n in range(part, count + 1) if count % n == 0)
        parts = tf.reshape(tf.cast(images, self._dtype), (-1, part, *images.shape[1:]))
        x = tf.map_fn(partial(through, self.blocks[:early]), parts, parallel_iterations=2)
        return through(self.blocks[early:], tf.reshape(x, (count, *x.shape[2:])))

    def recomputing(self, function: BlockFunction) -> BlockFunction:
        def call(*arguments: tf.Tensor) -> tuple[list[tf.Tensor], Values]:
            changes: list[Values] = []  # The first is that of the forward pass.

            def results_alone(*given: tf.Tensor) -> list[tf.Tensor]:
                results, changed = function(*given)
                changes.append(changed)
                return results

            return tf.recompute_grad(results_alone)(*_gradients_together(*arguments)), changes[0]

        return call

    def kept_values(self, node: Node) -> int:
        operation, size = node.operation, node.outputs[0].size
        if isinstance(operation, Unit):
            return 2 * size if operation.swish else size
        if len(node.inputs) > 1 or isinstance(operation, _ONE_MAP):
            return size
        # Any other layer, such as a whole transformer, is traced, and all that it makes is counted.
        function = tf.function(lambda x: run_alone(node, x), autograph=False)
        traced = function.get_concrete_function(tf.TensorSpec((MARKER, *node.inputs[0].shape))).graph
        operations = (one for one in traced.get_operations() if one.type not in _VIEWS)
        made = (tensor.shape.num_elements() for one in operations for tensor in one.outputs)
        return max(sum(count // MARKER for count in made if count and count % MARKER == 0), size)

    def in_chunks(self, mode: Mode, images: tf.Tensor, plan: Plan) -> tuple[tf.Tensor, Values]:
        values = mode.values
        trained = [n for n, variable in enumerate(self.variables) if variable.trainable]
        seeds = {n: value for n, value in values.items() if not value.dtype.is_floating}
        count, chunks, changed = tf.shape(images)[0], plan.chunks, {}

        def part(batch: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
            return batch[chunk * count // chunks : (chunk + 1) * count // chunks]

        def encode(chunk: tf.Tensor, weights: Any, seeds: Values) -> tuple[tf.Tensor, Values]:
            given = values | seeds | dict(zip(trained, weights, strict=False))
            pixels = part(weights[-1] if plan.to_input else images, chunk)
            masks = {n: part(mask, chunk) for n, mask in mode.masks.items()}
            return self.run(Mode(given, masks, True), pixels, plan.recomputed)

        def loop(step: Callable[..., tuple[Any, ...]], *start: Any) -> Any:
            body = lambda chunk, *carried: (chunk + 1, *step(chunk, *carried))  # noqa: E731
            return tf.while_loop(lambda chunk, *_: chunk < chunks, body, (0, *start), parallel_iterations=1)

        @tf.custom_gradient
        def whole(*weights: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            moved: set[int] = set()

            def forward(chunk: tf.Tensor, seeds: Values, done: tf.TensorArray) -> Any:
                maps, after = encode(chunk, weights, seeds)
                moved.update(after)
                return {n: after.get(n, seed) for n, seed in seeds.items()}, done.write(chunk, maps)

            def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
                def backward(chunk: tf.Tensor, seeds: Values, sums: list[tf.Tensor]) -> Any:
                    with tf.GradientTape() as tape:
                        tape.watch(weights)
                        maps, after = encode(chunk, weights, seeds)
                    found = tape.gradient(maps, weights, part(upstream, chunk), "zero")
                    sums = [a + tf.convert_to_tensor(b) for a, b in zip(sums, found, strict=True)]
                    return {n: after.get(n, seed) for n, seed in seeds.items()}, sums

                return loop(backward, seeds, [tf.zeros_like(weight) for weight in weights])[-1]

            shape = None, *self.blocks[-1].result.shape
            empty = tf.TensorArray(self._dtype, chunks, infer_shape=False, element_shape=shape)
            _, last_seeds, done = loop(forward, seeds, empty)
            changed.update({n: last_seeds[n] for n in moved & set(seeds)})
            return tf.ensure_shape(done.concat(), (images.shape[0], *shape[1:])), gradient

        differentiated = [values[n] for n in trained]
        if plan.to_input:
            differentiated.append(images)
        return whole(*differentiated), changed


@tf.custom_gradient
def _gradients_together(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
    """Return the same tensors, whose gradients are passed on only once all of them are ready.

    Otherwise TensorFlow may delay a block's weight gradients, and hold its maps while it recomputes the next.
    """
    return list(map(tf.identity, tensors)), lambda *gradients: tf.tuple(list(gradients))
