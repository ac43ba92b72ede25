"""The devices and workers that a job runs on."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ciffnet.config import Config
from ciffnet.runtime import devices, process
from ciffnet_support.errors import InputError
from ciffnet_support.terminal import note

if TYPE_CHECKING:
    from ciffnet.runtime.backbones import BackboneCalls


def role() -> tuple[bool, int]:
    """Whether this process is the one that writes, and how many workers there are, from TF_CONFIG."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config:
            return True, 1
        jobs, task = config["cluster"], config["task"]
        jobs[task["type"]][int(task["index"])]
        chief = task["type"] == ("chief" if "chief" in jobs else "worker") and int(task["index"]) == 0
        return chief, len(jobs.get("chief", [])) + len(jobs.get("worker", []))
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"TF_CONFIG needs JSON with a `cluster` and this process's `task` in it: {error!r}"
        ) from None


class Cluster:
    """A MirroredStrategy over the local GPUs or CPUs, or a MultiWorkerMirroredStrategy from TF_CONFIG."""

    def __init__(self, cpu_replicas: int, many_workers: bool) -> None:
        process.start()
        import tensorflow as tf

        self.chief, self.workers = role() if many_workers else (True, 1)
        self.gpus = devices.find_gpus() if cpu_replicas == 1 else []
        if self.workers > 1:
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy()
        elif cpu_replicas > 1:
            try:
                cpu = tf.config.list_physical_devices("CPU")[0]
                if len(tf.config.get_logical_device_configuration(cpu) or []) < cpu_replicas:
                    tf.config.set_logical_device_configuration(
                        cpu, [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
                    )
            except RuntimeError:
                raise InputError(
                    "cpu_replicas must be set before this process first uses TensorFlow."
                ) from None
            self.strategy = tf.distribute.MirroredStrategy([f"CPU:{n}" for n in range(cpu_replicas)])
        else:
            gpus = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
            self.strategy = tf.distribute.MirroredStrategy(gpus or ["CPU:0"])
        self.replicas: int = self.strategy.num_replicas_in_sync
        self.local: list[int] = []  # the numbers of this worker's replicas
        self.strategy.experimental_distribute_values_from_function(
            lambda context: self.local.append(context.replica_id_in_sync_group)
        )
        self._gather = tf.function(
            lambda x: self.strategy.gather(self.run(tf.identity, [x] * len(self.local)), 0)
        )

    def resolve(self, config: Config) -> Config:
        return devices.resolve(config, self.gpus)

    def announce(self, config: Config) -> None:
        note(devices.describe(self.resolve(config), self.gpus, self.replicas, self.workers))
        if not self.gpus and config.cpu_replicas == 1 and (warning := devices.unusable_gpu_warning()):
            note(warning)

    def backbone_calls(self, config: Config) -> "BackboneCalls":
        from ciffnet.runtime.backbones import BackboneCalls

        return BackboneCalls(self.resolve(config), on_cpu=not self.gpus)

    def share(self, images: int) -> int:
        """How many of a batch's images one device's memory holds. Logical CPUs all share the same."""
        return -(-images // (self.replicas if self.gpus else self.workers))

    def run(self, step: Callable[[Any], Any], shards: Sequence[Any]) -> Any:
        """Run `step` on each of this worker's replicas, with its shard."""
        spread = self.strategy.experimental_distribute_values_from_function(
            lambda context: shards[self.local.index(context.replica_id_in_sync_group)]
        )
        return self.strategy.run(step, (spread,))

    def exchange(self, value: int = 0) -> np.ndarray:
        """Wait for all workers, and return each replica's value, the chief's first."""
        mine = np.array([value], np.int64)
        return mine if self.workers == 1 else np.asarray(self._gather(mine))


@cache
def cluster(cpu_replicas: int = 1, many_workers: bool = False) -> Cluster:
    """TensorFlow lets a process set up its devices once."""
    return Cluster(cpu_replicas, many_workers)
