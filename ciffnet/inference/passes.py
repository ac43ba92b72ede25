"""A run's forward passes. Each is compiled once, and then serves every fold, phase and role that is alike."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import keras
from keras import ops

from ciffnet.backend.backbones import BackboneCalls
from ciffnet.backend.base import Compiled, Engine, Pass
from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network
from ciffnet.runs import weights


class Passes:
    """Each method gives a pass with its model's present weights. After training, ask for it again."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self.engine, self.config = engine, engine.resolve(config)
        self.calls = BackboneCalls(engine, self.config)
        self._compiled: dict[Hashable, Compiled] = {}

    def of(self, job: Hashable, parts: Mapping[str, keras.Model], function: Callable[..., Any]) -> Pass:
        """A function that calls only `parts`. An earlier one stands in, if its job and parts are alike."""
        named = weights.named(parts, seeds=True)
        key = job, tuple((name, tuple(variable.shape)) for name, variable in named.items())
        variables = list(named.values())
        if key not in self._compiled:
            self._compiled[key] = self.engine.compile(function, variables, self.config)
        return self._compiled[key](variables)

    def maps(self, backbone: keras.Model, averaged: bool = False) -> Pass:
        """From images to a backbone's maps in float32, or to each map's mean as a map of one place."""

        def maps(images: Tensor) -> Tensor:
            found = ops.cast(self.calls.predict(backbone, images), "float32")
            return ops.mean(found, (1, 2), keepdims=True) if averaged else found

        return self.of(("maps", averaged), {"backbone": backbone}, maps)

    def extractor(self, network: Network, role: str) -> Pass:
        """From inputs to vectors. With a frozen backbone, which folds share, the inputs are its maps."""
        parts, through = network.extractor_parts(role), self.calls.predict
        if network.config.freeze_backbone:
            parts = {name: part for name, part in parts.items() if name != "backbone"}
            through = _already_maps
        return self.of("vectors", parts, lambda inputs: network.encode(inputs, role, False, through))

    def classifier(self, network: Network) -> Pass:
        """From `primary`, `context` and `index` to `logit` and, where there is context, `attention`."""

        def classify(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
            outputs = network.classify(batch["primary"], batch["context"], batch["index"], training=False)
            return {
                name: ops.cast(outputs[name], "float32") for name in ("logit", "attention") if name in outputs
            }

        return self.of(("scores", network.uses_context), network.judging_parts, classify)


def _already_maps(backbone: keras.Model, images: Tensor) -> Tensor:
    return images
