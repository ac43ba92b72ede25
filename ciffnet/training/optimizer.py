"""The update, for both engines: Adam or a user's optimiser, with accumulation, averaging and loss scaling."""

from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from ciffnet.config import Config
from ciffnet.layers.base import Tensor
from ciffnet.models import custom

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7  # Keras's defaults
_FIRST_LOSS_SCALE, _UPDATES_BEFORE_DOUBLING = 2.0**15, 2000  # those of Keras's LossScaleOptimizer


class Optimizer(keras.optimizers.Optimizer):
    """Turns gradients into updates. It is a Keras optimiser so that callbacks find the learning rate on it.

    Keras's own options do not fit. Its weight decay ignores a layer's factor on the learning rate. Its moving
    average stays close to the initial weights for long. Its accumulation gives a partial batch the weight of
    a full one, and carries an epoch's last gradients into the next epoch.

    Args:
        weights: The variables to train, by name.
        factors: Each one's factor on the learning rate.
        config: The resolved settings.
        adam_kernel: The engine's faster form of `adam`, if it has one.
    """

    trained: tuple[keras.Variable, ...]

    def __init__(
        self,
        weights: Mapping[str, keras.Variable],
        factors: Sequence[float],
        config: Config,
        adam_kernel: Callable[..., None] | None = None,
    ) -> None:
        super().__init__(learning_rate=0.0)
        self.names, self.factors = list(weights), factors
        # A plain assignment would make Keras count the model's weights among the optimiser's own variables.
        object.__setattr__(self, "trained", tuple(weights.values()))
        self.config, self._adam = config, adam_kernel or adam
        self.build(self.trained)
        wanted = {
            "momentum": not config.optimizer,
            "velocity": not config.optimizer,
            "average": config.weight_average,
            "pending": config.accumulate > 1,  # the sum of the gradients since the last update
        }
        self.slots = {
            kind: self.add_optimizer_variables(self.trained, kind) for kind in wanted if wanted[kind]
        }
        # It is a variable, since it may differ between the folds that share a compiled step.
        self.decay = self.add_variable((), dtype="float32", name="decay")
        self.scales_loss = config.precision == "mixed_float16"
        if self.scales_loss:
            self.loss_scale = self.add_variable((), dtype="float32", name="loss_scale")
            # TensorFlow would keep an int32 on the host, and each step would wait for it.
            self.finite_updates = self.add_variable((), dtype="float32", name="finite_updates")
        self._custom = _CustomOptimizer(config, self.trained) if config.optimizer else None

    @property
    def all_variables(self) -> list[keras.Variable]:
        return [*self.variables, *(self._custom.variables if self._custom else ())]

    def reset(self, learning_rate: float, weight_decay: float) -> None:
        """Forget all earlier updates."""
        for variable in self.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        self.learning_rate.assign(learning_rate)
        self.decay.assign(weight_decay)
        if self.scales_loss:
            self.loss_scale.assign(_FIRST_LOSS_SCALE)
        if self._custom:
            self._custom.reset()

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return what to take the gradient of. In float16, small gradients would vanish without the scale."""
        return loss * self.loss_scale.value if self.scales_loss else loss

    def update(self, gradients: Sequence[Tensor], learning_rate: Tensor, apply_update: Tensor) -> None:
        """Accumulate one batch's gradients and, if `apply_update` is true, update the weights.

        A step that must not move them runs the same arithmetic with a learning rate of 0 and betas of 1. So
        only one graph is compiled, and the host never has to wait to find out about an overflow.
        """
        gradients, moves = self._accumulated(gradients, apply_update), apply_update
        if self.scales_loss:
            gradients, finite = self._unscaled(gradients, apply_update)
            moves = ops.logical_and(apply_update, finite)
        iterations = self.iterations.value + ops.cast(moves, self.iterations.dtype)
        self.iterations.assign(iterations)
        age = ops.maximum(ops.cast(iterations, "float32"), 1.0)
        learning_rate = ops.where(moves, learning_rate, 0.0)

        for weight, factor in zip(self.trained, self.factors, strict=True):
            if self.config.weight_decay and weight.ndim > 1:
                weight.assign(weight.value - weight.value * (learning_rate * factor * self.decay.value))
        if self._custom:
            self._custom.update(gradients, self.factors, learning_rate, moves)
        else:
            self._adam_update(gradients, learning_rate, age, moves)
        if "average" in self.slots:
            # The momentum starts low, so that the average soon forgets the initial weights.
            kept = ops.where(moves, ops.minimum(self.config.weight_average, (age - 1) / (age + 9)), 1.0)
            for weight, average in zip(self.trained, self.slots["average"], strict=True):
                average.assign(average.value + (1 - kept) * (weight.value - average.value))

    def _adam_update(
        self, gradients: Sequence[Tensor], learning_rate: Tensor, age: Tensor, moves: Tensor
    ) -> None:
        step_size = learning_rate * ops.sqrt(1 - ops.power(_BETA_2, age)) / (1 - ops.power(_BETA_1, age))
        betas = ops.where(moves, _BETA_1, 1.0), ops.where(moves, _BETA_2, 1.0)
        each = zip(
            self.trained, self.slots["momentum"], self.slots["velocity"], gradients, self.factors, strict=True
        )
        for weight, momentum, velocity, gradient, factor in each:
            self._adam(weight, momentum, velocity, gradient, step_size * factor, betas, _EPSILON)
            if weight.constraint:
                weight.assign(ops.where(moves, weight.constraint(weight.value), weight.value))

    def _accumulated(self, gradients: Sequence[Tensor], apply_update: Tensor) -> Sequence[Tensor]:
        if "pending" not in self.slots:
            return gradients
        totals = [one + pending.value for one, pending in zip(gradients, self.slots["pending"], strict=True)]
        for total, pending in zip(totals, self.slots["pending"], strict=True):
            pending.assign(ops.where(apply_update, 0.0, total))
        return totals

    def _unscaled(self, gradients: Sequence[Tensor], apply_update: Tensor) -> tuple[list[Tensor], Tensor]:
        """Unscale the gradients, and say whether all are finite. If not, zero them and halve the scale."""
        scale, streak = self.loss_scale.value, self.finite_updates.value
        finite = ops.all(ops.stack([ops.all(ops.isfinite(gradient)) for gradient in gradients]))
        unscaled = [ops.where(finite, gradient / scale, 0.0) for gradient in gradients]
        doubles = streak + 1 >= _UPDATES_BEFORE_DOUBLING
        new_scale = ops.where(finite, ops.where(doubles, scale * 2, scale), scale / 2)
        new_streak = ops.where(ops.logical_and(finite, ops.logical_not(doubles)), streak + 1, 0)
        self.loss_scale.assign(ops.where(apply_update, new_scale, scale))
        self.finite_updates.assign(ops.where(apply_update, new_streak, streak))
        return unscaled, finite

    @property
    def averages(self) -> dict[str, keras.Variable]:
        """The moving average of each trained weight, if the config asks for it."""
        return dict(zip(self.names, self.slots.get("average", []), strict=False))

    def state(self) -> dict[str, keras.Variable]:
        """Return the variables that a checkpoint holds, by their names there."""
        found = {"optimizer/iterations": self.iterations, "optimizer/learning_rate": self.learning_rate}
        for kind in (kind for kind in self.slots if kind != "pending"):  # Each epoch ends with an update.
            found |= {
                f"optimizer/{name}/{kind}": one
                for name, one in zip(self.names, self.slots[kind], strict=True)
            }
        if self._custom:
            found |= {f"optimizer/custom/{n}": variable for n, variable in enumerate(self._custom.variables)}
        if self.scales_loss:
            found |= {"loss_scale/steps": self.finite_updates, "loss_scale/scale": self.loss_scale}
        return found


class _CustomOptimizer:
    """A copy of the user's Keras optimiser, whose update can be scaled for each weight, or undone."""

    def __init__(self, config: Config, weights: Sequence[keras.Variable]) -> None:
        assert config.optimizer
        self._weights, self._optimizer = list(weights), custom.rebuild(config.optimizer)
        self._may_skip = config.accumulate > 1 or config.precision == "mixed_float16"
        # Under TensorFlow it would add up the replicas' gradients, which the step has done already.
        self._optimizer._all_reduce_sum_gradients = lambda pairs: pairs
        self._optimizer.build(self._weights)
        self.variables = self._optimizer.variables
        self._first_values = [variable.numpy() for variable in self.variables]

    def reset(self) -> None:
        for variable, value in zip(self.variables, self._first_values, strict=True):
            variable.assign(value)

    def update(
        self, gradients: Sequence[Tensor], factors: Sequence[float], learning_rate: Tensor, moves: Tensor
    ) -> None:
        # A Keras optimiser has one learning rate and cannot skip a step, so its result is corrected after it.
        scaled = [
            (one, factor, ops.copy(one.value))
            for one, factor in zip(self._weights, factors, strict=True)
            if factor != 1
        ]
        kept = [(one, ops.copy(one.value)) for one in (*self._weights, *self.variables) if self._may_skip]
        self._optimizer.learning_rate.assign(learning_rate)
        self._optimizer.apply(list(gradients), self._weights)
        for weight, factor, before in scaled:
            moved = before + factor * (weight.value - before)
            weight.assign(weight.constraint(moved) if weight.constraint else moved)
        for variable, before in kept:
            variable.assign(ops.where(moves, variable.value, before))


def adam(
    weight: keras.Variable,
    momentum: keras.Variable,
    velocity: keras.Variable,
    gradient: Tensor,
    step_size: Tensor,
    betas: tuple[Tensor, Tensor],
    epsilon: float,
) -> None:
    """Update one weight's moments, and then the weight. `step_size` includes the bias correction."""
    first = momentum.value + (gradient - momentum.value) * (1 - betas[0])
    second = velocity.value + (gradient * gradient - velocity.value) * (1 - betas[1])
    momentum.assign(first)
    velocity.assign(second)
    weight.assign(weight.value - first * step_size / (ops.sqrt(second) + epsilon))


def cosine_schedule(epoch: int, epochs: int, steps: int, ramp: float) -> np.ndarray:
    """Return the factor on the learning rate for each of an epoch's steps: it rises, then falls."""
    done = (epoch + (np.arange(steps) + 0.5) / steps) / epochs
    return np.where(done < ramp, done / (ramp or 1), (1 + np.cos(np.pi * (done - ramp) / (1 - ramp))) / 2)
