"""The compiled steps of a stage, and how later folds take them over from the first."""

from collections.abc import Hashable, Mapping
from pathlib import Path

import keras

from ciffnet.backend.backbone_pass import Plan
from ciffnet.backend.backbones import BackboneCalls
from ciffnet.backend.base import Engine
from ciffnet.backend.memory import Choice
from ciffnet.backend.step import Job, Step
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network, is_backbone
from ciffnet.runs import weights
from ciffnet.training.objective import Objective


class Steps:
    """A network at one stage, with its memory plan and its steps: the usual one, and that of a warm-up.

    Attributes:
        memory: The plan, where the step passes a gradient through a backbone.
        weight_decay: That of the fold in hand.
    """

    def __init__(
        self, engine: Engine, network: Network, roles: Mapping[str, int], kept: bool = False
    ) -> None:
        """`roles` has the images of each role in a batch. If steps are `kept`, all phases' take memory."""
        self.engine, self.network, self.roles = engine, network, tuple(roles)
        self.config = engine.resolve(network.config)
        self._calls = BackboneCalls(engine, self.config)
        self._steps: dict[bool, Step] = {}
        self.weight_decay = self.config.weight_decay_for(positives=0)
        self.memory: Choice | None = None
        if network.trains_a_backbone:
            passes = [engine.images_per_memory(images) for images in roles.values()]
            self.memory = self._calls.fit_in_memory(network, passes, kept)

    def is_warm_up(self, epoch: int) -> bool:
        return self.network.trains_a_backbone and epoch < self.network.stage.warmup_epochs

    def fresh(self, warm_up: bool = False) -> Step:
        """The step, with an optimiser that has seen nothing yet."""
        if warm_up not in self._steps:
            self._steps[warm_up] = self.engine.step(self._job(warm_up))
        step = self._steps[warm_up]
        with self.engine.scope():
            step.optimizer.reset(self.config.learning_rates[self.network.phase - 1], self.weight_decay)
        return step

    def _job(self, warm_up: bool) -> Job:
        network = self.network
        learning = [name for name in network.trained_parts if not (warm_up and is_backbone(name))]
        plan = self.memory.plan if self.memory and not warm_up else Plan()

        def through(backbone: keras.Model, images: Tensor) -> Tensor:
            if any(network.parts[name] is backbone for name in learning):
                return self._calls.train(backbone, images, plan)
            return self._calls.predict(backbone, images)

        parts = network.judging_parts if network.stage.sampler.cached_features else network.parts
        factors = {name: network.stage.rate_factors.get(name, 1.0) for name in learning}
        return Job(Objective(self.engine, network, self.roles, through), parts, factors, plan, self.config)


class SharedSteps:
    """Keeps each stage's steps for the next fold, since a large model's take minutes to compile."""

    def __init__(self, engine: Engine, folds: int) -> None:
        self.engine, self.folds = engine, folds
        self._kept: dict[Hashable, Steps] = {}

    def starting_from(self, network: Network, roles: Mapping[str, int]) -> Steps:
        """Steps whose network has this one's weights and seeds. Train theirs, and drop this one."""
        variables = weights.named(network.parts, seeds=True)
        # Fine-tuning may freeze other statistics in one fold than in another, and that changes the step.
        learning = tuple(
            layer.trainable for part in network.parts.values() for layer in part._flatten_layers()
        )
        key = network.phase, tuple(roles.items()), learning
        if key not in self._kept:
            self._kept[key] = Steps(self.engine, network, roles, kept=self.folds > 1)
        else:
            with self.engine.scope():
                kept = weights.named(self._kept[key].network.parts, seeds=True)
                weights.restore(kept, weights.snapshot(variables), Path("the next fold"))
        return self._kept[key]

    def forget(self, phase: int) -> int:
        """Drop the steps up to this phase, and return how many stages' are left."""
        self._kept = {key: steps for key, steps in self._kept.items() if steps.network.phase > phase}
        return len(self._kept)
