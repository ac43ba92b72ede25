"""Calling a network's backbones in the form that suits the devices and the memory."""

from collections.abc import Sequence

import keras

from ciffnet.backend.backbone_pass import BackbonePass, Plan
from ciffnet.backend.base import Engine
from ciffnet.backend.memory import Choice, Footprint, Load, made_values
from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network, is_backbone


class BackboneCalls:
    """`predict` and `train` stand in for a backbone's own call. The config must be resolved."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self.engine, self.config = engine, config
        self._passes: dict[keras.Model, BackbonePass] = {}

    def pass_of(self, backbone: keras.Model) -> BackbonePass:
        if backbone not in self._passes:
            self._passes[backbone] = self.engine.backbone_pass(backbone, self.config)
        return self._passes[backbone]

    def predict(self, backbone: keras.Model, images: Tensor) -> Tensor:
        return self.pass_of(backbone).predict(images)

    def train(self, backbone: keras.Model, images: Tensor, plan: Plan) -> Tensor:
        return self.pass_of(backbone).train(images, plan)

    def fit_in_memory(self, network: Network, passes: Sequence[int], beside_other_steps: bool) -> Choice:
        """Choose the plan for a step in which each device makes `passes` of so many images."""
        heads = [part for name, part in network.trained_parts.items() if not is_backbone(name)]
        weights = sum(part.count_params() for part in network.parts.values())
        load = Load(tuple(passes), weights, sum(map(made_values, heads)), beside_other_steps)
        value_bytes = 4 if self.config.precision == "float32" else 2
        backbone = self.pass_of(network.parts["backbone"])
        choice = Footprint(backbone, value_bytes).choose_plan(load, float(self.config.memory_gb))
        return choice._replace(plan=choice.plan._replace(to_input=network.stage.learns_input))
