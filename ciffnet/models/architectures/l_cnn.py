"""An L-CNN-style ensemble (Wei, Ding and Hu, 2020). We found no code, so most of it is guessed.

IEEE Access, doi:10.1109/ACCESS.2020.2997710. That it trains light networks on matching and differing pairs,
and fuses them, is known. Our discriminator sees the squared difference of a pair's features. Both members
have the run's backbone: for two different ones, blend two runs. There is no U-Net.
"""

from functools import partial

import keras
from keras import ops

from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models.architectures import rival
from ciffnet.models.architectures.rival import Rival, Tensors, Through, pooled
from ciffnet.models.network import mean_probability
from ciffnet.models.stage import Stage

_MEMBERS = ("", "second_")  # the prefixes of their parts


class LCnn(Rival):
    """Each phase trains one member on pairs. The score is the mean of the members so far."""

    @staticmethod
    def stages_for(config: Config) -> list[Stage]:
        return [
            rival.stage(
                config,
                "pairs",
                tuple(member + part for part in ("backbone", "classifier", "discriminator")),
                50,
                1e-4,
                build=partial(_add_member, member),
                forward=partial(_judge_pair, member),
                loss=rival.pair_loss(1.0),
            )
            for member in _MEMBERS
        ]

    @property
    def features(self) -> int:
        return self.phase * self.spec.map_shape[-1]

    def extract(self, images: Tensor, through: Through, training: bool | None) -> Tensor:
        backbones = [self.parts[f"{member}backbone"] for member in _MEMBERS[: self.phase]]
        return ops.concatenate([pooled(through(backbone, images)) for backbone in backbones], axis=-1)

    def classify(
        self, primary: Tensor, context: Tensor = None, index: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        each = zip(_MEMBERS, ops.split(primary, self.phase, axis=-1), strict=False)
        return {
            "logit": mean_probability([self.parts[f"{m}classifier"](x, training=training) for m, x in each])
        }


def _add_member(member: str, network: LCnn) -> None:
    if member:
        network.add_backbone(f"{member}backbone")
    rival.add_linear_head(network, f"{member}classifier", dropout=0.5)
    first, second = (keras.Input(network.spec.map_shape[-1:]) for _ in range(2))
    network.add(f"{member}discriminator", [first, second], rival.logit(ops.square(first - second)))


def _judge_pair(member: str, network: LCnn, batch: Tensors, through: Through) -> dict[str, Tensor]:
    backbone, classifier = network.parts[f"{member}backbone"], network.parts[f"{member}classifier"]
    first, second = (pooled(through(backbone, batch[role])) for role in ("primary", "partner"))
    return {
        "logit": classifier(first, training=True),
        "partner_logit": classifier(second, training=True),
        "same_logit": network.parts[f"{member}discriminator"]([first, second]),
    }
