"""MB-DCNN (Xie, Zhang, Xia and Shen, 2020): a mask guides a classifier, which guides a better segmenter.

IEEE TMI 39(7); code at YtongXie/MB-DCNN. The segmenters train for 100 epochs by default, not 500, on the rows
that have masks. Dice is on the held-out fold's masks or, if it has none, on a tenth of the training masks.
Phase 3 cannot change the AUC.
"""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from keras import layers, ops

from ciffnet.config import Config
from ciffnet.layers import InputScaling
from ciffnet.layers.base import Tensor
from ciffnet.layers.peak import peak
from ciffnet.models.architectures import rival
from ciffnet.models.architectures.rival import Rival, Tensors, Through, pooled
from ciffnet.models.loss import ClassWeights
from ciffnet.models.stage import Stage

_SEGMENTER = ("backbone", "pyramid", "decoder")
_ENHANCED = "enhanced_"  # the prefix of the second segmenter's parts
_HARDEST, _MARGIN, _RANK_WEIGHT = 30, 0.3, 0.05


class MbDcnn(Rival):
    """Its phases train the coarse segmenter, the classifier, which alone scores, and a better segmenter."""

    @staticmethod
    def stages_for(config: Config) -> list[Stage]:
        def segmenting(
            trains: tuple[str, ...], rate: float, segment: Callable[..., Tensor], **more: object
        ) -> Stage:
            forward = partial(_forward, segment)
            return rival.stage(
                config, "images", trains, 100, rate, segment=segment, forward=forward, loss=mask_loss, **more
            )

        classifying = {
            "build": _add_classifier,
            "start": rival.start_at_prevalence("classifier"),
            "learns_input": True,
        }
        enhanced = (*(_ENHANCED + part for part in _SEGMENTER), "merge")
        return [
            segmenting(_SEGMENTER, 1e-4, MbDcnn.coarse, build=_add_segmenter, scores=False),
            rival.stage(
                config, "images", ("guide", "guided_backbone", "classifier"), 60, 1e-4, **classifying
            ),
            segmenting(enhanced, 5e-5, MbDcnn.enhanced, build=_add_enhanced),
        ]

    @property
    def features(self) -> int:
        return self.spec.map_shape[-1]

    def coarse(self, images: Tensor, through: Through, training: bool = False) -> Tensor:
        x = self.parts["pyramid"](through(self.parts["backbone"], images), training=training)
        return self.parts["decoder"]([x, images], training=training)

    def guided(self, images: Tensor, through: Through) -> Tensor:
        """The classifier's map. It sees the predicted mask, in training too."""
        mask = ops.cast(self.coarse(images, through) > 0, "float32")
        return through(self.parts["guided_backbone"], self.parts["guide"]([images, mask]))

    def enhanced(self, images: Tensor, through: Through, training: bool = False) -> Tensor:
        logits = rival.activation_map(self.parts["classifier"], self.guided(images, through))
        predicted_class = ops.sign(ops.mean(logits, axis=(1, 2), keepdims=True))
        towards = ops.relu(logits * predicted_class)
        activation = towards / (peak(towards, (1, 2)) + 1e-6)
        backbone, pyramid, decoder = (self.parts[_ENHANCED + part] for part in _SEGMENTER)
        x = self.parts["merge"](
            [pyramid(through(backbone, images), training=training), activation], training=training
        )
        return decoder([x, images], training=training)

    def extract(self, images: Tensor, through: Through, training: bool | None) -> Tensor:
        return pooled(self.guided(images, through))


def _forward(
    segment: Callable[..., Tensor], network: MbDcnn, batch: Tensors, through: Through
) -> dict[str, Tensor]:
    return {"mask_logit": segment(network, batch["primary"][..., :3], through, training=True)}


def rank_loss(masks: Tensor, scores: Tensor) -> Tensor:
    """Over each image's pairs of hardest pixels, how far the background's score is from a margin below."""
    masks, scores = (ops.reshape(x, (-1, x.shape[1] * x.shape[2])) for x in (masks, scores))
    background = ops.top_k(ops.where(masks > 0.5, -2.0, scores), _HARDEST)[0]  # The fillers never count.
    lesion = -ops.top_k(ops.where(masks > 0.5, -scores, -2.0), _HARDEST)[0]
    return ops.mean(ops.relu(background[:, :, None] - lesion[:, None] + _MARGIN), axis=(1, 2))


def mask_loss(config: Config, batch: Tensors, outputs: Tensors, weights: ClassWeights) -> Tensor:
    masks, scores = batch["primary"][..., 3], ops.sigmoid(outputs["mask_logit"])
    dice = sum(
        (2 * ops.sum(true * found, axis=(1, 2)) + 1) / (ops.sum(true + found, axis=(1, 2)) + 1)
        for true, found in ((masks, scores), (1 - masks, 1 - scores))
    )
    return 1 - dice / 2 + _RANK_WEIGHT * rank_loss(masks, scores)


def _convolve(x: Tensor, filters: int, kernel: int, name: str, **options: int) -> Tensor:
    x = layers.Conv2D(filters, kernel, padding="same", use_bias=False, name=name, **options)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x))


def _add_segmenter(network: MbDcnn, prefix: str = "") -> None:
    """DeepLabv3+'s pyramid and decoder. Its skip comes from the image, so that any backbone will do."""
    width, size, maps = network.config.width, network.spec.size, network.maps()
    branches = [_convolve(maps, width, 1, "local")]
    for rate in 6, 12, 18:  # On a map no wider than the rate, only the kernel's centre ever meets it.
        fits = rate < maps.shape[1]
        branches.append(
            _convolve(maps, width, 3 if fits else 1, f"rate_{rate}", dilation_rate=rate if fits else 1)
        )
    overall = layers.Dense(width, "relu", name="overall")(ops.mean(maps, axis=(1, 2), keepdims=True))
    branches.append(layers.UpSampling2D(maps.shape[1:3])(overall))
    network.add(f"{prefix}pyramid", maps, _convolve(layers.Concatenate()(branches), width, 1, "merged"))

    coarse, images = keras.Input((*maps.shape[1:3], width)), keras.Input(network.spec.input_shape)
    skip = InputScaling([1 / 127.5] * 3, [-1] * 3)(images)
    for n in 1, 2:
        skip = _convolve(skip, max(3 * width * n // 32, 8), 3, f"skip_{n}", strides=2)
    x = layers.Concatenate()([ops.image.resize(coarse, skip.shape[1:3]), skip])
    x = _convolve(_convolve(x, width, 3, "refine_1"), width, 3, "refine_2")
    logits = ops.image.resize(layers.Dense(1, dtype="float32", name="logit")(x), (size, size))
    network.add(f"{prefix}decoder", [coarse, images], logits[..., 0])


def _add_classifier(network: MbDcnn) -> None:
    """Adding a convolution of the mask to the scaled colours does what a fourth input channel would."""
    network.add_backbone("guided_backbone")
    rival.add_linear_head(network, "classifier")
    images, mask = keras.Input(network.spec.input_shape), keras.Input(network.spec.input_shape[:2])
    taps = layers.Conv2D(3, 3, padding="same", use_bias=False, dtype="float32", name="taps")
    scaling = network.spec.scaling
    in_pixels = [1 / factor for factor in scaling["scale"]]
    if scaling.get("bgr"):
        in_pixels.reverse()
    added = InputScaling(in_pixels, [0] * 3, dtype="float32")(taps(ops.expand_dims(mask, -1)))
    network.add("guide", [images, mask], layers.Add(dtype="float32")([images, added]))
    taps.kernel.assign(np.pad(np.full((1, 1, 1, 3), 1 / 3), [(1, 1), (1, 1), (0, 0), (0, 0)]))


def _add_enhanced(network: MbDcnn) -> None:
    network.add_backbone(f"{_ENHANCED}backbone")
    _add_segmenter(network, _ENHANCED)
    for part in _SEGMENTER:
        network.parts[_ENHANCED + part].set_weights(network.parts[part].get_weights())
    x, activation = (
        keras.Input(network.parts["pyramid"].output.shape[1:]),
        keras.Input(network.spec.map_shape[:2]),
    )
    joined = layers.Concatenate()([x, ops.expand_dims(activation, -1)])
    network.add("merge", [x, activation], _convolve(joined, network.config.width, 1, "merged"))
