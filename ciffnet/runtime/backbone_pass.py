"""A backbone's pass as a pure function of its variables, so that any part of it can be run a second time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ciffnet.runtime import graph
from ciffnet.runtime.convolutions import Unit, merge_units
from ciffnet.runtime.graph import Block, Slot

Values = dict[int, tf.Tensor]  # by the variable's, or for a mask the layer's, place in the backbone

# On a CPU, prediction takes so few images at a time that the largest map stays in the processor's cache.
_CACHED_VALUES = 5_000_000
_EARLY_RATIO = 8  # Blocks count as early while their maps are within this ratio of the largest.


class Plan(NamedTuple):
    """How a training pass trades time for memory."""

    recomputed: int = 0  # so many of the first blocks keep only their input, and run again for the gradient
    chunks: int = 1  # the batch passes in so many parts, and again for the gradient
    to_input: bool = False  # in chunks, the gradient goes on to the images, as it always does otherwise


class BackbonePass:
    """Computes what `backbone(images, training=...)` does, with its gradients and its change of state."""

    def __init__(self, backbone: keras.Model, on_cpu: bool = False, xla: bool = False) -> None:
        self.on_cpu, self.xla, self.variables = on_cpu and not xla, xla, backbone.variables
        self._dtype = backbone.output.dtype
        whole = merge_units(graph.flatten(backbone), self.on_cpu)
        self.blocks = graph.cut(whole)
        self.largest, self._has_summaries = whole.largest, bool(whole.summaries)
        self._place = {id(variable): n for n, variable in enumerate(self.variables)}
        self._depth_drops = [node.operation for node in whole.nodes if _drops_whole_images(node.operation)]
        self.learns_statistics = any(
            isinstance(node.operation, Unit) and node.operation.norm.trainable for node in whole.nodes
        )
        self._functions: dict[tuple[bool, int], Callable[..., tuple[tf.Tensor, Values]]] = {}

    def predict(self, images: tf.Tensor) -> tf.Tensor:
        values, count, part = self._read(), images.shape[0], max(_CACHED_VALUES // self.largest, 1)
        if not self.on_cpu or self._has_summaries or count is None or count < 2 * part:
            return self._function(False, 0)(values, images, {})[0]

        def through(blocks: list[Block], x: tf.Tensor) -> tf.Tensor:
            for block in blocks:
                x = self._block(block, values, x, {}, False, False, {}, {})
            return x

        # The late blocks take the whole batch: they have small maps, and large kernels to read at each call.
        early = 1 + max(
            n for n, block in enumerate(self.blocks) if block.largest * _EARLY_RATIO > self.largest
        )
        part = next(n for n in range(part, count + 1) if count % n == 0)
        parts = tf.reshape(tf.cast(images, self._dtype), (-1, part, *images.shape[1:]))
        x = tf.map_fn(partial(through, self.blocks[:early]), parts, parallel_iterations=2)
        return through(self.blocks[early:], tf.reshape(x, (count, *x.shape[2:])))

    def train(self, images: tf.Tensor, plan: Plan) -> tf.Tensor:
        # Stochastic depth is drawn for the whole batch at once, so no plan changes which images it drops.
        ones = tf.ones_like(images[:, :1, :1, :1])
        masks = {n: layer(ones, training=True) for n, layer in enumerate(self._depth_drops)}
        run = self._function(True, plan.recomputed)
        if plan.chunks > 1:
            run = partial(self._in_chunks, run, plan)
        maps, changed = run(self._read(), images, masks)
        for n, value in changed.items():
            self.variables[n].assign(value)
        return maps

    def _read(self) -> Values:
        return {n: tf.convert_to_tensor(variable.value) for n, variable in enumerate(self.variables)}

    def _function(self, training: bool, recomputed: int) -> Callable[..., tuple[tf.Tensor, Values]]:
        def run(values: Values, x: tf.Tensor, masks: Values) -> tuple[tf.Tensor, Values]:
            changed: Values = {}
            summaries: dict[Slot, tf.Tensor] = {}
            for n, block in enumerate(self.blocks):
                # The last block joins the summaries, and recomputing would cut off their gradients.
                recompute = n < min(recomputed, len(self.blocks) - self._has_summaries)
                x = self._block(block, values, x, masks, training, recompute, changed, summaries)
            return x, changed

        function = tf.function(run, jit_compile=True, autograph=False) if self.xla else run
        return self._functions.setdefault((training, recomputed), function)

    def _block(
        self,
        block: Block,
        values: Values,
        x: tf.Tensor,
        masks: Values,
        training: bool,
        recompute: bool,
        changed: Values,
        summaries: dict[Slot, tf.Tensor],
    ) -> tf.Tensor:
        """A second run starts from the same seeds and statistics, and only the first adds to `changed`."""
        own = [self._place[id(v)] for node in block.nodes for v in getattr(node.operation, "variables", ())]
        learnt = [n for n in dict.fromkeys(own) if self.variables[n].trainable]
        by_layer = {id(layer): masks[n] for n, layer in enumerate(self._depth_drops) if training}

        def run(x: tf.Tensor, *weights: tf.Tensor) -> list[tf.Tensor]:
            given = {n: values[n] for n in own} | dict(zip(learnt, weights, strict=True))
            with keras.StatelessScope([(self.variables[n], value) for n, value in given.items()]) as scope:
                y = run_nodes(block, {block.source: x, **summaries}, training, by_layer)
            for n, before in given.items():
                if (after := scope.get_current_value(self.variables[n])) is not before:
                    changed.setdefault(n, after)
            return y

        inputs = x, *(values[n] for n in learnt)
        x, *made = tf.recompute_grad(run)(*_gradients_together(*inputs)) if recompute else run(*inputs)
        summaries.update(zip(block.summaries, made, strict=True))
        return x

    def _in_chunks(
        self, run: Callable[..., Any], plan: Plan, values: Values, images: tf.Tensor, masks: Values
    ) -> tuple[tf.Tensor, Values]:
        """Encode without a tape. For the gradient, encode each chunk again and pass it its maps' gradient.

        Seeds pass from chunk to chunk. BatchNorm's statistics move once, to the mean of the chunks' moves.
        """
        learnt = [n for n, variable in enumerate(self.variables) if variable.trainable]
        state = {n: value for n, value in values.items() if not self.variables[n].trainable}
        seeds = {n: value for n, value in state.items() if not value.dtype.is_floating}
        count, chunks, changed = tf.shape(images)[0], plan.chunks, {}

        def part(batch: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
            return batch[chunk * count // chunks : (chunk + 1) * count // chunks]

        def encode(chunk: tf.Tensor, weights: Any, seeds: Values) -> tuple[tf.Tensor, Values]:
            given = state | seeds | dict(zip(learnt, weights, strict=False))
            pixels = part(weights[-1] if plan.to_input else images, chunk)
            return run(given, pixels, {n: part(mask, chunk) for n, mask in masks.items()})

        def loop(step: Callable[..., tuple[Any, ...]], *start: Any) -> Any:
            body = lambda chunk, *carried: (chunk + 1, *step(chunk, *carried))  # noqa: E731
            return tf.while_loop(lambda chunk, *_: chunk < chunks, body, (0, *start), parallel_iterations=1)

        @tf.custom_gradient
        def whole(*weights: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            moved: set[int] = set()

            def forward(chunk: tf.Tensor, seeds: Values, done: tf.TensorArray, moves: Values) -> Any:
                maps, after = encode(chunk, weights, seeds)
                moved.update(after)
                moves = {n: m + (after[n] - state[n]) / chunks if n in after else m for n, m in moves.items()}
                return {n: after.get(n, seed) for n, seed in seeds.items()}, done.write(chunk, maps), moves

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
            still = {n: tf.zeros_like(value) for n, value in state.items() if n not in seeds}
            _, last_seeds, done, moves = loop(forward, seeds, empty, still)
            changed.update({n: last_seeds[n] if n in seeds else state[n] + moves[n] for n in moved})
            return tf.ensure_shape(done.concat(), (images.shape[0], *shape[1:])), gradient

        return whole(*(values[n] for n in learnt), *[images] * plan.to_input), changed


@tf.custom_gradient
def _gradients_together(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
    """The same tensors, whose gradients are passed on only once all of them are ready.

    Else TensorFlow may put off a block's weight gradients, and hold its maps while it recomputes the next.
    """
    return list(map(tf.identity, tensors)), lambda *gradients: tf.tuple(list(gradients))


def run_nodes(
    block: Block, tensors: dict[Slot, tf.Tensor], training: bool, masks: Mapping[int, tf.Tensor]
) -> list[tf.Tensor]:
    """The block's result, then its summaries. `masks` has a dropout layer's factors, by its id."""
    for node in block.nodes:
        operation = node.operation
        args, kwargs = keras.tree.map_structure(
            lambda leaf: tensors[leaf] if isinstance(leaf, Slot) else leaf, node.arguments
        )
        if isinstance(operation, Unit | keras.Layer):
            kwargs = {**kwargs, "training": training}
        found = args[0] * masks[id(operation)] if id(operation) in masks else operation(*args, **kwargs)
        tensors.update(zip(node.outputs, keras.tree.flatten(found), strict=True))
    return [tensors[slot] for slot in (block.result, *block.summaries)]


def _drops_whole_images(layer: Any) -> bool:
    return type(layer) is keras.layers.Dropout and tuple(layer.noise_shape or ()) == (None, 1, 1, 1)
