"""The devices that JAX can use, and what to say of devices that it cannot use."""

import re
from collections.abc import Iterator
from typing import Any

import jax

from ciffnet.backend import devices
from ciffnet.backend.devices import Accelerator
from tfrecords_tools._support.errors import InputError

_UNKNOWN_BYTES = 8e9  # for a plug-in that does not tell its devices' memory


def find_devices(cpu_replicas: int) -> list[Any]:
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
    """Say what would be faster, and how to get it, in a process in which JAX found no accelerator."""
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
