"""The JAX engine: one mesh of GPUs, TPU cores or CPUs on one machine, with whole steps compiled.

A placed value is a nest of arrays, each split over the devices or whole on all of them. A step is written for
the whole batch, and XLA works out the exchanges. So on several devices, BatchNorm still sees all of it.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ciffnet.backend.backbone_pass import GivenValues
from ciffnet.backend.engine import Engine, Forward, Variables
from ciffnet.backend.jax import devices
from ciffnet.backend.jax.backbone_pass import JaxPass
from ciffnet.config import Config
from ciffnet.data.augmentation import model_input
from ciffnet.data.loading import Placed
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.messages import warn


class JaxEngine(Engine):
    """Keras's variables stay on the host. Compiled functions get copies of their values on the devices."""

    name = "jax"

    def __init__(self, cpu_replicas: int, many_workers: bool) -> None:
        if many_workers:
            raise InputError(
                "TF_CONFIG names several workers, and the JAX engine uses the devices of one machine. Unset "
                "TF_CONFIG and give each machine its own --fold, or set KERAS_BACKEND=tensorflow."
            )
        self.devices = devices.find_devices(cpu_replicas)
        accelerators = [devices.describe(one) for one in self.devices if one.platform != "cpu"]
        if not accelerators and cpu_replicas == 1:
            warn(*devices.warnings_on_cpu())
        mesh = Mesh(np.array(self.devices), ("batch",))
        self.split = NamedSharding(mesh, PartitionSpec("batch"))
        self.whole = NamedSharding(mesh, PartitionSpec())
        super().__init__(accelerators, len(self.devices), range(len(self.devices)))

    def resolve(self, config: Config) -> Config:
        return super().resolve(config).model_copy(update={"xla": True})  # JAX has no other way to run.

    @property
    def arrangement(self) -> str:
        return f"JAX with {self.replicas} replicas" if self.replicas > 1 else "JAX"

    def scope(self) -> AbstractContextManager[Any]:
        """Make variables on the host. On an accelerator, each shape's initialiser is slow to compile."""
        return jax.default_device(devices.host_device())

    def peak_device_gb(self) -> float:
        return float((self.devices[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan) / 1e9)

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)  # JAX has one type for all of XLA's errors.

    # Batches

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        return jax.device_put(dict(split), self.split) | jax.device_put(dict(whole), self.whole)

    def fetch(self, result: Placed) -> Any:
        return jax.device_get(result)

    def copies(self, variables: Variables) -> list[jax.Array]:
        """Put a copy of each variable's value on all devices."""
        return jax.device_put([np.array(variable.value) for variable in variables], self.whole)

    # Compiling

    def compile_step(
        self, function: Callable[..., jax.Array], variables: Variables, config: Config
    ) -> "_Step":
        return _Step(self, function, variables, config)

    def compile_forward(
        self, function: Callable[..., Any], variables: Variables, config: Config
    ) -> Callable[[Variables], Forward]:
        @partial(jax.jit, out_shardings=self.split)
        def forward(values: list[jax.Array], *arguments: Any) -> Any:
            with GivenValues(variables, values), _matmul_precision(config):
                return function(*arguments)

        return lambda own: partial(forward, self.copies(own))

    def backbone_pass(self, backbone: keras.Model, config: Config) -> JaxPass:
        return JaxPass(backbone, not self.accelerators, self.replicas)

    # Within a compiled function

    def model_inputs(self, loaded: Mapping[str, jax.Array]) -> jax.Array:
        # Without the barrier, XLA may repeat the warp in each operation that reads its result.
        return jax.lax.optimization_barrier(jax.vmap(model_input)(loaded))

    def weight_gradients(
        self, function: Callable[[], tuple[jax.Array, Any]], weights: Variables, variables: Variables
    ) -> tuple[Any, list[jax.Array]]:
        values = {id(variable): variable.value for variable in variables}

        def of_weights(given: list[jax.Array]) -> tuple[jax.Array, Any]:
            own = values | dict(zip(map(id, weights), given, strict=True))
            with GivenValues(variables, [own[id(variable)] for variable in variables]) as scope:
                target, result = function()
            return target, (result, scope.changes())

        gradients, (result, changes) = jax.grad(of_weights, has_aux=True)([one.value for one in weights])
        for number, value in changes.items():
            variables[number].assign(value)
        # Without the barrier, XLA may compute a gradient anew for each array that the update writes.
        return result, jax.lax.optimization_barrier(gradients)

    def gradient(self, function: Callable[[Any], jax.Array], tensors: Any) -> Any:
        return jax.grad(lambda given: function(given).sum())(tensors)


class _Step:
    """A pure function of the variables' values, which stay on the devices from one batch to the next."""

    def __init__(
        self, engine: JaxEngine, function: Callable[..., jax.Array], variables: Variables, config: Config
    ) -> None:
        self._engine, self._variables = engine, variables
        self._values: list[jax.Array] | None = None  # None while the variables hold them

        def step(values: list[jax.Array], *arguments: Any) -> tuple[list[jax.Array], jax.Array]:
            with GivenValues(variables, values) as scope, _matmul_precision(config):
                loss = function(*arguments)
            return list(map(scope.get_current_value, variables)), loss

        self._compiled = jax.jit(step, donate_argnums=0, out_shardings=engine.whole)

    def __call__(self, batch: Placed, learning_rate: np.ndarray, apply_update: np.ndarray) -> jax.Array:
        values, self._values = self._values or self._engine.copies(self._variables), None
        self._values, loss = self._compiled(values, batch, learning_rate, apply_update)
        return loss

    def synchronize(self) -> None:
        values, self._values = self._values, None
        with self._engine.scope():
            for variable, value in zip(self._variables, jax.device_get(values or []), strict=False):
                variable.assign(jax.device_put(value))


def _matmul_precision(config: Config) -> AbstractContextManager[Any]:
    """Left alone, a TPU multiplies float32 matrices in bfloat16, and a recent GPU in 19 bits."""
    return jax.default_matmul_precision("float32") if config.precision == "float32" else nullcontext()


start = JaxEngine
