"""The devices that TensorFlow can use, and what to say of those that it cannot."""

import os
from collections.abc import Iterator
from importlib import metadata

import tensorflow as tf

from ciffnet.backend import devices
from ciffnet.backend.devices import Accelerator
from tfrecords_tools._support.errors import InputError

_USE_JAX = "use the JAX engine: pip install '.[jax]' '{}', and set KERAS_BACKEND=jax"
# cuDNN 9.11 dropped the cards before Turing, such as the P100 and the V100.
_TURING, _CUDNN_FROM_TURING = (7, 5), (9, 11)


def find_gpus() -> list[Accelerator]:
    """Describe the GPUs that TensorFlow can use."""
    cards, gpus = tf.config.get_visible_devices("GPU"), []
    for card in cards:
        details = tf.config.experimental.get_device_details(card)
        gpus.append(
            Accelerator(details.get("device_name", "GPU"), details.get("compute_capability", (0, 0)), 0)
        )
    if not gpus:
        return []
    _check_support(min(gpus, key=lambda gpu: gpu.capability))
    with tf.compat.v1.Session() as session:  # nothing else in the public API tells a device's memory
        free = min(one.memory_limit_bytes for one in session.list_devices() if one.device_type == "GPU")
    return [gpu._replace(free_gb=free / 1e9) for gpu in gpus]


def _check_support(oldest: Accelerator) -> None:
    """This comes before a card's first use, which is what would fail."""
    if (0, 0) < oldest.capability < _TURING and _cudnn_version() >= _CUDNN_FROM_TURING:
        raise InputError(
            f"The installed cuDNN no longer supports the {oldest.name}. Install an earlier one with "
            "pip install '.[gpu-old]', or set CUDA_VISIBLE_DEVICES=-1 to run on the CPU."
        )


def _cudnn_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, metadata.version("nvidia-cudnn-cu12").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()


def warnings_on_cpu() -> Iterator[str]:
    """Say what would be faster, and how to get it, in a process in which TensorFlow found no GPU."""
    if card := devices.nvidia_card():
        yield (
            f"this machine has {card}, but TensorFlow cannot use it, so the CPU does the work. "
            "Install its CUDA libraries with pip install '.[gpu]', and check that CUDA_VISIBLE_DEVICES does "
            "not hide it. On Windows, TensorFlow needs WSL2 to use a GPU."
        )
    if devices.has_tpu():
        yield (
            "this machine has a TPU, but the TensorFlow engine cannot use it, so the CPU does the "
            f"work. To train on the TPU, {_USE_JAX.format('jax[tpu]')}."
        )
    if "TF_ENABLE_ONEDNN_OPTS" not in os.environ and not _has_onednn():
        yield (
            "TensorFlow runs without oneDNN, which can halve a CPU's speed. Set the environment variable "
            "TF_ENABLE_ONEDNN_OPTS=1 before TensorFlow is imported, as ciffnet's commands do."
        )


def _has_onednn() -> bool:
    from tensorflow.python.framework.test_util import IsMklEnabled  # there is no public name for it

    return bool(IsMklEnabled())


def logical_cpus(cpu_replicas: int) -> list[str]:
    """Divide the CPU into this many devices, so that tests can use several replicas, and name them."""
    try:
        cpu = tf.config.list_physical_devices("CPU")[0]
        if len(tf.config.get_logical_device_configuration(cpu) or []) < cpu_replicas:
            logical = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
            tf.config.set_logical_device_configuration(cpu, logical)
    except RuntimeError:
        raise InputError("cpu_replicas must be set before this process first uses TensorFlow.") from None
    return [f"CPU:{n}" for n in range(cpu_replicas)]
