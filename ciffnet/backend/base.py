"""What the rest of the package asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, ClassVar

import keras
import numpy as np
from joblib import cpu_count

from ciffnet.backend import allocator, devices
from ciffnet.backend.backbone_pass import BackbonePass
from ciffnet.backend.devices import Accelerator
from ciffnet.backend.step import Job, Step
from ciffnet.config import Config
from ciffnet.data.loader import Placed
from ciffnet.layers.base import Tensor
from tfrecords_tools._support.messages import logger

Pass = Callable[..., Placed]  # from placed arguments to a placed result, which it does not wait for
Compiled = Callable[[Sequence[keras.Variable]], Pass]

_MOST_LOADER_THREADS = 16
_BATCHES_BETWEEN_WAITS = 16


class Engine(ABC):
    """One library's way to use the devices.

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
            allocator.keep_large_buffers()

    # Devices

    def resolve(self, config: Config) -> Config:
        return devices.resolve(config, self.accelerators)

    @property
    def device_names(self) -> list[str]:
        return [one.name for one in self.accelerators] or ["CPU"]

    @property
    @abstractmethod
    def arrangement(self) -> str:
        """Words on the engine and its replicas, or "" if there is nothing to remark."""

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
        """How many of a batch's images one device's memory holds. Logical CPUs all share the same."""
        return -(-images // (self.replicas if self.accelerators else self.workers))

    def exchange(self, value: int = 0) -> np.ndarray:
        """Wait for all workers, and return each one's value, the chief's first."""
        return np.array([value], np.int64)

    @abstractmethod
    def scope(self) -> AbstractContextManager[Any]:
        """In which to make the variables that passes and steps will use."""

    @contextmanager
    def building(self, precision: str = "float32") -> Iterator[None]:
        """Build layers in the engine's scope under a precision policy, and then restore the process's own."""
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(precision)
        try:
            with self.scope():
                yield
        finally:
            keras.config.set_dtype_policy(before)

    @abstractmethod
    def peak_device_gb(self) -> float:
        """The most memory that this process has held on its first accelerator, which it must have."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    def lost_worker(self, error: Exception) -> str | None:
        """The library's reason, if this error means that another worker has gone."""
        return None

    # Batches

    @abstractmethod
    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        """One dictionary on the devices. Each local replica gets its rows of `split`, and all of `whole`."""

    @abstractmethod
    def fetch(self, result: Placed) -> Any:
        """Wait for a pass's result, and return it in NumPy, with the rows of all workers' replicas."""

    # Passes

    @abstractmethod
    def model_inputs(self, loaded: Mapping[str, Tensor]) -> Tensor:
        """Within a pass or step: `model_input` of each row of what a source loaded."""

    @cached_property
    def inputs(self) -> Pass:
        """A pass from a loaded batch to its primaries' inputs. Further arguments join what was loaded."""

        def primaries(batch: Mapping[str, Any], *more: Mapping[str, Tensor]) -> Tensor:
            loaded = dict(batch["primary"])
            for added in more:
                loaded |= added
            return self.model_inputs(loaded)

        return self.compile(primaries, [], self.resolve(Config()))([])

    @abstractmethod
    def compile(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable], config: Config
    ) -> Compiled:
        """Compile a function that gives a row for each row of its input, and reads only `variables`.

        Call the result with these variables, or with those of a twin of their model, for a pass that has
        their present values. No twin compiles anything again. The config must be resolved.
        """

    @abstractmethod
    def gradient(self, function: Callable[[Any], Tensor], tensors: Any) -> Any:
        """Within a pass: the gradient of a function's sum, with respect to a nest of tensors."""

    @abstractmethod
    def backbone_pass(self, backbone: keras.Model, config: Config) -> BackbonePass: ...

    @abstractmethod
    def step(self, job: Job) -> Step: ...
