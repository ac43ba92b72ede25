"""CIFF-Net and its three phases (section III-G)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from ciffnet.config import FEATURES, Config
from ciffnet.layers import Standardise
from ciffnet.layers.base import Tensor
from ciffnet.models.backbones import freeze_statistics, rebuild_backbone
from ciffnet.models.heads import (
    build_classifier,
    build_column_scaling,
    build_diagnosis_head,
    build_head,
    build_neck,
)
from ciffnet.models.loss import ClassWeights, compound_loss, diagnosis_loss
from ciffnet.models.network import Network
from ciffnet.models.probe import adapt_probe, fit_probe
from ciffnet.models.stage import Stage, TrainingSet, primary_loss


class CiffNet(Network):
    """Phase 1 has `backbone`, `neck` and `classifier`, and phase 2 adds the fusion `head`.

    Both extractors equal phase 1's until phase 3, so only that phase adds `context_backbone` and
    `context_neck`. A frozen backbone serves both roles. Users' own features leave phase 3 nothing to train.
    """

    @staticmethod
    def stages_for(config: Config) -> list[Stage]:
        uses_context = config.cff or config.ccff
        fused_loss = _compound_loss if uses_context else primary_loss
        extractor = Stage(
            batches="images",
            trains=("backbone", "neck", "classifier", "diagnosis", "columns"),
            epochs=15,
            learning_rate=1e-3,
            build=_add_classifier,
            start=_start_classifier,
            restart=_adapt_classifier if config.probe else None,
            loss=_auxiliary_loss if config.diagnosis_weight else primary_loss,
            needs=("diagnosis",) if config.diagnosis_weight else (),
            rate_factors={"backbone": config.backbone_rate, "neck": config.mksa_rate},
            warmup_epochs=config.warmup_epochs,
            reads=("extractor",),
        )
        head = Stage(
            batches="cached features",
            trains=("head",),
            epochs=20,
            learning_rate=1e-4,
            build=_add_head,
            start=_start_head,
            loss=fused_loss,
            uses_context=uses_context,
            reads=("fusion",),
        )
        everything = Stage(
            batches="patient groups",
            trains=_fine_tuned_parts(config),
            epochs=5,
            learning_rate=1e-5,
            build=_split,
            loss=fused_loss,
            uses_context=uses_context,
            reads=("fusion", "fine-tuning"),
        )
        return [extractor, head, everything]

    @staticmethod
    def without_context() -> dict[str, Any]:
        return {"cff": False, "ccff": False}

    def classify(
        self, primary: Tensor, context: Tensor = None, index: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        if scale := self.parts.get("columns"):
            primary, context = scale(primary), None if context is None else scale(context)
        if "head" not in self.parts:
            outputs = super().classify(primary, training=training)
            if training and "diagnosis" in self.parts:
                outputs["diagnosis"] = self.parts["diagnosis"](primary)
            return outputs
        inputs = {"primary": primary} | ({"context": context, "index": index} if self.uses_context else {})
        outputs = dict(self.parts["head"](inputs, training=training))
        if self.config.residual:
            outputs["logit"] = outputs["logit"] + self.parts["classifier"](primary, training=training)
        return outputs


def _fine_tuned_parts(config: Config) -> tuple[str, ...]:
    if config.backbone == FEATURES:
        return ()
    parts = ("backbone", "neck", "context_backbone", "context_neck", "head")
    return (*parts, "classifier") if config.residual else parts


def _add_classifier(network: Network) -> None:
    network.parts["neck"] = build_neck(network.spec, network.config)
    network.parts["classifier"] = build_classifier(network.vector_size, network.config)
    if numbers := network.metadata.numbers:
        network.parts["columns"] = build_column_scaling(network.vector_size, numbers)
    if network.config.diagnosis_weight:
        network.parts["diagnosis"] = build_diagnosis_head(network.parts["classifier"])
    if "backbone" in network.parts and (network.config.probe or network.config.depths):
        freeze_statistics(network.parts["backbone"])  # The classifier's scaling is measured with these.


def _start_classifier(network: Network, training: TrainingSet) -> None:
    config, classifier, share = network.config, network.parts["classifier"], training.positive_share
    standardise, logit = classifier.get_layer("standardise"), classifier.get_layer("logit")
    logit.bias.assign([np.log(share / (1 - share))])
    if "columns" in network.parts:
        network.parts["columns"].get_layer("standardise").adapt(training.metadata())
    # Elsewhere the vectors will move far in training, so their statistics cannot be fixed now.
    if not (config.freeze_backbone or config.probe or config.depths):
        return
    if network.spec.is_identity:
        network.parts["neck"].get_layer("standardise").adapt(training.inputs(), floor=0)
    vectors = _scaled_vectors(network, training)
    standardise.adapt(vectors[0], _floor(config))
    if width := network.metadata.width:  # Under one penalty, a few inputs count for little beside thousands.
        emphasis = max(network.features / width, 1) ** 0.25
        deviation = standardise.deviation.numpy()
        deviation[network.features :] = 0.5 / emphasis
        deviation[network.vector_size - network.metadata.numbers :] = 1 / emphasis
        standardise.deviation.assign(deviation)
    if config.probe:
        kernel, bias = fit_probe(*_probe_inputs(standardise, vectors, training))
        logit.set_weights([kernel[:, None], np.array([bias])])


def _adapt_classifier(network: Network, training: TrainingSet) -> None:
    standardise, logit = map(network.parts["classifier"].get_layer, ("standardise", "logit"))
    inputs = _probe_inputs(standardise, _scaled_vectors(network, training), training)
    kernel, bias = adapt_probe(*inputs, logit.kernel.numpy()[:, 0])
    logit.set_weights([kernel[:, None], np.array([bias])])


def _scaled_vectors(network: Network, training: TrainingSet) -> np.ndarray:
    """The training vectors as the classifier and the head get them."""
    vectors = training.vectors()
    if scale := network.parts.get("columns"):
        for view in vectors:
            view[:] = ops.convert_to_numpy(scale(view))
    return vectors


def _probe_inputs(
    standardise: Standardise, vectors: np.ndarray, training: TrainingSet
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    vectors -= standardise.mean.numpy()
    vectors /= standardise.deviation.numpy()
    return vectors, training.labels, training.weights, training.groups


def _floor(config: Config) -> float:
    """Depths differ in scale, so a small deviation there need not mean a dead channel."""
    return 0.01 if config.depths else 0.05


def _add_head(network: Network) -> None:
    network.parts["head"] = build_head(network.vector_size, network.config, network.uses_context)
    if "backbone" in network.parts:
        freeze_statistics(network.parts["backbone"])


def _start_head(network: Network, training: TrainingSet) -> None:
    config, head, [vectors] = network.config, network.parts["head"], _scaled_vectors(network, training)
    standardise = head.get_layer("standardise")
    standardise.adapt(vectors, _floor(config))
    if width := network.metadata.columns_width:  # Scaled up, a rare class or blank would drown the numbers.
        deviation = standardise.deviation.numpy()
        deviation[-width:] = 1
        standardise.deviation.assign(deviation)
    if config.ccff and config.contrast:
        head.get_layer("contrast").adapt(np.asarray(standardise(vectors)), training.groups)


def _split(network: Network) -> None:
    """Give the context an extractor of its own, which starts as a copy of the primary's."""
    config, parts = network.config, network.parts
    if network.uses_context and not (config.shared_extractor or network.spec.is_identity):
        parts["context_neck"] = build_neck(network.spec, config, "context_neck")
        parts["context_neck"].set_weights(parts["neck"].get_weights())
        if not config.freeze_backbone:
            parts["context_backbone"] = rebuild_backbone(network.spec, "context_backbone")
            parts["context_backbone"].set_weights(parts["backbone"].get_weights())
            freeze_statistics(parts["context_backbone"])


def _auxiliary_loss(
    config: Config, batch: Mapping[str, Tensor], outputs: Mapping[str, Tensor], weights: ClassWeights
) -> Tensor:
    auxiliary = diagnosis_loss(batch["diagnosis"], outputs["diagnosis"])
    return primary_loss(config, batch, outputs, weights) + config.diagnosis_weight * auxiliary


def _compound_loss(
    config: Config, batch: Mapping[str, Tensor], outputs: Mapping[str, Tensor], weights: ClassWeights
) -> Tensor:
    scored = batch["label"], outputs["logit"], batch["context_label"], outputs["context_logit"]
    return compound_loss(*scored, batch["index"], config.primary_weight, weights, config.focal_exponent)
