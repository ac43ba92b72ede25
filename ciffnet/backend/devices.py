"""The machine's devices and memory, and the values of the `auto` settings that follow from them."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from ciffnet.config import Config
from tfrecords_tools._support.errors import InputError

# Control groups, of version 2 and 1, bound a container's memory below the machine's.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The compute capabilities from which an NVIDIA card has tensor cores for these types: Volta and Ampere.
_FLOAT16_FROM, _BFLOAT16_FROM = (7, 0), (8, 0)
_TPU_VARIABLES = ("TPU_ACCELERATOR_TYPE", "TPU_NAME", "ISTPUVM")  # set by Google Cloud, Colab or Kaggle


class Accelerator(NamedTuple):
    name: str
    capability: tuple[int, int]  # an NVIDIA card's compute capability, or else (0, 0)
    free_gb: float
    kind: Literal["gpu", "tpu"] = "gpu"


def nvidia_card() -> str | None:
    """Name the first card that NVIDIA's driver lists, whether or not an engine can use it."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    listed = subprocess.run([program, "--list-gpus"], capture_output=True, text=True).stdout
    return listed.splitlines()[0].partition(" (UUID")[0] if listed.startswith("GPU") else None


def has_tpu() -> bool:
    return any(os.environ.get(name) for name in _TPU_VARIABLES)


def free_host_gb() -> float:
    """Return the memory that this process could use, including what it uses already."""
    room = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in map(Path, _MEMORY_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdecimal():
            room.append(int(limit))
    return min(room) / 1e9


def fastest_precision(accelerators: Sequence[Accelerator]) -> str:
    """bfloat16 has float32's range, and so needs no loss scale. float16 is for the cards that lack it."""
    if not accelerators:
        return "float32"
    oldest = min(accelerators, key=lambda one: one.capability)
    if oldest.kind == "tpu" or oldest.capability >= _BFLOAT16_FROM:
        return "mixed_bfloat16"
    return "mixed_float16" if oldest.capability >= _FLOAT16_FROM else "float32"


def resolve(config: Config, accelerators: Sequence[Accelerator]) -> Config:
    """Return the config with a value in the place of each `auto`."""
    chosen = {
        "precision": fastest_precision(accelerators),
        "xla": bool(accelerators),
        "memory_gb": round(min(one.free_gb for one in accelerators) if accelerators else free_host_gb(), 1),
    }
    return config.model_copy(update={key: v for key, v in chosen.items() if getattr(config, key) == "auto"})


def worker_role() -> tuple[bool, int]:
    """Read from TF_CONFIG whether this process is the chief, and how many workers there are."""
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
