"""The engine's interface, on JAX."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
import numpy as np

from ciffnet.backend.base import Compiled, Engine
from ciffnet.backend.jax import devices, passes
from ciffnet.backend.jax.backbone_pass import JaxPass
from ciffnet.backend.jax.batches import Layout
from ciffnet.backend.jax.step import JaxStep
from ciffnet.backend.step import Job
from ciffnet.config import Config
from ciffnet.data.loader import Placed
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.messages import warn


class JaxEngine(Engine):
    """Keras's variables stay on the host. Passes and steps put packed copies of them on the devices."""

    name = "jax"

    def __init__(self, cpu_replicas: int, many_workers: bool) -> None:
        if many_workers:
            raise InputError(
                "TF_CONFIG names several workers, and the JAX engine uses the devices of one machine. Unset "
                "TF_CONFIG and give each machine its own --fold, or set KERAS_BACKEND=tensorflow."
            )
        devices.keep_compiled_steps()
        self.devices = devices.find_devices(cpu_replicas)
        accelerators = [devices.describe(one) for one in self.devices if one.platform != "cpu"]
        if not accelerators and cpu_replicas == 1:
            for warning in devices.warnings_on_cpu():
                warn(warning)
        self._layout = Layout(self.devices)
        super().__init__(accelerators, len(self.devices), range(len(self.devices)))

    def resolve(self, config: Config) -> Config:
        return super().resolve(config).model_copy(update={"xla": True})  # JAX has no other way to run.

    @property
    def arrangement(self) -> str:
        return f"JAX with {self.replicas} replicas" if self.replicas > 1 else "JAX"

    def scope(self) -> AbstractContextManager[Any]:
        """On an accelerator, each shape's initialiser would take a good part of a second to compile."""
        return jax.default_device(devices.host_device())

    def peak_device_gb(self) -> float:
        return float((self.devices[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan) / 1e9)

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)  # JAX has one type for all of XLA's errors.

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        return self._layout.put(split, whole)

    def fetch(self, result: Placed) -> Any:
        return jax.device_get(result)

    def model_inputs(self, loaded: Mapping[str, jax.Array]) -> jax.Array:
        return passes.model_inputs(loaded)

    def compile(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable], config: Config
    ) -> Compiled:
        return passes.Forward(function, variables, config, self._layout)

    def gradient(self, function: Callable[[Any], jax.Array], tensors: Any) -> Any:
        return passes.gradient(function, tensors)

    def backbone_pass(self, backbone: keras.Model, config: Config) -> JaxPass:
        return JaxPass(backbone, not self.accelerators, self.replicas)

    def step(self, job: Job) -> JaxStep:
        with self.scope():
            return JaxStep(job, self._layout)


start = JaxEngine
