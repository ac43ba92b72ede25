"""The devices that JAX can use, its settings for long work, and what to say of devices that it cannot use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from ciffnet.backend import devices
from ciffnet.backend.devices import Accelerator
from tfrecords_tools._support.errors import InputError

_UNKNOWN_BYTES = 8e9  # for a plug-in that does not tell its devices' memory


def find_devices(cpu_replicas: int) -> list[Any]:
    # As under TensorFlow, GPU memory is taken as it is needed, so that folds can share a card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to start if both names are set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    if cpu_replicas > 1:
        return _logical_cpus(cpu_replicas)
    try:
        found = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts that some platform has started.
        reason = str(error).strip().partition("\n")[0][:200] or "none was found"
        raise InputError(
            f"JAX cannot start its devices ({reason}). Install its libraries for them, with pip install "
            "'jax[cuda12]' or 'jax[tpu]', or set JAX_PLATFORMS=cpu to run on the CPU."
        ) from None
    return found[:1] if found[0].platform == "cpu" else found


def _logical_cpus(count: int) -> list[Any]:
    try:
        if jax.config.values["jax_num_cpu_devices"] < count:
            jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        raise InputError("cpu_replicas must be set before this process first uses JAX.") from None
    return jax.local_devices(backend="cpu")[:count]


def host_device() -> Any:
    """The CPU, or None where JAX_PLATFORMS leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def describe(device: Any) -> Accelerator:
    memory = device.memory_stats() or {}
    free = memory.get("bytes_limit", _UNKNOWN_BYTES) - memory.get("bytes_in_use", 0)
    nvidia = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    capability = (int(nvidia[1]), int(nvidia[2])) if nvidia else (0, 0)
    return Accelerator(
        device.device_kind, capability, free / 1e9, "tpu" if device.platform == "tpu" else "gpu"
    )


def warnings_on_cpu() -> Iterator[str]:
    """For a process in which JAX found no accelerator: what would be faster, and how to get it."""
    if card := devices.nvidia_card():
        yield (
            f"this machine has {card}, but JAX cannot use it, so the CPU does the work. Install its "
            "CUDA libraries with pip install 'jax[cuda12]', and check that neither CUDA_VISIBLE_DEVICES nor "
            "JAX_PLATFORMS hides it. On Windows, JAX needs WSL2 to use a GPU."
        )
    if devices.has_tpu():
        yield (
            "this machine has a TPU, but JAX cannot use it, so the CPU does the work. Install its "
            "library with pip install 'jax[tpu]', and check that no other process holds the TPU."
        )


def keep_compiled_steps() -> None:
    """A large model's step takes minutes to compile, so keep it on disk, unless the user has chosen where."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "ciffnet" / "jax"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # Building a model compiles a hundred small initialisers, which add up.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
