"""Taxonomies (Barata, Celebi and Marques, 2020): an LSTM descends a tree of diagnoses, with attention.

Pattern Recognition, 107413; code at catarina-barata/skin-hierarchy. Our departures:

- Our tree is melanocytic or not, then benign or malignant, then HAM10000's seven classes.
- Embeddings are learnt, not GloVe's. Each softmax is over the parent's children, and the score is the product
  along melanoma's path. The channel gate is on.
- A negative row without a diagnosis counts as benign, of any kind.
"""

import keras
import numpy as np
from keras import layers, ops

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.layers.base import Tensor, peak
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.losses import LesionLoss, Tensors, weight_of_class
from ciffnet.models.network import Network, NewBackbone
from tfrecords_tools.labels.diagnoses import CLASSES

CHILDREN = {
    "root": ("melanocytic", "other"),
    "melanocytic": ("benign melanocytic", "malignant melanocytic"),
    "other": ("other benign", "other malignant"),
    "benign melanocytic": ("NV",),
    "malignant melanocytic": ("MEL",),
    "other benign": ("BKL", "DF", "VASC"),
    "other malignant": ("BCC", "AKIEC"),
}
NODES = [child for children in CHILDREN.values() for child in children]
LEAVES = [node for node in NODES if node not in CHILDREN]
_LEVELS, _EMBEDDING, _REDUCTION = 3, 50, 8
_NEVER = -1e4  # the log of a probability of 0


def _path(node: str) -> list[str]:
    """From the root, which it includes."""
    for parent, children in CHILDREN.items():
        if node in children:
            return [*_path(parent), node]
    return [node]


def _table(rows: list[list[bool]]) -> np.ndarray:
    return np.array(rows, np.float32)


_ON_PATH = _table([[node in _path(leaf) for node in NODES] for leaf in LEAVES])
_OFFERED = _table([[_path(node)[-2] in _path(leaf) for node in NODES] for leaf in LEAVES])  # on the way to it
_MALIGNANT = _table([["malignant" in _path(leaf)[2] for leaf in LEAVES]])[0]
# The tree has no leaf for invasive squamous cell carcinoma, which joins its precursors.
_LEAF_OF_CLASS = _table([[name.replace("SCC", "AKIEC") == leaf for leaf in LEAVES] for name in CLASSES])


def build(
    config: Config, spec: BackboneSpec, metadata: Metadata, new_backbone: NewBackbone, phase: int
) -> Network:
    """Its vector holds the log of each node's probability, given its parent.

    Every path is followed with its own parents fed in, so training takes the true one from among them.
    """
    backbone, maps = new_backbone("backbone"), keras.Input(spec.map_shape)
    steps = Decoder(maps, 2 * config.width)
    states, found = {"root": steps.start}, []
    for parent, children in CHILDREN.items():
        logs, state, _ = steps.step(states[parent], parent)
        states |= dict.fromkeys(children, state)
        found.append(logs)
    decoder = keras.Model(maps, ops.concatenate(found, axis=-1), name="decoder")

    # Its fixed bias, which `mark_positives` sets, takes the other side's leaves out of each sum.
    sides = layers.Dense(2 * len(LEAVES), dtype="float32", trainable=False, name="sides")
    nodes = keras.Input((len(NODES),))
    positive, negative = (
        ops.logsumexp(side, axis=-1) for side in ops.split(sides(leaf_logs(nodes)), 2, axis=-1)
    )
    classifier = keras.Model(nodes, positive - negative, name="classifier")
    mark_positives(classifier, "melanoma")

    images, vectors = keras.Input(spec.input_shape), keras.Input((len(NODES),), name="primary")
    extractor = keras.Model(images, ops.cast(decoder(backbone(images)), "float32"))
    outputs = {"logit": classifier(vectors), "nodes": layers.Identity(dtype="float32")(vectors)}
    return Network(
        config, spec, metadata, phase, {"primary": extractor}, keras.Model({"primary": vectors}, outputs)
    )


def leaf_logs(nodes: Tensor) -> Tensor:
    """The log of each leaf's probability, which is the product along its path."""
    return ops.stack(
        [sum(nodes[:, NODES.index(node)] for node in _path(leaf)[1:]) for leaf in LEAVES], axis=-1
    )


def path_loss(batch: Tensors, outputs: Tensors, lesion_loss: LesionLoss, config: Config) -> Tensor:
    """The mean cross-entropy over levels. A row without a diagnosis says only benign or positive."""
    label, allowed = batch["label"][:, None], ops.minimum(ops.matmul(batch["diagnosis"], _LEAF_OF_CLASS), 1)
    diagnosed = ops.sum(batch["diagnosis"], axis=1, keepdims=True) == 1
    known = ops.cast(ops.sum(allowed, axis=1, keepdims=True) == 1, "float32")
    allowed = ops.where(diagnosed | (label == 1), allowed, 1 - _MALIGNANT)
    # A diagnosis that is not in the tree leaves open every leaf that its label allows.
    outside = ops.where(label == 1, _MALIGNANT, _table([[leaf != "MEL" for leaf in LEAVES]]))
    allowed = ops.where(ops.sum(allowed, axis=1, keepdims=True) > 0, allowed, outside)
    entropy = -ops.logsumexp(leaf_logs(outputs["nodes"]) + _NEVER * (1 - allowed), axis=1) / _LEVELS
    offered = ops.exp(outputs["nodes"]) * ops.matmul(allowed, _OFFERED)
    cosine = ops.sum(ops.normalize(offered) * ops.normalize(ops.matmul(allowed, _ON_PATH)), axis=1)
    return (entropy + known[:, 0] * (1 - cosine)) * weight_of_class(batch["label"], batch["class_weights"])


class Decoder:
    """The layers of one step down the tree, which all steps share."""

    def __init__(self, maps: Tensor, units: int) -> None:
        depth = maps.shape[-1]
        self.maps = layers.Reshape((-1, depth), name="places")(maps)
        mean, highest = ops.mean(self.maps, axis=1), peak(self.maps, [1])[:, 0]
        self.start = [layers.Dense(units, "tanh", name=f"first_{name}")(mean) for name in ("output", "cell")]
        squeeze = layers.Dense(max(depth // _REDUCTION, 1), "relu", name="squeeze")
        self.squeezed = squeeze(mean) + squeeze(highest)
        sizes = {"gate_state": self.squeezed.shape[-1], "gate": depth, "query": depth, "place": 1}
        self.dense = {name: layers.Dense(size, name=name) for name, size in sizes.items()}
        self.embed = layers.Dense(_EMBEDDING, use_bias=False, name="embed")
        self.cell, self.drop = layers.LSTMCell(units, name="lstm"), layers.Dropout(0.5, name="drop")
        self.nodes = layers.Dense(len(NODES), dtype="float32", name="nodes")

    def step(self, state: list[Tensor], parent: str) -> tuple[Tensor, list[Tensor], Tensor]:
        """The log-probabilities of `parent`'s children, the new state, and the attention over places."""
        dense, joined = self.dense, ops.concatenate(state, axis=-1)
        gate = ops.sigmoid(dense["gate"](ops.tanh(self.squeezed + dense["gate_state"](joined))))
        maps = self.maps * ops.expand_dims(gate, 1)
        attention = ops.softmax(
            dense["place"](ops.tanh(maps + ops.expand_dims(dense["query"](joined), 1))), 1
        )
        one = ops.ones_like(joined[:, :1])
        fed = self.embed(ops.concatenate([one * float(node == parent) for node in NODES], axis=-1))
        inputs = self.drop(ops.concatenate([ops.sum(maps * attention, axis=1), fed], axis=-1))
        _, state = self.cell(inputs, state)
        first = NODES.index(CHILDREN[parent][0])
        logits = self.nodes(self.drop(ops.concatenate(state, axis=-1)))
        return ops.log_softmax(logits[:, first : first + len(CHILDREN[parent])]), state, attention


def mark_positives(classifier: keras.Model, positive: str) -> None:
    """Set which leaves count as positive: melanoma alone, or all that are malignant."""
    counts = _MALIGNANT if positive == "malignant" else _table([[leaf == "MEL" for leaf in LEAVES]])[0]
    copies = np.tile(np.eye(len(LEAVES)), 2)
    classifier.get_layer("sides").set_weights([copies, _NEVER * np.append(1 - counts, counts)])
