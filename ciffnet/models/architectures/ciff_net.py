"""CIFF-Net and its three phases (section III-G)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models.backbones import freeze_statistics, rebuild_backbone
from ciffnet.models.heads import build_classifier, build_head, build_neck
from ciffnet.models.loss import ClassWeights, compound_loss
from ciffnet.models.network import Network
from ciffnet.models.stage import Stage, primary_loss


class CiffNet(Network):
    """Phase 1 has `backbone`, `neck` and `classifier`, and phase 2 adds the fusion `head`.

    Both extractors equal phase 1's until phase 3, so only that phase adds `context_backbone` and
    `context_neck`. A frozen backbone serves both roles.
    """

    @staticmethod
    def stages_for(config: Config) -> list[Stage]:
        fusion: dict[str, Any] = {
            "uses_context": config.cff or config.ccff,
            "loss": _compound_loss if config.cff or config.ccff else primary_loss,
        }
        extractor = Stage(
            batches="images",
            trains=("backbone", "neck", "classifier"),
            epochs=15,
            learning_rate=1e-3,
            build=_add_classifier,
            start=_start_classifier,
            rate_factors={"backbone": config.backbone_rate, "neck": config.mksa_rate},
            warmup_epochs=config.warmup_epochs,
            reads=("extractor",),
        )
        head = Stage(
            "cached features", ("head",), 20, 1e-4, _add_head, _start_head, reads=("fusion",), **fusion
        )
        parts = ("backbone", "neck", "context_backbone", "context_neck", "head")
        parts_and_residual = (*parts, "classifier") if config.residual else parts
        everything = Stage(
            "patient groups", parts_and_residual, 5, 1e-5, _split, reads=("fusion", "fine-tuning"), **fusion
        )
        return [extractor, head, everything]

    @staticmethod
    def without_context() -> dict[str, Any]:
        return {"cff": False, "ccff": False}

    def classify(
        self, primary: Tensor, context: Tensor = None, index: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        if "head" not in self.parts:
            return super().classify(primary, training=training)
        inputs = {"primary": primary} | ({"context": context, "index": index} if self.uses_context else {})
        outputs = dict(self.parts["head"](inputs, training=training))
        if self.config.residual:
            outputs["logit"] = outputs["logit"] + self.parts["classifier"](primary, training=training)
        return outputs


def _add_classifier(network: Network) -> None:
    network.parts["neck"] = build_neck(network.spec.map_shape, network.config)
    network.parts["classifier"] = build_classifier(network.features, network.config)


def _start_classifier(network: Network, features: Callable[[], np.ndarray], positive_share: float) -> None:
    classifier = network.parts["classifier"]
    if network.config.freeze_backbone:  # The features will hardly move, so their statistics can be fixed now.
        classifier.get_layer("standardise").adapt(features())
    classifier.get_layer("logit").bias.assign([np.log(positive_share / (1 - positive_share))])


def _add_head(network: Network) -> None:
    network.parts["head"] = build_head(network.features, network.config, network.uses_context)
    if "backbone" in network.parts:
        freeze_statistics(network.parts["backbone"])


def _start_head(network: Network, features: Callable[[], np.ndarray], positive_share: float) -> None:
    network.parts["head"].get_layer("standardise").adapt(features())


def _split(network: Network) -> None:
    """Give the context an extractor of its own, which starts as a copy of the primary's."""
    config, parts = network.config, network.parts
    if network.uses_context and not config.shared_extractor:
        parts["context_neck"] = build_neck(network.spec.map_shape, config, "context_neck")
        parts["context_neck"].set_weights(parts["neck"].get_weights())
        if not config.freeze_backbone:
            parts["context_backbone"] = rebuild_backbone(network.spec, "context_backbone")
            parts["context_backbone"].set_weights(parts["backbone"].get_weights())
            freeze_statistics(parts["context_backbone"])


def _compound_loss(
    config: Config, batch: Mapping[str, Tensor], outputs: Mapping[str, Tensor], weights: ClassWeights
) -> Tensor:
    scored = batch["label"], outputs["logit"], batch["context_label"], outputs["context_logit"]
    return compound_loss(*scored, batch["index"], config.primary_weight, weights, config.focal_exponent)
