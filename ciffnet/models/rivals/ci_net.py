"""CI-Net (Liu, Xiong and Jiang, 2023): zoom in on a lesion, weigh its features, and compare it to others.

IEEE TMI 42(3); code at lzh19961031/Dermoscopy_classification. Our departures:

- That code lacks the zoom. We crop to where phase 1's activation map stands out.
- Any backbone's map is projected to 512 channels. The score is the mean of both branches.
- We repair what seem two slips. The spatial gate takes its maximum from its own convolution, not the mean's.
  The pair head uses P·X, since pooling would reduce Pᵀ·X to the mean of X.
- Its maps lie over the crop, so it has no heat maps.
"""

import keras
from keras import layers, ops

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.layers import Gain, Zoom
from ciffnet.layers.base import Tensor, peak
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.network import Network, NewBackbone
from ciffnet.models.rivals.shared import activation_map, averaging_head, linear_classifier, logit, pooled


def build(
    config: Config, spec: BackboneSpec, metadata: Metadata, new_backbone: NewBackbone, phase: int
) -> Network:
    """Phase 1 has a plain classifier. Phase 2 adds two branches, which zoom in on its activation map."""
    backbone, classifier = new_backbone("backbone"), linear_classifier("classifier", spec.map_shape[-1])
    images, partners = (keras.Input(spec.input_shape, name=role) for role in ("primary", "partner"))
    if phase == 1:
        extractor = keras.Model(images, pooled(backbone(images)))
        return Network(config, spec, metadata, phase, {"primary": extractor}, averaging_head(classifier))

    width, sides = config.width, spec.map_shape[:2]
    zoom = Zoom(dtype="float32", name="zoom")
    backbones, projections, heads = [], [], []
    for branch in "first", "second":
        backbones.append(new_backbone(f"{branch}_backbone"))
        maps, vectors = keras.Input(spec.map_shape), keras.Input((2 * width,))
        projected = layers.Dense(2 * width, name="project")(maps)
        projections.append(keras.Model(maps, projected, name=f"{branch}_projection"))
        hidden = layers.Dropout(0.5, name="drop")(layers.Dense(64, "relu", name="hidden")(vectors))
        heads.append(keras.Model(vectors, logit(hidden), name=f"{branch}_head"))
    maps, first, second = (keras.Input((*sides, 2 * width)) for _ in range(3))
    spatial, channels = _gate(maps, width, (3,), "spatial"), _gate(maps, width, (1, 2), "channels")
    gated = maps * (1 + Gain(name="alpha")(spatial) + Gain(name="beta")(channels))
    attention = keras.Model(maps, gated, name="attention")
    pair_head = keras.Model([first, second], _compare(first, second, width), name="pair_head")

    def zoomed(x: Tensor) -> Tensor:
        return zoom(x, activation_map(classifier, backbone(x)))

    def attended(branch: int, x: Tensor) -> Tensor:
        return attention(projections[branch](backbones[branch](x)))

    # In scoring, both branches see the same image. In training, each sees one image of a pair.
    crop = zoomed(images)
    first, second = attended(0, crop), attended(1, zoomed(partners))
    extractor = keras.Model(images, ops.concatenate([pooled(first), pooled(attended(1, crop))], axis=-1))
    outputs = {
        "logit": heads[0](pooled(first)),
        "partner_logit": heads[1](pooled(second)),
        "same_logit": pair_head([first, second]),
    }
    training = keras.Model({"primary": images, "partner": partners}, outputs)
    return Network(config, spec, metadata, phase, {"primary": extractor}, averaging_head(*heads), training)


def _convolve(x: Tensor, filters: int, kernel: int, name: str) -> Tensor:
    x = layers.ZeroPadding2D(kernel // 2)(x)  # On a small map, a CPU is slow to pad within the convolution.
    x = layers.LeakyReLU(0.01)(layers.Conv2D(filters, kernel, name=name)(x))
    return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)


def _gate(x: Tensor, width: int, axes: tuple[int, ...], name: str) -> Tensor:
    for n, (filters, kernel) in enumerate([(width, 1), (width, 3), (2 * width, 3)]):
        x = _convolve(x, filters, kernel, f"{name}_{n}")
    means = ops.mean(layers.Dense(2 * width, name=f"{name}_mean")(x), axis=axes, keepdims=True)
    peaks = peak(layers.Dense(2 * width, name=f"{name}_peak")(x), axes)
    return ops.sigmoid(means) + ops.sigmoid(peaks)


def _compare(first: Tensor, second: Tensor, width: int) -> Tensor:
    """The logit that two attended maps share a class: X + γ·X·Mᵀ + δ·P·X, pooled."""
    flat = layers.Reshape((-1, 2 * width))

    def mapped(maps: Tensor, name: str) -> Tensor:
        return flat(_convolve(layers.Dense(width, name=f"{name}_narrow")(maps), 2 * width, 3, name))

    def mixing(product: str, name: str) -> Tensor:
        pair = (ops.cast(mapped(maps, f"{name}{n}"), "float32") for n, maps in enumerate([first, second], 1))
        return ops.cast(ops.softmax(ops.einsum(product, *pair)), x.dtype)

    x = flat(layers.Dense(2 * width, name="join")(ops.concatenate([first, second], axis=-1)))
    by_channel = ops.einsum("bnd,bcd->bnc", x, mixing("bnc,bnd->bcd", "u"))
    by_position = ops.matmul(mixing("bnc,bmc->bnm", "v"), x)
    x = ops.mean(x + Gain(name="gamma")(by_channel) + Gain(name="delta")(by_position), axis=1)
    return logit(layers.Dropout(0.5, name="drop")(ops.relu(x)))
