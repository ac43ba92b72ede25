"""The functional models of one phase, and how they are joined into a single model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
from keras import ops

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.layers.base import Tensor
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.patient_model import PatientModel

NewBackbone = Callable[[str], keras.Model]  # makes a backbone with that name
BackboneCall = Callable[[keras.Model, Tensor], Tensor]  # stands in for `backbone(images)`
_SCORING_OUTPUTS = ("logit", "context_logit", "attention")  # A head's other outputs only serve its loss.


@dataclass(frozen=True, eq=False)
class Network:
    """A model in two halves: extractors from images to vectors, and a head from vectors to logits.

    Attributes:
        config: The settings that it was built from.
        spec: The shapes of the backbone's input and output.
        metadata: What follows each image's features in the vectors that the head takes.
        phase: The phase that it was built for.
        extractors: By role. There is a `context` one only if it has other weights than the `primary` one.
        head: Takes a dict with `primary` and, if it uses context, with `context` and `index`.
        training_model: A rival's model from a batch's images to what its loss needs, if training does not go
            through the extractors and the head. It shares their layers.
        frozen_backbone: Under `freeze_backbone` the extractors take feature maps, and this gives them. All
            folds share it. It is None where the maps come from a cache.
    """

    config: Config
    spec: BackboneSpec
    metadata: Metadata
    phase: int
    extractors: dict[str, keras.Model]
    head: keras.Model
    training_model: keras.Model | None = None
    frozen_backbone: keras.Model | None = None

    @property
    def uses_context(self) -> bool:
        return "index" in self.head.input

    @property
    def feature_size(self) -> int:
        return int(self.extractors["primary"].output.shape[-1])

    @property
    def layers(self) -> dict[str, keras.Layer]:
        """The layers that have variables, by name. A run stores each one's weights under that name."""
        training_models = [self.training_model] if self.training_model else []
        return layers_of(*self.extractors.values(), self.head, *training_models)

    def extractor(self, role: str) -> keras.Model:
        return self.extractors.get(role, self.extractors["primary"])

    def copy_weights(self, prefix: str) -> None:
        """Give each layer with this prefix, outside the head, the weights of the layer named without it."""
        layers, in_head = self.layers, layers_of(self.head)
        for name, layer in layers.items():
            if name.startswith(prefix) and name not in in_head:
                layer.set_weights(layers[name.removeprefix(prefix)].get_weights())

    def compose(self, name: str = "ciffnet") -> PatientModel:
        """Join the halves into one functional model, which shares their layers and lists them at its top."""
        roles = ("primary", "context") if self.uses_context else ("primary",)
        inputs, vectors = {}, {}
        for role in roles:
            if self.spec.is_table_only:
                continue
            extractor = self.extractor(role)
            shape = self.spec.input_shape if self.frozen_backbone else extractor.input.shape[1:]
            x = inputs[role] = keras.Input(shape, name=role)
            vectors[role] = _inline(extractor, self.frozen_backbone(x) if self.frozen_backbone else x)
        for role in roles if self.metadata.width else ():
            known = inputs[f"{role}_metadata"] = keras.Input((self.metadata.width,), name=f"{role}_metadata")
            features = vectors[role] if role in vectors else ops.zeros_like(known[:, :1])
            vectors[role] = ops.concatenate([features, known], axis=-1)
        if self.uses_context:
            vectors["index"] = inputs["index"] = keras.Input((None,), dtype="int32", name="index")
        outputs = _inline(self.head, vectors)
        return PatientModel(
            inputs, {key: outputs[key] for key in _SCORING_OUTPUTS if key in outputs}, name=name
        )


def compose_mean(networks: Sequence[Network]) -> PatientModel:
    """Make one model whose `logit` is that of the networks' mean probability. A frozen backbone runs once."""
    if len(networks) == 1:
        return networks[0].compose()
    backbone = networks[0].frozen_backbone
    models = [replace(one, frozen_backbone=None).compose(f"model_{n}") for n, one in enumerate(networks)]
    inputs, given = {}, {}
    for name, taken in {name: one for model in models for name, one in model.input.items()}.items():
        is_image = backbone and name in ("primary", "context")
        shape = networks[0].spec.input_shape if is_image else taken.shape[1:]
        inputs[name] = keras.Input(shape, dtype=taken.dtype, name=name)
        given[name] = backbone(inputs[name]) if backbone and is_image else inputs[name]
    logits = [model({name: given[name] for name in model.input})["logit"] for model in models]
    return PatientModel(inputs, {"logit": mean_probability(logits)}, name="ciffnet")


def mean_probability(logits: Sequence[Tensor]) -> Tensor:
    """Return the logit of the mean of these logits' probabilities."""
    stacked = ops.stack(list(logits), axis=-1)
    positive, negative = (ops.logsumexp(ops.log_sigmoid(x), axis=-1) for x in (stacked, -stacked))
    return positive - negative


def layers_of(*models: keras.Model) -> dict[str, keras.Layer]:
    """Return the models' top-level layers that have variables, by name."""
    return {layer.name: layer for model in models for layer in model.layers if layer.variables}


def is_backbone(name: str) -> bool:
    """Whether a layer of this name is a backbone. A network may have several."""
    return name.endswith("backbone")


def with_backbone_call(model: keras.Model, call: BackboneCall) -> keras.Model:
    """Make a model with the same layers, in which `call` runs each backbone.

    That is how the faster and the memory-saving forms of a backbone's pass are put to use.
    """
    if not any(is_backbone(layer.name) for layer in model.layers):
        return model
    stand_ins = {one.name: _StandIn(one, call) for one in model.layers if is_backbone(one.name)}
    return keras.models.clone_model(model, clone_function=lambda layer: stand_ins.get(layer.name, layer))


class _StandIn(keras.Layer):
    def __init__(self, backbone: keras.Model, call: BackboneCall) -> None:
        super().__init__(name=backbone.name, autocast=False)
        self._run, self._maps = partial(call, backbone), backbone.output

    def call(self, images: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        return self._run(images)

    def compute_output_spec(self, images: Tensor, **kwargs: Any) -> Tensor:
        return keras.KerasTensor(self._maps.shape, self._maps.dtype)


def _inline(model: keras.Model, inputs: Tensor | Mapping[str, Tensor]) -> Tensor:
    """Call a model's layers one by one, so that `summary()` shows them and not the model that holds them."""
    return keras.Function(model.input, model.output).call(inputs)
