"""MB-DCNN (Xie, Zhang, Xia and Shen, 2020): a mask guides a classifier, which guides a better segmenter.

IEEE TMI 39(7); code at YtongXie/MB-DCNN. The segmenters train for 100 epochs by default, not 500, on the rows
that have masks. Dice is on the held-out fold's masks or, if it has none, on a tenth of the training masks.
Phase 3 cannot change the AUC.
"""

import keras
import numpy as np
from keras import layers, ops

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.layers import InputScaling
from ciffnet.layers.base import Tensor, peak
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.losses import LesionLoss, Tensors
from ciffnet.models.network import Network, NewBackbone
from ciffnet.models.rivals.shared import activation_map, averaging_head, linear_classifier, pooled

_HARDEST, _MARGIN, _RANK_WEIGHT = 30, 0.3, 0.05


def build(
    config: Config, spec: BackboneSpec, metadata: Metadata, new_backbone: NewBackbone, phase: int
) -> Network:
    """Phase 1 has a coarse segmenter, phase 2 adds the classifier, and phase 3 a better segmenter."""
    backbone = new_backbone("backbone")
    pyramid, decoder = _segmenter(config.width, spec, "")
    with_masks = keras.Input((spec.size, spec.size, 4), name="primary")

    def coarse(images: Tensor) -> Tensor:
        return decoder([pyramid(backbone(images)), images])

    def segmenting(mask_logits: Tensor) -> keras.Model:
        return keras.Model({"primary": with_masks}, {"mask_logit": mask_logits, "mask": with_masks[..., 3]})

    if phase == 1:  # It cannot score a lesion yet, so it has no extractor.
        segmenter = segmenting(coarse(with_masks[..., :3]))
        return Network(config, spec, metadata, phase, {}, segmenter, segmenter)

    guided_backbone = new_backbone("guided_backbone")
    classifier, guide = linear_classifier("classifier", spec.map_shape[-1]), _guide(spec)

    def guided(images: Tensor) -> Tensor:
        """The classifier's map. It sees the predicted mask, in training too."""
        return guided_backbone(guide([images, ops.cast(ops.greater(coarse(images), 0), "float32")]))

    images = keras.Input(spec.input_shape)
    extractors, head = {"primary": keras.Model(images, pooled(guided(images)))}, averaging_head(classifier)
    if phase == 2:
        return Network(config, spec, metadata, phase, extractors, head)

    enhanced_backbone = new_backbone("enhanced_backbone")
    enhanced_pyramid, enhanced_decoder = _segmenter(config.width, spec, "enhanced_")
    x, activation = keras.Input(pyramid.output.shape[1:]), keras.Input(spec.map_shape[:2])
    joined = layers.Concatenate()([x, ops.expand_dims(activation, -1)])
    merge = keras.Model([x, activation], _convolve(joined, config.width, 1, "merged"), name="merge")

    images = with_masks[..., :3]
    logits = activation_map(classifier, guided(images))
    predicted_class = ops.sign(ops.mean(logits, axis=(1, 2), keepdims=True))
    towards = ops.relu(logits * predicted_class)
    x = merge([enhanced_pyramid(enhanced_backbone(images)), towards / (peak(towards, (1, 2)) + 1e-6)])
    return Network(config, spec, metadata, phase, extractors, head, segmenting(enhanced_decoder([x, images])))


def rank_loss(masks: Tensor, scores: Tensor) -> Tensor:
    """Return a hinge loss that ranks each image's hardest lesion pixels above its hardest background."""
    masks, scores = (ops.reshape(x, (-1, x.shape[1] * x.shape[2])) for x in (masks, scores))
    background = ops.top_k(ops.where(masks > 0.5, -2.0, scores), _HARDEST)[0]  # The fillers never count.
    lesion = -ops.top_k(ops.where(masks > 0.5, -scores, -2.0), _HARDEST)[0]
    return ops.mean(ops.relu(background[:, :, None] - lesion[:, None] + _MARGIN), axis=(1, 2))


def mask_loss(batch: Tensors, outputs: Tensors, lesion_loss: LesionLoss, config: Config) -> Tensor:
    """Return one minus each image's soft Dice, plus its rank loss."""
    masks, scores = outputs["mask"], ops.sigmoid(outputs["mask_logit"])
    dice = sum(
        (2 * ops.sum(true * found, axis=(1, 2)) + 1) / (ops.sum(true + found, axis=(1, 2)) + 1)
        for true, found in ((masks, scores), (1 - masks, 1 - scores))
    )
    return 1 - dice / 2 + _RANK_WEIGHT * rank_loss(masks, scores)


def _convolve(x: Tensor, filters: int, kernel: int, name: str, **options: int) -> Tensor:
    x = layers.Conv2D(filters, kernel, padding="same", use_bias=False, name=name, **options)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x))


def _segmenter(width: int, spec: BackboneSpec, prefix: str) -> tuple[keras.Model, keras.Model]:
    """DeepLabv3+'s pyramid and decoder. Its skip comes from the image, so that any backbone will do."""
    size, maps = spec.size, keras.Input(spec.map_shape)
    branches = [_convolve(maps, width, 1, "local")]
    for rate in 6, 12, 18:  # On a map no wider than the rate, only the kernel's centre ever meets it.
        fits = rate < maps.shape[1]
        branches.append(
            _convolve(maps, width, 3 if fits else 1, f"rate_{rate}", dilation_rate=rate if fits else 1)
        )
    overall = layers.Dense(width, "relu", name="overall")(ops.mean(maps, axis=(1, 2), keepdims=True))
    branches.append(layers.UpSampling2D(maps.shape[1:3])(overall))
    merged = _convolve(layers.Concatenate()(branches), width, 1, "merged")
    pyramid = keras.Model(maps, merged, name=f"{prefix}pyramid")

    coarse, images = keras.Input((*maps.shape[1:3], width)), keras.Input(spec.input_shape)
    skip = InputScaling([1 / 127.5] * 3, [-1] * 3)(images)
    for n in 1, 2:
        skip = _convolve(skip, max(3 * width * n // 32, 8), 3, f"skip_{n}", strides=2)
    x = layers.Concatenate()([ops.image.resize(coarse, skip.shape[1:3]), skip])
    x = _convolve(_convolve(x, width, 3, "refine_1"), width, 3, "refine_2")
    logits = ops.image.resize(layers.Dense(1, dtype="float32", name="logit")(x), (size, size))
    return pyramid, keras.Model([coarse, images], logits[..., 0], name=f"{prefix}decoder")


def _guide(spec: BackboneSpec) -> keras.Model:
    """Adding a convolution of the mask to the scaled colours does what a fourth input channel would."""
    images, mask = keras.Input(spec.input_shape), keras.Input(spec.input_shape[:2])
    taps = layers.Conv2D(3, 3, padding="same", use_bias=False, dtype="float32", name="taps")
    scaling = spec.scaling
    in_pixels = [1 / factor for factor in scaling["scale"]]
    if scaling.get("bgr"):
        in_pixels.reverse()
    added = InputScaling(in_pixels, [0] * 3, dtype="float32")(taps(ops.expand_dims(mask, -1)))
    taps.kernel.assign(np.pad(np.full((1, 1, 1, 3), 1 / 3), [(1, 1), (1, 1), (0, 0), (0, 0)]))
    return keras.Model([images, mask], layers.Add(dtype="float32")([images, added]), name="guide")
