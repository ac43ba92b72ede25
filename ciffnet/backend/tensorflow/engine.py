"""The TensorFlow engine: a MirroredStrategy, or a MultiWorkerMirroredStrategy if TF_CONFIG names workers.

A placed value is a list with a nest of tensors for each of this worker's replicas.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ciffnet.backend.backbone_pass import GivenValues
from ciffnet.backend.devices import worker_role
from ciffnet.backend.engine import Engine, Forward, Variables
from ciffnet.backend.tensorflow import devices, kernels
from ciffnet.backend.tensorflow.backbone_pass import TensorFlowPass, is_being_compiled
from ciffnet.config import Config
from ciffnet.data.augmentation import model_input, only_casts
from ciffnet.data.loading import Placed
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.messages import warn


def make_strategy(cpu_replicas: int, many_workers: bool) -> tf.distribute.Strategy:
    """Mirror the variables over all workers' devices, all GPUs, or this many logical CPUs."""
    if many_workers:
        try:
            return tf.distribute.MultiWorkerMirroredStrategy()
        except RuntimeError:
            raise InputError(
                "Several workers must join before this process first uses TensorFlow. Give your own parts as "
                "a .keras file or by their classes' names, and not as objects."
            ) from None
    if cpu_replicas > 1:
        return tf.distribute.MirroredStrategy(devices.logical_cpus(cpu_replicas))
    return tf.distribute.MirroredStrategy(
        [gpu.name for gpu in tf.config.list_logical_devices("GPU")] or ["CPU:0"]
    )


class TensorFlowEngine(Engine):
    """Each replica finds the gradients of its own rows, all add them up, and each makes the same update."""

    name = "tensorflow"

    def __init__(self, cpu_replicas: int, many_workers: bool) -> None:
        gpus = devices.find_gpus() if cpu_replicas == 1 else []
        if not gpus and cpu_replicas == 1:
            warn(*devices.warnings_on_cpu())
        self.strategy = make_strategy(cpu_replicas, many_workers)
        numbers: list[int] = []
        self.strategy.experimental_distribute_values_from_function(
            lambda context: numbers.append(context.replica_id_in_sync_group)
        )
        local, chief = range(min(numbers), max(numbers) + 1), worker_role()[0] if many_workers else True
        super().__init__(gpus, self.strategy.num_replicas_in_sync, local, chief)
        self._from_all_workers = tf.function(self._gather, autograph=False, reduce_retracing=True)

    @property
    def arrangement(self) -> str:
        name = "MultiWorkerMirroredStrategy" if self.workers > 1 else "MirroredStrategy"
        return f"{name} with {self.replicas} replicas" if self.replicas > 1 else ""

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

    # Batches

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        def on_replica(number: int, device: str) -> Any:
            def own_rows(array: np.ndarray) -> np.ndarray:
                each = len(array) // len(self.local)
                return array[number * each : (number + 1) * each]

            with tf.device(device):  # A constant is made on the host, and its identity on the device.
                arrays = {**tf.nest.map_structure(own_rows, split), **whole}
                return tf.nest.map_structure(lambda array: tf.identity(tf.constant(array)), arrays)

        return [on_replica(*pair) for pair in enumerate(self.strategy.extended.worker_devices)]

    def fetch(self, result: Placed) -> Any:
        if self.workers > 1:
            result = [self._from_all_workers(result)]
        return tf.nest.map_structure(lambda *parts: np.concatenate([one.numpy() for one in parts]), *result)

    def _gather(self, result: Placed) -> Any:
        spread = self.run(lambda own: tf.nest.map_structure(tf.identity, own), result)
        return tf.nest.map_structure(lambda one: self.strategy.gather(one, 0), spread)

    # Compiling

    def run(self, function: Callable[..., Any], *placed: Placed) -> Any:
        """Within a `tf.function`, call `function` on each replica with its part of each argument."""
        arguments = self.strategy.experimental_distribute_values_from_function(
            lambda context: tuple(one[context.replica_id_in_sync_group - self.local.start] for one in placed)
        )
        return self.strategy.run(tf.autograph.experimental.do_not_convert(function), arguments)

    def compile_step(
        self, function: Callable[..., tf.Tensor], variables: Variables, config: Config
    ) -> "_Step":
        def on_all_replicas(batch: Placed, learning_rate: tf.Tensor, apply_update: tf.Tensor) -> tf.Tensor:
            # `strategy.reduce` would copy the loss to the host, which would then wait for every batch.
            totals = self.run(
                lambda own: self.all_reduce([function(own, learning_rate, apply_update)])[0], batch
            )
            return self.strategy.experimental_local_results(totals)[0]

        return _Step(_in_precision(_graph(on_all_replicas), config))

    def compile_forward(
        self, function: Callable[..., Any], variables: Variables, config: Config
    ) -> Callable[[Variables], Forward]:
        pure = _as_pure_function(function, variables, xla=config.xla is True)
        graphs: dict[tuple[int, ...], Forward] = {}  # For each model, a small graph that reads its variables.

        def with_variables(own: Variables) -> Forward:
            def on_all_replicas(*placed: Placed) -> Placed:
                return list(
                    self.strategy.experimental_local_results(self.run(lambda *x: pure(own, *x), *placed))
                )

            return graphs.setdefault(tuple(map(id, own)), _in_precision(_graph(on_all_replicas), config))

        return with_variables

    def with_xla(self, function: Callable[..., Any], variables: Variables) -> Callable[..., Any]:
        return partial(_as_pure_function(function, variables, xla=True), variables)

    def backbone_pass(self, backbone: keras.Model, config: Config) -> TensorFlowPass:
        return TensorFlowPass(backbone, not self.accelerators, config.xla is True, self)

    # Within a compiled function

    def model_inputs(self, loaded: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if only_casts(loaded):
            return tf.cast(loaded["stored"], tf.float32)
        if not self.accelerators and not is_being_compiled():
            # One image stays in the processor's cache, and no other batch size compiles anything again.
            return tf.map_fn(_one_input, loaded, fn_output_signature=tf.float32)
        return _all_inputs(loaded)

    def weight_gradients(
        self, function: Callable[[], tuple[tf.Tensor, Any]], weights: Variables, variables: Variables
    ) -> tuple[Any, list[tf.Tensor]]:
        values = [weight.value for weight in weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            target, result = function()
        return result, [
            tf.zeros(value.shape) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, value in zip(tape.gradient(target, values), values, strict=True)
        ]

    def gradient(self, function: Callable[[Any], tf.Tensor], tensors: Any) -> Any:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensors)
            result = function(tensors)
        return tape.gradient(result, tensors, unconnected_gradients="zero")

    @property
    def runs_replicas_apart(self) -> bool:
        return self.replicas > 1

    def all_gather(self, rows: tf.Tensor) -> tf.Tensor:
        if self.replicas == 1:
            return rows
        # A gather needs a device, which an input lacks until it has passed through an operation.
        whole = tf.distribute.get_replica_context().all_gather(tf.identity(rows), axis=0)
        return tf.ensure_shape(whole, (rows.shape[0] and rows.shape[0] * self.replicas, *rows.shape[1:]))

    def own_share(self, rows: tf.Tensor) -> tf.Tensor:
        if self.replicas == 1:
            return rows
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.gather(tf.stack(tf.split(rows, self.replicas)), own)

    def all_reduce(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        return (
            tf.distribute.get_replica_context().all_reduce("SUM", gradients)
            if self.replicas > 1
            else gradients
        )

    def adam_kernel(self, config: Config) -> Callable[..., None] | None:
        return None if config.xla else kernels.adam


class _Step:
    """TensorFlow's step assigns to the variables themselves, so there is nothing to synchronize."""

    def __init__(self, graph: Callable[..., tf.Tensor]) -> None:
        self._run = graph

    def __call__(self, batch: Placed, learning_rate: np.ndarray, apply_update: np.ndarray) -> tf.Tensor:
        return self._run(batch, learning_rate, apply_update)

    def synchronize(self) -> None:
        pass


def _graph(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Make a `tf.function`. Without `partial`, all closures of one `def` would count as its retraces."""
    return tf.function(partial(function), autograph=False, **options)


def _in_precision(graph: Callable[..., Any], config: Config) -> Callable[..., Any]:
    """From Ampere on, a GPU multiplies float32 in 19 bits, unless a switch of the whole process is off."""

    def call(*arguments: Any) -> Any:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            return graph(*arguments)
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    return call if config.precision == "float32" else graph


def _as_pure_function(function: Callable[..., Any], variables: Variables, xla: bool) -> Callable[..., Any]:
    """Trace a function with its variables' values as arguments. The result takes the variables first.

    The trace holds no variable, so it also serves another model of the same shape, and any replica's copy.
    """

    def pure(values: list[tf.Tensor], *arguments: Any) -> tuple[Any, dict[int, tf.Tensor]]:
        with GivenValues(variables, values) as scope:
            result = function(*arguments)
        return result, scope.changes()

    traced = _graph(pure, jit_compile=xla)

    def call(own: Variables, *arguments: Any) -> Any:
        result, changes = traced([tf.convert_to_tensor(one.value) for one in own], *arguments)
        for number, value in changes.items():
            own[number].assign(value)
        return result

    return call


_one_input = tf.function(model_input, jit_compile=True, autograph=False)


@tf.function(jit_compile=True, autograph=False)
def _all_inputs(loaded: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return tf.vectorized_map(model_input, loaded, fallback_to_while_loop=False)


start = TensorFlowEngine
