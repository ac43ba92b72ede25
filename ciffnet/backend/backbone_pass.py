"""A backbone's pass as a pure function of its variables, so that any part of it can be run a second time.

That is how a step saves memory: see `memory.py`. Each engine's subclass adds the forms that suit its devices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from ciffnet.backend import graph
from ciffnet.backend.graph import Block, Node, TensorRef
from ciffnet.layers.base import Tensor

Values = dict[int, Tensor]  # The key is a variable's position in the backbone or, for a mask, its layer's.
# It takes a block's input and weights. It returns the block's outputs, and the variables that changed.
BlockFunction = Callable[..., tuple[list[Tensor], Values]]
# Layers are traced with this prime batch size. A tensor whose size is a multiple of it grows with the batch.
MARKER = 7919


class Plan(NamedTuple):
    """How a training pass trades time for memory.

    Attributes:
        recomputed: How many of the first blocks keep only their input, and run again for the gradient.
        chunks: Into how many parts the batch is split. Each part runs again for the gradient.
        to_input: Whether the images need a gradient too. Without chunks they always get one.
    """

    recomputed: int = 0
    chunks: int = 1
    to_input: bool = False


class Mode(NamedTuple):
    """What all the blocks of one pass share."""

    values: Values
    masks: Values  # of stochastic depth
    training: bool


class BackbonePass(ABC):
    """Computes what `backbone(images, training=...)` does, with its gradients and its change of state.

    `whole` is the backbone's graph, which an engine may have rewritten.
    """

    def __init__(self, backbone: keras.Model, whole: Block) -> None:
        self.variables, self.blocks = backbone.variables, graph.cut(whole)
        self.largest, self.has_summaries = whole.largest, bool(whole.summaries)
        self.updates_statistics = bool(learning_batch_norms(backbone))
        self._place = {id(variable): n for n, variable in enumerate(self.variables)}
        self._depth_drops = [node.operation for node in whole.nodes if _drops_whole_images(node.operation)]

    def predict(self, images: Tensor) -> Tensor:
        return self.run(Mode(self.read(), {}, False), images, 0)[0]

    def train(self, images: Tensor, plan: Plan) -> Tensor:
        # Stochastic depth is drawn for the whole batch at once, so no plan changes which images it drops.
        ones = ops.ones_like(images[:, :1, :1, :1])
        masks = {n: self.draw_mask(layer, ones) for n, layer in enumerate(self._depth_drops)}
        mode = Mode(self.read(), masks, True)
        if plan.chunks > 1:
            maps, changed = self.in_chunks(mode, images, plan)
        else:
            maps, changed = self.run(mode, images, plan.recomputed)
        for n, value in changed.items():
            self.variables[n].assign(value)
        return maps

    def draw_mask(self, layer: keras.Layer, ones: Tensor) -> Tensor:
        return layer(ones, training=True)

    def read(self) -> Values:
        return {n: variable.value for n, variable in enumerate(self.variables)}

    def run(self, mode: Mode, x: Tensor, recomputed: int) -> tuple[Tensor, Values]:
        """Return the maps, and the new values of the variables that the pass changes."""
        changed: Values = {}
        summaries: dict[TensorRef, Tensor] = {}
        if self.has_summaries:  # The last block joins them, and recomputing would cut off their gradients.
            recomputed = min(recomputed, len(self.blocks) - 1)
        for n, block in enumerate(self.blocks):
            function, weights = self.block_function(block, mode, summaries)
            (x, *made), own_changes = (self.recomputing(function) if n < recomputed else function)(
                x, *weights
            )
            summaries = summaries | dict(zip(block.summaries, made, strict=True))
            changed = own_changes | changed
        return x, changed

    def block_function(
        self, block: Block, mode: Mode, summaries: Mapping[TensorRef, Tensor]
    ) -> tuple[BlockFunction, list[Tensor]]:
        """Return a block as a pure function, and its weights. All calls start from the same state."""
        used = (variable for node in block.nodes for variable in getattr(node.operation, "variables", ()))
        own = list(dict.fromkeys(self._place[id(variable)] for variable in used))
        trained = [n for n in own if self.variables[n].trainable]
        masks = {id(self._depth_drops[n]): mask for n, mask in mode.masks.items()}

        def function(x: Tensor, *weights: Tensor) -> tuple[list[Tensor], Values]:
            values = mode.values | dict(zip(trained, weights, strict=True))
            with GivenValues([self.variables[n] for n in own], [values[n] for n in own]) as scope:
                results = run_nodes(block, {block.input: x, **summaries}, mode.training, masks)
            return results, {own[n]: value for n, value in scope.changes().items()}

        return function, [mode.values[n] for n in trained]

    @abstractmethod
    def recomputing(self, function: BlockFunction) -> BlockFunction:
        """Wrap a function so that it keeps only its arguments, and runs again for the gradient."""

    @abstractmethod
    def in_chunks(self, mode: Mode, images: Tensor, plan: Plan) -> tuple[Tensor, Values]:
        """Do what `run` does chunk by chunk, keeping no activations. Each runs again for the gradient.

        Seeds pass from chunk to chunk. BatchNorm's statistics must be fixed.
        """

    @abstractmethod
    def kept_values(self, node: Node) -> int:
        """Count an operation's activations per image that must be kept for the backward pass."""


def learning_batch_norms(layer: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """List the BatchNorms within a layer that take their statistics from each batch."""
    inner = layer._flatten_layers()  # Only models list their layers in public.
    return [one for one in inner if isinstance(one, keras.layers.BatchNormalization) and one.trainable]


def run_nodes(
    block: Block, tensors: dict[TensorRef, Tensor], training: bool, masks: Mapping[int, Tensor]
) -> list[Tensor]:
    """Return a block's result and summaries. `masks` has a dropout layer's factors, by its id."""
    for node in block.nodes:
        operation = node.operation
        args, kwargs = keras.tree.map_structure(
            lambda leaf: tensors[leaf] if isinstance(leaf, TensorRef) else leaf, node.arguments
        )
        # Layers and their stand-ins take `training`, but operations do not.
        if hasattr(operation, "variables"):
            kwargs = {**kwargs, "training": training}
        found = args[0] * masks[id(operation)] if id(operation) in masks else operation(*args, **kwargs)
        tensors.update(zip(node.outputs, keras.tree.flatten(found), strict=True))
    return [tensors[ref] for ref in (block.result, *block.summaries)]


def run_alone(node: Node, x: Tensor) -> Tensor:
    """Run an operation with one input in training mode, without side effects, for an engine to trace."""
    block = Block(node.inputs[0], [node], node.outputs[0])
    with keras.StatelessScope():
        return run_nodes(block, {block.input: x}, True, {})[0]


def _drops_whole_images(layer: Any) -> bool:
    return type(layer) is keras.layers.Dropout and tuple(layer.noise_shape or ()) == (None, 1, 1, 1)


class GivenValues(keras.StatelessScope):
    """A scope in which `variables` have `values`, assignments are only recorded, and no other may be read.

    Keras's own scope lets other variables be read, and a compiler would then freeze their first values.
    """

    def __init__(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        super().__init__(list(zip(variables, values, strict=True)), initialize_variables=False)
        self._variables = variables
        self._given = list(map(self.get_current_value, variables))

    def __enter__(self) -> "GivenValues":
        super().__enter__()
        return self

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if (value := super().get_current_value(variable)) is None:
            raise LookupError(f"A compiled function reads {variable.path}, which is not among its variables.")
        return value

    def changes(self) -> dict[int, Tensor]:
        """Return the new value of each variable that was assigned to, by its position in `variables`."""
        now = map(self.get_current_value, self._variables)
        return {n: value for n, value in enumerate(now) if value is not self._given[n]}
