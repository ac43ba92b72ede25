"""The engine's interface, on TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ciffnet.backend.base import Compiled, Engine
from ciffnet.backend.devices import worker_role
from ciffnet.backend.step import Job
from ciffnet.backend.tensorflow import devices, passes
from ciffnet.backend.tensorflow.backbone_pass import TensorFlowPass
from ciffnet.backend.tensorflow.batches import Replicas
from ciffnet.backend.tensorflow.step import TensorFlowStep
from ciffnet.config import Config
from ciffnet.data.loader import Placed
from tfrecords_tools._support.messages import warn


class TensorFlowEngine(Engine):
    """A MirroredStrategy over the local GPUs or CPUs, or a MultiWorkerMirroredStrategy from TF_CONFIG."""

    name = "tensorflow"

    def __init__(self, cpu_replicas: int, many_workers: bool) -> None:
        gpus = devices.find_gpus() if cpu_replicas == 1 else []
        if not gpus and cpu_replicas == 1:
            for warning in devices.warnings_on_cpu():
                warn(warning)
        self.strategy = devices.make_strategy(cpu_replicas, many_workers)
        self._replicas = Replicas(self.strategy)
        chief = worker_role()[0] if many_workers else True
        super().__init__(gpus, self.strategy.num_replicas_in_sync, self._replicas.local, chief)

    @property
    def arrangement(self) -> str:
        strategy = "MultiWorkerMirroredStrategy" if self.workers > 1 else "MirroredStrategy"
        return f"{strategy} with {self.replicas} replicas" if self.replicas > 1 else ""

    def exchange(self, value: int = 0) -> np.ndarray:
        own = super().exchange(value)
        return np.asarray(self.fetch(self.put({}, {"value": own}))["value"]) if self.workers > 1 else own

    def scope(self) -> AbstractContextManager[Any]:
        return self.strategy.scope()

    def peak_device_gb(self) -> float:
        return float(tf.config.experimental.get_memory_info("GPU:0")["peak"] / 1e9)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def lost_worker(self, error: Exception) -> str | None:
        if self.workers == 1 or not isinstance(error, tf.errors.OpError):
            return None
        return f"{type(error).__name__}: {error.message.strip().splitlines()[0][:200]}"

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        return self._replicas.put(split, whole)

    def fetch(self, result: Placed) -> Any:
        return self._replicas.fetch(result)

    def model_inputs(self, loaded: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return passes.model_inputs(loaded, on_cpu=not self.accelerators)

    def compile(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable], config: Config
    ) -> Compiled:
        return passes.Forward(self._replicas, passes.Pure(function, variables, config.xla is True))

    def gradient(self, function: Callable[[Any], tf.Tensor], tensors: Any) -> Any:
        return passes.gradient(function, tensors)

    def backbone_pass(self, backbone: keras.Model, config: Config) -> TensorFlowPass:
        return TensorFlowPass(backbone, on_cpu=not self.accelerators, xla=config.xla is True)

    def step(self, job: Job) -> TensorFlowStep:
        with self.scope():
            return TensorFlowStep(job, self._replicas)


start = TensorFlowEngine
