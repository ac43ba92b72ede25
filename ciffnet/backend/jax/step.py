"""The step as one compiled function of packed state, which stays on the devices from batch to batch."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import keras
import numpy as np

from ciffnet.backend import update
from ciffnet.backend.jax.batches import Layout
from ciffnet.backend.jax.devices import host_device
from ciffnet.backend.jax.packing import Packed, Packing
from ciffnet.backend.jax.passes import products_of
from ciffnet.backend.stateless import GivenValues
from ciffnet.backend.step import Job, Step, Tensors
from ciffnet.data.loader import Placed


class State(NamedTuple):
    """All that a step changes. Each call donates its arrays to the next."""

    groups: list[dict[str, jax.Array]]  # for each treatment, a flat array of each kind of cell
    counters: dict[str, jax.Array]
    others: Packed  # statistics, seeds, and the weights that do not learn


@dataclass
class Cell:
    """Stands in for a variable in `update`."""

    value: jax.Array

    def assign(self, value: jax.Array) -> None:
        self.value = value


class Members:
    """The variables of all the weights that have one treatment, by kind. Weights are always float32."""

    def __init__(self, cells: list[dict[str, keras.Variable]]) -> None:
        self.by_kind = {kind: [one[kind] for one in cells] for kind in cells[0]}
        self.weights = self.by_kind["weight"]
        self._packing = Packing(self.weights)

    def read(self) -> dict[str, np.ndarray]:
        return {kind: self._packing.read(own)["float32"] for kind, own in self.by_kind.items()}

    def write(self, arrays: dict[str, jax.Array]) -> None:
        for kind, own in self.by_kind.items():
            self._packing.write(own, {"float32": arrays[kind]})

    def apart(self, flat: jax.Array) -> list[jax.Array]:
        return self._packing.unpack({"float32": flat})

    def together(self, values: list[jax.Array]) -> jax.Array:
        return self._packing.pack(values)["float32"]


class JaxStep(Step):
    """It is written for the whole batch. So on several devices, BatchNorm still sees all of it."""

    def __init__(self, job: Job, layout: Layout) -> None:
        super().__init__(job)
        alike = defaultdict(list)
        for cells, treatment in zip(self.cells, self.treatments, strict=True):
            alike[treatment].append(cells)
        self._groups = {treatment: Members(cells) for treatment, cells in alike.items()}
        self._layout, self._others = layout, Packing(self.others)
        self._state: State | None = None  # None while the variables hold it
        self._compiled = jax.jit(self._step, donate_argnums=0, out_shardings=layout.whole)

    def __call__(self, batch: Placed, constants: Placed, rate: float, due: bool = True) -> jax.Array:
        state, self._state = self._state or self._read(), None
        self._state, loss = self._compiled(state, batch | constants, np.float32(rate), np.bool_(due))
        return loss

    def settle(self) -> None:
        state, self._state = self._state, None
        if state is None:
            return
        with jax.default_device(host_device()):
            for members, arrays in zip(self._groups.values(), state.groups, strict=True):
                members.write(arrays)
            for name, value in jax.device_get(state.counters).items():
                self.optimizer.counters[name].assign(value)
            self._others.write(self.others, state.others)

    def _read(self) -> State:
        groups = [members.read() for members in self._groups.values()]
        counters = {name: np.array(variable.value) for name, variable in self.optimizer.counters.items()}
        state = State(groups, counters, self._others.read(self.others))
        return jax.device_put(state, self._layout.whole)

    def _step(self, state: State, batch: Tensors, rate: jax.Array, due: jax.Array) -> tuple[State, jax.Array]:
        self.compilations += 1
        members, objective = list(self._groups.values()), self.job.objective
        counters = {name: Cell(value) for name, value in state.counters.items()}
        variables = [*self.others, *(weight for own in members for weight in own.weights)]

        def scaled_loss(weights: list[list[jax.Array]]) -> tuple[jax.Array, Any]:
            values = [*self._others.unpack(state.others), *(value for own in weights for value in own)]
            with GivenValues(variables, values) as scope, products_of(self.job.config):
                loss = objective.loss(batch, objective.encode(batch))
            others = self._others.pack(list(map(scope.get_current_value, self.others)))
            return update.scaled(loss, counters), (loss, others)

        weights = [own.apart(arrays["weight"]) for own, arrays in zip(members, state.groups, strict=True)]
        gradients, (loss, others) = jax.grad(scaled_loss, has_aux=True)(weights)
        # Without the barrier, XLA may join the gradients anew for each array that the update writes.
        flat = jax.lax.optimization_barrier(list(map(Members.together, members, gradients)))
        cells = [{kind: Cell(array) for kind, array in arrays.items()} for arrays in state.groups]
        groups = list(map(update.Group, cells, flat, self._groups))
        update.update(groups, counters, rate, due, self.job.config.weight_average)
        return State(list(map(_values, cells)), _values(counters), others), loss


def _values(cells: dict[str, Cell]) -> dict[str, jax.Array]:
    return {name: cell.value for name, cell in cells.items()}
