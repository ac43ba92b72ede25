"""A training step, as far as both engines have it in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import keras

from ciffnet.backend.backbone_pass import Plan
from ciffnet.backend.update import AdamState, Treatment
from ciffnet.config import Config
from ciffnet.data.loader import Placed
from ciffnet.layers.base import Tensor
from ciffnet.runs import weights

Tensors = dict[str, Any]
_STORED_COUNTERS = {"finite_updates": "loss_scale/steps", "loss_scale": "loss_scale/scale"}


class Objective(Protocol):
    """A batch's loss, in two halves, between which replicas exchange the `context` that each encoded."""

    @property
    def uses_pool(self) -> bool: ...

    def encode(self, batch: Tensors) -> Tensors: ...

    def loss(self, batch: Tensors, encoded: Tensors) -> Tensor:
        """One number. The replicas' losses add up to the batch's."""


class Job(NamedTuple):
    """What a step is to do. Its config is resolved."""

    objective: Objective
    parts: Mapping[str, keras.Model]  # all that the objective calls
    learning: Mapping[str, float]  # the parts that learn, each with its factor on the rate
    plan: Plan
    config: Config


class Step(ABC):
    """Trains a job's parts, batch by batch. It must be made in its engine's scope.

    Attributes:
        compilations: How often it has been traced, which should be once.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.compilations = job, 0
        everything = weights.named(job.parts, seeds=True)
        self.learning = {
            name: variable
            for name, variable in everything.items()
            if variable.trainable and weights.group_of(name) in job.learning
        }
        self.others = [variable for name, variable in everything.items() if name not in self.learning]
        self.optimizer = AdamState(list(self.learning.values()), job.config)
        # For each weight that learns: its variables by kind, and how it is updated.
        self.cells = [
            {"weight": weight, **{kind: slots[n] for kind, slots in self.optimizer.slots.items()}}
            for n, weight in enumerate(self.learning.values())
        ]
        self.treatments = [
            Treatment(job.learning[weights.group_of(name)], bool(job.config.weight_decay) and v.ndim > 1)
            for name, v in self.learning.items()
        ]

    @abstractmethod
    def __call__(self, batch: Placed, constants: Placed, rate: float, due: bool = True) -> Tensor:
        """Start on a batch, and return its loss without waiting for it.

        `constants` join each batch. Unless an update is `due`, the gradients are kept for the next one.
        """

    @abstractmethod
    def settle(self) -> None:
        """Leave the result of all steps so far in the variables. Call it before anything else uses them."""

    @property
    def averages(self) -> weights.Variables:
        """The moving average of each weight that learns, if the config asks for it."""
        return dict(zip(self.learning, self.optimizer.slots.get("average", []), strict=False))

    def state(self) -> weights.Variables:
        """The optimiser's variables by name, in the order in which version 1 numbered them."""
        found = {
            "optimizer/iterations": self.optimizer.iterations,
            "optimizer/learning_rate": self.optimizer.learning_rate,
        }
        for name, cells in zip(self.learning, self.cells, strict=True):
            found |= {f"optimizer/{name}/{kind}": cells[kind] for kind in ("momentum", "velocity")}
        found |= {f"optimizer/{name}/average": average for name, average in self.averages.items()}
        counters = self.optimizer.counters
        return found | {
            stored: counters[name] for name, stored in _STORED_COUNTERS.items() if name in counters
        }
