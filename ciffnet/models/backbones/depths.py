"""A backbone's outputs at several depths."""

import math

import keras

from ciffnet.layers import Summarise
from ciffnet.layers.base import Tensor
from tfrecords_tools._support.errors import InputError


def at_depths(core: keras.Model, count: int, name: str) -> keras.Model:
    """The same layers as a model with `count` outputs, of which the last is the backbone's own.

    A CNN gives its last map of each of its coarsest sizes. A transformer gives evenly spaced blocks' tokens.
    """
    images = core.inputs[0]
    if count == 1:
        found = core.outputs
    elif len(core.outputs[0].shape) == 4:
        found = _last_map_of_each_size(core)[-count:]
    else:
        images = keras.Input(images.shape[1:])
        found = _spaced_blocks(core, images, count)
    if len(found) < count:
        raise InputError(
            f"{name} has {max(len(found), 1)} depths to pool at this size, not depths = {count}."
        )
    if type(core).__name__ == "DINOV3Backbone":
        # In a graph that does not know its batch size it loses the number of tokens, which pooling needs.
        found = [keras.layers.Reshape(tokens.shape[1:])(tokens) for tokens in found]
    return keras.Model(images, found, name=core.name)


def _last_map_of_each_size(core: keras.Model) -> list[Tensor]:
    side, by_halvings = core.inputs[0].shape[1], {}
    # Keras has no public way to list the calls in a model, and a nested model's `output` is its inner one.
    for _, level in sorted(core._nodes_by_depth.items(), reverse=True):
        for call in level:
            maps = call.outputs[0]
            pads = isinstance(call.operation, keras.layers.ZeroPadding2D)
            if len(maps.shape) == 4 and core.outputs[0].shape[1] <= maps.shape[1] < side and not pads:
                by_halvings[round(math.log2(side / maps.shape[1]))] = maps
    return [by_halvings[halvings] for halvings in sorted(by_halvings) if halvings]


def _spaced_blocks(core: keras.Model, images: Tensor, count: int) -> list[Tensor]:
    """KerasHub's transformers hold their blocks in one layer. Each output gets the last norm."""
    kind, options = type(core).__name__, {}
    if kind in ("DINOV2Backbone", "DINOV3Backbone"):
        embed, blocks, norm = core.embeddings, core.encoder.layers, core.layernorm
    elif kind in ("ViTBackbone", "DeiTBackbone"):
        _, embed, encoder = core.layers
        blocks, norm = encoder.encoder_layers, encoder.layer_norm
    else:
        return []
    if kind == "DINOV3Backbone":
        # Its blocks rotate each patch by its position, but not the class and register tokens before them.
        options = {
            "position_embeddings": core.rope_embedding(images),
            "num_prefix_tokens": 1 + core.num_register_tokens,
        }
    elif kind == "DeiTBackbone":
        # Its blocks would give None in the place of the scores, and a model's layers may give only tensors.
        options = {"return_attention_scores": True}
    x, outputs = embed(images), []
    for block in blocks:
        x = keras.tree.flatten(block(x, **options))[0]
        outputs.append(x)
    chosen = sorted({math.ceil(len(blocks) * n / count) - 1 for n in range(1, count + 1)})
    return [norm(outputs[n]) for n in chosen]


def summaries(backbone: keras.Model) -> list[Summarise]:
    """The layers that pool a backbone's depths, the earliest first."""
    return sorted((one for one in backbone.layers if isinstance(one, Summarise)), key=lambda one: one.name)
