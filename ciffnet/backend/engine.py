"""What the rest of the package asks of an engine. `tensorflow/engine.py` and `jax/engine.py` provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, ClassVar, Protocol

import keras
import numpy as np
from joblib import cpu_count

from ciffnet.backend import devices, process
from ciffnet.backend.backbone_pass import BackbonePass
from ciffnet.backend.devices import Accelerator
from ciffnet.config import Config
from ciffnet.data.loading import Placed
from ciffnet.layers.base import Tensor
from ciffnet.models.builders import seeded
from tfrecords_tools._support.messages import logger

Variables = Sequence[keras.Variable]
Forward = Callable[..., Placed]  # It takes and gives arrays on the devices, and does not wait for them.

_MOST_LOADER_THREADS = 16
_BATCHES_BETWEEN_WAITS = 16


class CompiledStep(Protocol):
    def __call__(self, batch: Placed, learning_rate: np.ndarray, apply_update: np.ndarray) -> Tensor:
        """Start the step on all replicas, and return the sum of their losses without waiting for it."""

    def synchronize(self) -> None:
        """Leave the result of all steps so far in the variables. Call it before anything else uses them."""


class Engine(ABC):
    """One library's way to use the devices. Every config that it is given must have been resolved.

    Attributes:
        accelerators: This worker's GPUs or TPU cores. With none, the CPU does the work.
        replicas: How many devices share a batch, over all workers.
        local: The numbers of this worker's replicas.
        chief: Whether this worker is the one that writes.
    """

    name: ClassVar[str]

    def __init__(
        self, accelerators: list[Accelerator], replicas: int, local: range, chief: bool = True
    ) -> None:
        self.accelerators, self.replicas, self.local, self.chief = accelerators, replicas, local, chief
        self.workers = replicas // len(local)
        if accelerators:
            self.loader_threads = min(cpu_count(), _MOST_LOADER_THREADS)
            # Reading a result makes the host wait, after which the device waits for the host.
            self.batches_between_waits = _BATCHES_BETWEEN_WAITS
        else:
            self.loader_threads = min(max(cpu_count() // 2, 2), _MOST_LOADER_THREADS // 2)
            self.batches_between_waits = 1
            process.keep_large_buffers()

    # Devices

    def resolve(self, config: Config) -> Config:
        """Return the config with a value in the place of each `auto`."""
        return devices.resolve(config, self.accelerators)

    @property
    def device_names(self) -> list[str]:
        return [one.name for one in self.accelerators] or ["CPU"]

    @property
    @abstractmethod
    def arrangement(self) -> str:
        """A few words on the engine and its replicas, or "" if there is nothing to say."""

    def announce(self, config: Config) -> None:
        config = self.resolve(config)
        names = ", ".join(self.device_names) if self.accelerators else "the CPU, with no GPU"
        how = f" ({self.arrangement})" if self.arrangement else ""
        each = " each" if len(self.accelerators) > 1 else ""
        logger.info(
            f"Running on {names}{how}: {config.precision}, XLA {'on' if config.xla else 'off'}, "
            f"{config.memory_gb:g} GB of memory{each}."
        )

    def images_per_memory(self, images: int) -> int:
        """Return how many of a batch's images one device's memory holds. Logical CPUs all share the same."""
        return -(-images // (self.replicas if self.accelerators else self.workers))

    def exchange(self, value: int = 0) -> np.ndarray:
        """Wait for all workers, and return each one's value, the chief's first."""
        return np.array([value], np.int64)

    @abstractmethod
    def scope(self) -> AbstractContextManager[Any]:
        """Return the context in which to make variables. Under TensorFlow, it is the strategy's scope."""

    @contextmanager
    def building(self, precision: str = "float32", seed: int = 0) -> Iterator[None]:
        """Build layers in the engine's scope. The process keeps its own precision policy and random state."""
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(precision)
        try:
            with self.scope(), seeded(seed):
                yield
        finally:
            keras.config.set_dtype_policy(before)

    @abstractmethod
    def peak_device_gb(self) -> float:
        """Return the most memory that this process has held on its first accelerator."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    def lost_worker(self, error: Exception) -> str | None:
        """Return the library's reason, if this error means that another worker has gone."""
        return None

    # Batches

    @abstractmethod
    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        """Put one dict on the devices. Each local replica gets its rows of `split`, and all of `whole`."""

    @abstractmethod
    def fetch(self, result: Placed) -> Any:
        """Wait for a result, and return it in NumPy, with the rows of all workers' replicas."""

    @cached_property
    def inputs(self) -> Forward:
        """A compiled function from a loaded batch to its primaries' inputs.

        Any further arguments are dicts of arrays, which are added to those that the source loaded.
        """

        def primaries(batch: Mapping[str, Any], *more: Mapping[str, Tensor]) -> Tensor:
            loaded = dict(batch["primary"])
            for added in more:
                loaded |= added
            return self.model_inputs(loaded)

        return self.compile_forward(primaries, [], self.resolve(Config()))([])

    # Compiling

    @abstractmethod
    def compile_forward(
        self, function: Callable[..., Any], variables: Variables, config: Config
    ) -> Callable[[Variables], Forward]:
        """Compile a function that gives a row for each row of its input, and reads only `variables`.

        The result takes these variables, or those of another model of the same shape, and returns a function
        that uses their present values. So one compilation serves all such models.
        """

    @abstractmethod
    def compile_step(
        self, function: Callable[..., Tensor], variables: Variables, config: Config
    ) -> CompiledStep:
        """Compile one replica's training step, which reads and assigns only `variables`."""

    def with_xla(self, function: Callable[..., Any], variables: Variables) -> Callable[..., Any]:
        """Compile a part of a step with XLA, unless this engine compiles the whole step so."""
        return function

    @abstractmethod
    def backbone_pass(self, backbone: keras.Model, config: Config) -> BackbonePass: ...

    # Within a compiled function

    @abstractmethod
    def model_inputs(self, loaded: Mapping[str, Tensor]) -> Tensor:
        """Apply `augmentation.model_input` to each row of what a source loaded."""

    @abstractmethod
    def weight_gradients(
        self, function: Callable[[], tuple[Tensor, Any]], weights: Variables, variables: Variables
    ) -> tuple[Any, list[Tensor]]:
        """Return the function's second result, and the gradients of its first with respect to `weights`.

        `variables` are all that it reads or assigns.
        """

    @abstractmethod
    def gradient(self, function: Callable[[Any], Tensor], tensors: Any) -> Any:
        """Return the gradient of a function's sum, with respect to a nest of tensors."""

    @property
    def runs_replicas_apart(self) -> bool:
        """Whether each replica runs the step on its own rows, and so needs `all_gather` and `all_reduce`."""
        return False

    def all_gather(self, rows: Tensor) -> Tensor:
        """Join all replicas' rows. Gradients flow back to the replica that made each."""
        return rows

    def own_share(self, rows: Tensor) -> Tensor:
        """Take this replica's part of what `all_gather` would give."""
        return rows

    def all_reduce(self, gradients: list[Tensor]) -> list[Tensor]:
        """Add up all replicas' gradients."""
        return gradients

    def adam_kernel(self, config: Config) -> Callable[..., None] | None:
        """Return a single kernel that does what `optimizer.adam` does, if the engine needs one for speed."""
        return None
