"""CIFF-Net's parts at each phase, and the functional models that compose them."""

from collections.abc import Callable
from typing import Any

import keras

from ciffnet.config import Config, check_backbone
from ciffnet.layers.base import Tensor
from ciffnet.models.backbones import BackboneSpec, fetch_backbone, rebuild_backbone
from ciffnet.models.heads import build_classifier, build_head, build_neck


class Network:
    """The parts of one model, by name.

    Phase 1 has `backbone`, `neck` and `classifier`, and phase 2 adds `head`. Both extractors equal phase
    1's until phase 3, so only that phase adds `context_backbone` and `context_neck`. A frozen backbone
    serves both roles, and may be left out (None) where its feature maps are cached.
    """

    def __init__(self, config: Config, spec: BackboneSpec, backbone: keras.Model | None) -> None:
        self.config, self.spec = config, spec
        self.parts: dict[str, keras.Model] = {"backbone": backbone} if backbone is not None else {}
        self.parts["neck"] = build_neck(spec.map_shape, config)
        self.parts["classifier"] = build_classifier(spec.map_shape[-1], config)

    def grow(self, phase: int) -> None:
        """Add the parts that phase 2 or 3 brings."""
        config, parts = self.config, self.parts
        if phase == 2:
            parts["head"] = build_head(self.spec.map_shape[-1], config)
        elif config.uses_context and not config.shared_extractor:
            parts["context_neck"] = build_neck(self.spec.map_shape, config, "context_neck")
            parts["context_neck"].set_weights(parts["neck"].get_weights())
            if not config.freeze_backbone:
                parts["context_backbone"] = rebuild_backbone(self.spec, "context_backbone")
                parts["context_backbone"].set_weights(parts["backbone"].get_weights())
        for name, part in parts.items():
            if name.endswith("backbone"):
                freeze_statistics(part)

    def trained_in(self, phase: int) -> dict[str, keras.Model]:
        def trains(name: str) -> bool:
            if phase == 2:
                return name == "head"
            if name == "classifier":
                return phase == 1 or self.config.residual
            return not (name == "backbone" and self.config.freeze_backbone)

        return {name: part for name, part in self.parts.items() if trains(name)}

    @property
    def uses_context(self) -> bool:
        return "head" in self.parts and self.config.uses_context

    @property
    def has_two_extractors(self) -> bool:
        return "context_neck" in self.parts

    def part(self, name: str, role: str) -> keras.Model | None:
        """The `backbone` or `neck` that serves the `primary` or `context` role."""
        return self.parts.get(f"{role}_{name}", self.parts.get(name))

    def encode(
        self,
        inputs: Tensor,
        role: str,
        training: bool | None = None,
        through: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Images, or maps if there is no backbone, to vectors. `through` replaces the plain backbone call."""
        if (backbone := self.part("backbone", role)) is not None:
            inputs = through(backbone, inputs) if through else backbone(inputs, training=training)
        return self.parts.get(f"{role}_neck", self.parts["neck"])(inputs, training=training)

    def fuse(
        self, primary: Tensor, context: Tensor = None, index: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        """Vectors to `logit` and, where there is context, `context_logit` and `attention`."""
        if "head" not in self.parts:
            return {"logit": self.parts["classifier"](primary, training=training)}
        inputs = {"primary": primary} | ({"context": context, "index": index} if self.uses_context else {})
        outputs = dict(self.parts["head"](inputs, training=training))
        if self.config.residual:
            outputs["logit"] = outputs["logit"] + self.parts["classifier"](primary, training=training)
        return outputs

    def compose(self) -> keras.Model:
        """One functional model of the parts, which shares their weights."""
        image = (self.spec.size, self.spec.size, 3)
        inputs = {"primary": keras.Input(image, name="primary")}
        if self.uses_context:
            inputs["context"] = keras.Input(image, name="context")
            inputs["index"] = keras.Input((None,), dtype="int32", name="index")
        vectors = {role: self.encode(inputs[role], role) for role in ("primary", "context") if role in inputs}
        return keras.Model(inputs, self.fuse(**vectors, index=inputs.get("index")), name="ciffnet")


def freeze_statistics(model: keras.Model) -> None:
    """Stop BatchNorm's moving statistics, whatever `training` is. Its scale and shift still learn."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            learnt = layer.trainable_weights
            layer.trainable = False
            for variable in learnt:
                variable.trainable = True


def new_network(phase: int, settings: dict[str, Any]) -> Network:
    config = Config().updated({"size": 384} | settings)
    check_backbone(config)
    backbone, spec = fetch_backbone(config.backbone, config.weights, config.size or 384)
    backbone.trainable = not config.freeze_backbone
    network = Network(config, spec, backbone)
    for later in range(2, phase + 1):
        network.grow(later)
    return network


def build_single_image(**settings: Any) -> keras.Model:
    """Phase 1's model: `{"primary": images}` in 0-255 RGB to `{"logit": (P,)}`. Takes any run settings."""
    return new_network(1, settings).compose()


def build_ciffnet(**settings: Any) -> keras.Model:
    """The whole model, in the form in which each image passes once through each extractor.

    Inputs are `primary` (P, size, size, 3) and `context` (C, size, size, 3) in 0-255 RGB, and `index`
    (P, slots), which lists each primary's context images, with -1 for an empty slot. Outputs are `logit`
    (P,), `context_logit` (C,) and `attention` (P, slots). P and C may differ, so call the model itself
    and not its `predict`. It takes any run settings: `build_ciffnet(backbone="tiny", size=64, bfus=1)`.
    """
    return new_network(3, settings).compose()
