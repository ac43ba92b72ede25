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
from ciffnet.layers import Gain, Zoom
from ciffnet.layers.base import Tensor
from ciffnet.layers.peak import peak
from ciffnet.models.architectures import rival
from ciffnet.models.architectures.rival import Rival, Tensors, Through, pooled
from ciffnet.models.network import mean_probability
from ciffnet.models.stage import Stage

_BRANCHES = ("first_", "second_")  # the prefixes of their parts


class CiNet(Rival):
    """Phase 1 trains a plain classifier, whose activation map phase 2's two branches zoom in on."""

    @staticmethod
    def stages_for(config: Config) -> list[Stage]:
        own = [branch + part for branch in _BRANCHES for part in ("backbone", "projection", "head")]
        plain = {"build": _add_locator, "start": rival.start_at_prevalence("classifier")}
        paired = {"build": _add_branches, "forward": _judge_pair, "loss": rival.pair_loss(0.1)}
        return [
            rival.stage(config, "images", ("backbone", "classifier"), 15, 1e-4, **plain),
            rival.stage(config, "pairs", (*own, "attention", "pair_head"), 100, 1e-4, **paired),
        ]

    @property
    def zooms(self) -> bool:
        return "zoom" in self.parts

    @property
    def shows_heat(self) -> bool:
        return not self.zooms

    @property
    def features(self) -> int:
        return 4 * self.config.width if self.zooms else self.spec.map_shape[-1]

    def zoom(self, images: Tensor, through: Through) -> Tensor:
        activation = rival.activation_map(self.parts["classifier"], through(self.parts["backbone"], images))
        return self.parts["zoom"]([images, activation])

    def attend(self, branch: str, zoomed: Tensor, through: Through, training: bool | None) -> Tensor:
        maps = self.parts[f"{branch}projection"](through(self.parts[f"{branch}backbone"], zoomed))
        return self.parts["attention"](maps, training=training)

    def extract(self, images: Tensor, through: Through, training: bool | None) -> Tensor:
        if not self.zooms:
            return pooled(through(self.parts["backbone"], images))
        zoomed = self.zoom(images, through)
        return ops.concatenate(
            [pooled(self.attend(b, zoomed, through, training)) for b in _BRANCHES], axis=-1
        )

    def classify(
        self, primary: Tensor, context: Tensor = None, index: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        if not self.zooms:
            return super().classify(primary, training=training)
        each = zip(_BRANCHES, ops.split(primary, 2, axis=-1), strict=True)
        return {"logit": mean_probability([self.parts[f"{b}head"](x, training=training) for b, x in each])}


def _add_locator(network: CiNet) -> None:
    rival.add_linear_head(network, "classifier")


def _add_branches(network: CiNet) -> None:
    width, sides = network.config.width, network.spec.map_shape[:2]
    images, activation = keras.Input(network.spec.input_shape), keras.Input(sides)
    network.add("zoom", [images, activation], Zoom(dtype="float32")(images, activation))
    for branch in _BRANCHES:
        network.add_backbone(f"{branch}backbone")
        maps, vectors = network.maps(), keras.Input((2 * width,))
        network.add(f"{branch}projection", maps, layers.Dense(2 * width, name="project")(maps))
        hidden = layers.Dropout(0.5, name="drop")(layers.Dense(64, "relu", name="hidden")(vectors))
        network.add(f"{branch}head", vectors, rival.logit(hidden))
    maps, first, second = (keras.Input((*sides, 2 * width)) for _ in range(3))
    spatial, channels = _gate(maps, width, (3,), "spatial"), _gate(maps, width, (1, 2), "channels")
    network.add("attention", maps, maps * (1 + Gain(name="alpha")(spatial) + Gain(name="beta")(channels)))
    network.add("pair_head", [first, second], _compare(first, second, width))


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
    return rival.logit(layers.Dropout(0.5, name="drop")(ops.relu(x)))


def _judge_pair(network: CiNet, batch: Tensors, through: Through) -> dict[str, Tensor]:
    first, second = (
        network.attend(branch, network.zoom(batch[role], through), through, True)
        for branch, role in zip(_BRANCHES, ("primary", "partner"), strict=True)
    )
    return {
        "logit": network.parts["first_head"](pooled(first), training=True),
        "partner_logit": network.parts["second_head"](pooled(second), training=True),
        "same_logit": network.parts["pair_head"]([first, second], training=True),
    }
