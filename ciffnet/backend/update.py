"""The update, for both engines: AdamW with rates by part, accumulation, averaging and loss scaling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops

from ciffnet.config import Config
from ciffnet.layers.base import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7  # Keras's defaults
_FIRST_LOSS_SCALE, _UPDATES_BEFORE_DOUBLING = 2.0**15, 2000  # those of Keras's LossScaleOptimizer


class Cell(Protocol):
    """A variable, or what stands in for one while a step is compiled."""

    value: Tensor

    def assign(self, value: Tensor) -> Any: ...


Cells = Mapping[str, Cell]


class Treatment(NamedTuple):
    rate_factor: float
    decays: bool


class Group(NamedTuple):
    """Weights that are treated alike, as one array.

    `cells` has `weight`, `momentum` and `velocity`. With averaging it also has `average`, and with
    accumulation `pending`, the sum of the gradients since the last update.
    """

    cells: Cells
    gradient: Tensor
    treatment: Treatment


class AdamState(keras.optimizers.Optimizer):
    """The variables that `update` works on. It is a Keras optimiser so that callbacks find the rate on it.

    Keras's own Adam would not do. Its weight decay ignores factors on the rate, its average lingers on the
    first weights, and its accumulation weighs batches alike and carries an epoch's last ones into the next.
    """

    def __init__(self, weights: Sequence[keras.Variable], config: Config) -> None:
        super().__init__(learning_rate=0.0)
        self.build(weights)
        kinds = ["momentum", "velocity"]
        if config.weight_average:
            kinds.append("average")
        if config.accumulate > 1:
            kinds.append("pending")
        self.slots = {kind: self.add_optimizer_variables(weights, kind) for kind in kinds}
        self.counters = {"iterations": self.iterations}
        if config.weight_decay:  # A variable, since it may differ between the folds that share a step.
            self.counters["decay"] = self.add_variable((), dtype="float32", name="decay")
        if config.precision == "mixed_float16":
            self.counters["loss_scale"] = self.add_variable((), dtype="float32", name="loss_scale")
            self.counters["finite_updates"] = self.add_variable((), dtype="int32", name="finite_updates")

    def reset(self, rate: float, decay: float) -> None:
        for variable in self.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        self.learning_rate.assign(rate)
        if "decay" in self.counters:
            self.counters["decay"].assign(decay)
        if "loss_scale" in self.counters:
            self.counters["loss_scale"].assign(_FIRST_LOSS_SCALE)


def scaled(loss: Tensor, counters: Cells) -> Tensor:
    """What to take the gradient of. In float16, small gradients would vanish without the scale."""
    return loss * counters["loss_scale"].value if "loss_scale" in counters else loss


def adam(cells: Cells, gradient: Tensor, size: Tensor, beta_1: Tensor, beta_2: Tensor) -> None:
    """Move the moments, and then the weights. `size` is the rate with its correction for bias."""
    momentum, velocity = cells["momentum"].value, cells["velocity"].value
    momentum = momentum + (gradient - momentum) * (1 - beta_1)
    velocity = velocity + (gradient * gradient - velocity) * (1 - beta_2)
    cells["momentum"].assign(momentum)
    cells["velocity"].assign(velocity)
    cells["weight"].assign(cells["weight"].value - momentum * size / (ops.sqrt(velocity) + EPSILON))


def update(
    groups: Sequence[Group],
    counters: Cells,
    rate: Tensor,
    due: Tensor,
    average_momentum: float,
    adam: Callable[..., None] = adam,
) -> None:
    """Take one batch's gradients in, and move the weights if an update is `due`.

    A step that must not move them runs the same arithmetic with a rate of 0 and momenta of 1. So there is one
    compiled form, and the host never waits to learn of an overflow.
    """
    gradients = [_accumulated(group, due) for group in groups]
    moves = due
    if "loss_scale" in counters:
        gradients, finite = _unscaled(gradients, counters, due)
        moves = ops.logical_and(due, finite)
    iterations = counters["iterations"].value
    iterations = iterations + ops.cast(moves, iterations.dtype)
    counters["iterations"].assign(iterations)
    age = ops.maximum(ops.cast(iterations, "float32"), 1.0)
    rate = ops.where(moves, rate, 0.0)
    size = rate * ops.sqrt(1 - ops.power(BETA_2, age)) / (1 - ops.power(BETA_1, age))
    beta_1, beta_2 = ops.where(moves, BETA_1, 1.0), ops.where(moves, BETA_2, 1.0)
    # A young average forgets quickly, so that it does not linger on the first weights.
    average_kept = ops.where(moves, ops.minimum(average_momentum, (age - 1) / (age + 9)), 1.0)
    for (cells, _, treatment), gradient in zip(groups, gradients, strict=True):
        if treatment.decays:
            weight, decay = cells["weight"].value, counters["decay"].value
            cells["weight"].assign(weight - weight * (rate * treatment.rate_factor * decay))
        adam(cells, gradient, size * treatment.rate_factor, beta_1, beta_2)
        if "average" in cells:
            average = cells["average"].value
            cells["average"].assign(average + (1 - average_kept) * (cells["weight"].value - average))


def _accumulated(group: Group, due: Tensor) -> Tensor:
    if "pending" not in group.cells:
        return group.gradient
    total = group.gradient + group.cells["pending"].value
    group.cells["pending"].assign(ops.where(due, 0.0, total))
    return total


def _unscaled(gradients: Sequence[Tensor], counters: Cells, due: Tensor) -> tuple[list[Tensor], Tensor]:
    """The true gradients, or zeros after an overflow, which halves the scale; and whether all were finite."""
    scale, streak = counters["loss_scale"].value, counters["finite_updates"].value
    finite = ops.all(ops.stack([ops.all(ops.isfinite(gradient)) for gradient in gradients]))
    unscaled = [ops.where(finite, gradient / scale, 0.0) for gradient in gradients]
    doubles = streak + 1 >= _UPDATES_BEFORE_DOUBLING
    new_scale = ops.where(finite, ops.where(doubles, scale * 2, scale), scale / 2)
    new_streak = ops.where(ops.logical_and(finite, ops.logical_not(doubles)), streak + 1, 0)
    counters["loss_scale"].assign(ops.where(due, new_scale, scale))
    counters["finite_updates"].assign(ops.where(due, new_streak, streak))
    return unscaled, finite
