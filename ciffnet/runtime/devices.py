"""What the machine has, and the settings that follow from it."""

import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ciffnet.config import Config

# Control groups, of version 2 and 1, bound a container's memory below the machine's.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_TENSOR_CORES = (7, 0)  # the compute capability from which float16 is faster than float32


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    free_gb: float


def find_gpus() -> list[Gpu]:
    """The GPUs that TensorFlow can use. Each takes memory as it needs it, so that folds can share a card."""
    import tensorflow as tf

    cards = tf.config.get_visible_devices("GPU")
    if not cards:
        return []
    for card in cards:
        with suppress(RuntimeError, ValueError):  # the caller's program has already set the card up
            tf.config.experimental.set_memory_growth(card, True)
    with tf.compat.v1.Session() as session:  # nothing else in the public API tells a device's memory
        free = min(one.memory_limit_bytes for one in session.list_devices() if one.device_type == "GPU")
    details = map(tf.config.experimental.get_device_details, cards)
    return [
        Gpu(d.get("device_name", "GPU"), d.get("compute_capability", (0, 0)), free / 1e9) for d in details
    ]


def unusable_gpu_warning() -> str | None:
    """For a machine on which TensorFlow found no GPU: whether its driver lists one, and the cure."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    listed = subprocess.run([program, "--list-gpus"], capture_output=True, text=True).stdout
    if not listed.startswith("GPU"):
        return None
    return (
        f"Warning: this machine has {listed.splitlines()[0].partition(' (UUID')[0]}, but TensorFlow cannot "
        "use it, so the CPU does the work. Install its CUDA libraries with pip install '.[gpu]', and check "
        "that CUDA_VISIBLE_DEVICES does not hide it. On Windows, TensorFlow needs WSL2 to use a GPU."
    )


def free_host_gb() -> float:
    """The memory that this process could come to hold, with what it holds already."""
    room = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in map(Path, _MEMORY_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdecimal():
            room.append(int(limit))
    return min(room) / 1e9


def resolve(config: Config, gpus: Sequence[Gpu]) -> Config:
    """The config with a value in the place of each `auto`."""
    half = bool(gpus) and min(gpu.capability for gpu in gpus) >= _TENSOR_CORES
    chosen = {
        "precision": "mixed_float16" if half else "float32",
        "xla": bool(gpus),
        "memory_gb": round(min(gpu.free_gb for gpu in gpus) if gpus else free_host_gb(), 1),
    }
    return config.model_copy(update={key: v for key, v in chosen.items() if getattr(config, key) == "auto"})


def describe(config: Config, gpus: Sequence[Gpu], replicas: int, workers: int) -> str:
    """One line on the devices, for a resolved config."""
    names = ", ".join(gpu.name for gpu in gpus) if gpus else "the CPU, with no GPU"
    strategy = f" ({'MultiWorker' * (workers > 1)}MirroredStrategy with {replicas} replicas)" * (replicas > 1)
    return (
        f"Running on {names}{strategy}: {config.precision}, XLA {'on' if config.xla else 'off'}, "
        f"{config.memory_gb:g} GB of memory{' each' * (len(gpus) > 1)}."
    )
