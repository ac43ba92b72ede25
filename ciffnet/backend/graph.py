"""A functional Keras model as a flat list of operations, which can be rewritten and cut into blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from ciffnet.layers import Summarise

# A block may end once its activations are this many times the size of its output.
_BLOCK_RATIO = 4


@dataclass(frozen=True, eq=False)
class TensorRef:
    """Stands for one tensor of the graph. Its shape leaves out the batch."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(side or 1 for side in self.shape)


class Node(NamedTuple):
    """One call of an operation. Its `arguments` are `(args, kwargs)`, with these references for tensors."""

    operation: Any
    arguments: Any
    outputs: list[TensorRef]

    @property
    def inputs(self) -> list[TensorRef]:
        return [leaf for leaf in keras.tree.flatten(self.arguments) if isinstance(leaf, TensorRef)]


class Block(NamedTuple):
    """A sequence of nodes with one `input` and one `result`.

    Under the setting `depths` it may also give small pooled `summaries`, which only the last block reads.
    """

    input: TensorRef
    nodes: list[Node]
    result: TensorRef

    @property
    def summaries(self) -> list[TensorRef]:
        return [node.outputs[0] for node in self.nodes if isinstance(node.operation, Summarise)]

    @property
    def largest(self) -> int:
        """The values per image in its largest tensor."""
        return max(ref.size for node in self.nodes for ref in node.outputs)


def flatten(model: keras.Model) -> Block:
    """List the operations of a model with one input and one output, including those of nested models."""
    entry = TensorRef(tuple(model.inputs[0].shape[1:]))
    nodes: list[Node] = []
    [result] = _expand(model, [entry], nodes)
    return Block(entry, _summaries_first(nodes), result)


def _summaries_first(nodes: list[Node]) -> list[Node]:
    """Move each summary, with any norm before it, right after its map, so that the map need not be kept."""
    maker = {ref: node for node in nodes for ref in node.outputs}
    early = {id(node) for node in nodes if isinstance(node.operation, Summarise)}
    norms = [maker[node.inputs[0]] for node in nodes if id(node) in early]
    early |= {id(node) for node in norms if isinstance(node.operation, keras.layers.LayerNormalization)}
    place: dict[int, float] = {}  # A quarter of a place sorts a node between its input's maker and the next.
    for n, node in enumerate(nodes):
        place[id(node)] = place[id(maker[node.inputs[0]])] + 0.25 if id(node) in early else n
    return sorted(nodes, key=lambda node: place[id(node)])


def _expand(model: keras.Model, inputs: Sequence[TensorRef], nodes: list[Node]) -> list[TensorRef]:
    refs = {id(tensor): ref for tensor, ref in zip(model.inputs, inputs, strict=True)}
    # Keras has no public way to read which tensors each call in a model takes.
    for _, level in sorted(model._nodes_by_depth.items(), reverse=True):
        for call in (call for call in level if not call.is_input):
            arguments = keras.tree.map_structure(
                lambda leaf: refs[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf,
                (call.arguments.args, call.arguments.kwargs),
            )
            node = Node(call.operation, arguments, [TensorRef(tuple(t.shape[1:])) for t in call.outputs])
            if isinstance(node.operation, keras.Function):
                node = node._replace(outputs=_expand(node.operation, node.inputs, nodes))
            else:
                nodes.append(node)
            refs.update(zip(map(id, call.outputs), node.outputs, strict=True))
    return [refs[id(tensor)] for tensor in model.outputs]


def cut(whole: Block) -> list[Block]:
    """Cut wherever only one tensor is still needed, and it is small beside the block's activations."""
    last_use = {ref: n for n, node in enumerate(whole.nodes) for ref in node.inputs}
    last_use |= dict.fromkeys(whole.summaries, 0)  # They skip the later blocks, so they prevent no cut.
    blocks: list[Block] = []
    entry, start, made = whole.input, 0, 0  # the current block's input, first node and activations
    alive = {whole.input}
    for n, node in enumerate(whole.nodes[:-1]):
        alive = {ref for ref in (*alive, *node.outputs) if last_use.get(ref, 0) > n}
        made += sum(ref.size for ref in node.outputs)
        if len(alive) == 1 and made >= _BLOCK_RATIO * (result := next(iter(alive))).size:
            blocks.append(Block(entry, whole.nodes[start : n + 1], result))
            entry, start, made = result, n + 1, 0
    return [*blocks, Block(entry, whole.nodes[start:], whole.result)]
