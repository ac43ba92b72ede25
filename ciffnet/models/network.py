"""What all architectures share: named parts that grow stage by stage, and the way through them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.layers.base import Tensor
from ciffnet.layers.patient_model import PatientModel
from ciffnet.models.backbone_spec import BackboneSpec
from ciffnet.models.backbones import rebuild_backbone
from ciffnet.models.stage import Stage
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.input_columns import InputColumn


def mean_probability(logits: Sequence[Tensor]) -> Tensor:
    """The logit of the mean of these logits' probabilities."""
    stacked = keras.ops.stack(list(logits), axis=-1)
    positive, negative = (keras.ops.logsumexp(keras.ops.log_sigmoid(x), axis=-1) for x in (stacked, -stacked))
    return positive - negative


def is_backbone(part: str) -> bool:
    return part.endswith("backbone")


class Network:
    """One model's parts, by name. An architecture is a subclass that defines `stages_for`.

    An image passes through `backbone` and `neck` to a feature vector, and `classify` turns vectors into
    logits. Context images use `context_backbone` and `context_neck`, where a stage has added those.
    A frozen backbone may be left out (None) where its feature maps are cached. A stage may add more
    backbones, under names that end in `backbone`.
    """

    unsupported: tuple[str, ...] = ()  # settings that must keep their defaults
    # Parts that only some settings build. A stage may name them all the same.
    optional_parts: tuple[str, ...] = ("backbone", "context_backbone", "context_neck", "diagnosis", "columns")

    def __init__(
        self,
        config: Config,
        spec: BackboneSpec,
        backbone: keras.Model | None,
        columns: Sequence[InputColumn] = (),
    ) -> None:
        self.config, self.spec, self.stages, self.phase = config, spec, self.stages_for(config), 0
        self.metadata = Metadata(config, columns)
        self.parts: dict[str, keras.Model] = {"backbone": backbone} if backbone is not None else {}
        self.pretrained: Callable[[], list[Any]] | None = None  # gives a further backbone's first weights

    @staticmethod
    def stages_for(config: Config) -> list[Stage]:
        raise NotImplementedError

    @staticmethod
    def without_context() -> dict[str, Any]:
        """The settings that take the context out of this architecture, for its control."""
        return {}

    @classmethod
    def with_defaults(cls, config: Config) -> Config:
        """The config with a number of epochs and a learning rate for each stage."""
        if changed := [key for key in cls.unsupported if getattr(config, key) != getattr(Config(), key)]:
            raise InputError(
                f"{config.architecture} trains on images, and has no use for {listing(changed)}."
            )
        stages = cls.stages_for(config)
        defaults = {"epochs": [s.epochs for s in stages], "learning_rates": [s.learning_rate for s in stages]}
        for key in defaults:
            if (given := getattr(config, key)) and len(given) != len(stages):
                raise InputError(
                    f"Bad setting {key} = {given}: needs {len(stages)} values, one for each phase."
                )
        config = config.updated({key: values for key, values in defaults.items() if not getattr(config, key)})
        epochs = [count if stage.trains else 0 for count, stage in zip(config.epochs, stages, strict=True)]
        return config.updated({"epochs": epochs})

    def grow(self) -> None:
        """Go on to the next stage, and add its parts."""
        self.phase += 1
        if self.stage.build:
            self.stage.build(self)
        if unknown := set(self.stage.trains) - set(self.parts) - set(self.optional_parts):
            raise InputError(
                f"Phase {self.phase} of {self.config.architecture} trains {listing(sorted(unknown))}, but "
                f"the network's parts are {listing(self.parts, 30)}. Correct the stage's `trains`."
            )

    def add(self, name: str, inputs: Any, outputs: Any) -> None:
        self.parts[name] = keras.Model(inputs, outputs, name=name)

    def add_backbone(self, name: str) -> None:
        """Another backbone, as the first was before any training."""
        self.parts[name] = rebuild_backbone(self.spec, name)
        if self.pretrained:
            self.parts[name].set_weights(self.pretrained())

    @property
    def trains_a_backbone(self) -> bool:
        return any(map(is_backbone, self.trained_parts))

    @property
    def stage(self) -> Stage:
        return self.stages[self.phase - 1]

    @property
    def trained_parts(self) -> dict[str, keras.Model]:
        learning = set(self.stage.trains)
        if self.config.freeze_backbone:
            learning.discard("backbone")
        return {name: part for name, part in self.parts.items() if name in learning}

    @property
    def uses_context(self) -> bool:
        return self.stage.uses_context

    @property
    def extractors(self) -> tuple[str, ...]:
        """The roles that have an extractor of their own."""
        return ("primary", "context") if "context_neck" in self.parts else ("primary",)

    @property
    def features(self) -> int:
        return int(self.parts["neck"].output.shape[-1])

    @property
    def vector_size(self) -> int:
        """Of what `classify` takes: an image's features, followed by its metadata if it takes any."""
        return self.features + self.metadata.width

    def extractor_parts(self, role: str) -> dict[str, keras.Model]:
        """The parts that `encode` calls for a role, under the names of the primary's.

        Extractors whose parts are alike share one compiled pass. A subclass that overrides `encode` to call
        other parts must list them here.
        """
        names = [name for name in ("backbone", "neck") if name in self.parts]
        return {name: self.parts.get(f"{role}_{name}", self.parts[name]) for name in names}

    @property
    def judging_parts(self) -> dict[str, keras.Model]:
        """The parts that `classify` may call: all but the backbones and necks."""
        return {name: part for name, part in self.parts.items() if not name.endswith(("backbone", "neck"))}

    def encode(
        self,
        inputs: Tensor,
        role: str,
        training: bool | None = None,
        through: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Images, or maps if there is no backbone, to vectors. `through` replaces the plain backbone call."""
        if (backbone := self.parts.get(f"{role}_backbone", self.parts.get("backbone"))) is not None:
            inputs = through(backbone, inputs) if through else backbone(inputs, training=training)
        return self.parts.get(f"{role}_neck", self.parts["neck"])(inputs, training=training)

    def classify(
        self, primary: Tensor, context: Tensor = None, index: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        """Vectors to `logit`, with whatever else the loss needs and, where there is context, `attention`."""
        return {"logit": self.parts["classifier"](primary, training=training)}

    @property
    def shows_heat(self) -> bool:
        """Whether its feature maps lie over the whole image, so that a heat map can be drawn from them."""
        return not self.spec.is_identity

    def compose(self, name: str = "ciffnet") -> keras.Model:
        """One functional model of the parts, which shares their weights."""
        roles = ("primary", "context") if self.uses_context else ("primary",)
        inputs, vectors = {}, {}
        if not self.spec.is_table_only:
            for role in roles:
                inputs[role] = keras.Input(self.spec.input_shape, name=role)
                vectors[role] = self.encode(inputs[role], role)
        if self.uses_context:
            inputs["index"] = keras.Input((None,), dtype="int32", name="index")
        if self.metadata.width:
            for role in roles:
                known = keras.Input((self.metadata.width,), name=f"{role}_metadata")
                inputs[f"{role}_metadata"] = known
                features = vectors[role] if role in vectors else keras.ops.zeros_like(known[:, :1])
                vectors[role] = keras.ops.concatenate([features, known], axis=-1)
        return PatientModel(inputs, self.classify(**vectors, index=inputs.get("index")), name=name)
