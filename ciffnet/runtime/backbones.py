"""Calling a network's backbones in the form that suits the devices and the memory."""

from collections.abc import Sequence
from functools import cache

import keras
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.models.network import Network, is_backbone
from ciffnet.runtime.backbone_pass import BackbonePass, Plan
from ciffnet.runtime.memory import Choice, Footprint, Load, made_values


class BackboneCalls:
    """`predict` and `train` stand in for a backbone's own call. The config must be resolved."""

    def __init__(self, config: Config, on_cpu: bool) -> None:
        self.config, self.plan = config, Plan()
        self.pass_of = cache(lambda backbone: BackbonePass(backbone, on_cpu, config.xla is True))

    def predict(self, backbone: keras.Model, images: tf.Tensor) -> tf.Tensor:
        return self.pass_of(backbone).predict(images)

    def train(self, backbone: keras.Model, images: tf.Tensor) -> tf.Tensor:
        return self.pass_of(backbone).train(images, self.plan)

    def fit_in_memory(self, network: Network, passes: Sequence[int]) -> Choice:
        """Choose the plan for a step in which each device makes `passes` of so many images."""
        heads = [part for name, part in network.trained_parts.items() if not is_backbone(name)]
        weights = sum(part.count_params() for part in network.parts.values())
        load = Load(tuple(passes), weights, sum(map(made_values, heads)))
        value_bytes = 4 if self.config.precision == "float32" else 2
        backbone = self.pass_of(network.parts["backbone"])
        choice = Footprint(backbone, value_bytes).choose_plan(load, float(self.config.memory_gb))
        self.plan = choice.plan._replace(to_input=network.stage.learns_input)
        return choice
