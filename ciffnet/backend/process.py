"""Settings of the whole process that make training faster. Only the commands make them, never the library."""

import ctypes
import gc
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_is_ours = False


def take_over() -> None:
    """Declare that this process runs only a ciffnet command. Call it before importing an engine."""
    global _is_ours
    _is_ours = True
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = {
        "TF_ENABLE_ONEDNN_OPTS": "1",  # It is not TensorFlow's default on every CPU that gains from it.
        "TF_CPP_MIN_LOG_LEVEL": "3",
        # Both engines then take GPU memory as they need it, so that folds can share a card.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # A large model's step takes minutes to compile, and its hundred small initialisers add up.
        "JAX_COMPILATION_CACHE_DIR": str(caches / "ciffnet" / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to start if both names are set.
        defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def is_ours() -> bool:
    return _is_ours


@contextmanager
def importing_an_engine() -> Iterator[None]:
    """Hide TensorFlow's start-up notices, some of which no log level silences.

    Keras imports TensorFlow under JAX too, if it is installed. No warning about a device is lost, since each
    engine gives its own.
    """
    if not _is_ours:
        yield
        return
    screen = os.dup(2)
    gc.disable()
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(screen, 2)
        os.close(screen)
        gc.freeze()  # The libraries' objects are never freed, and scanning them slows each collection.
        gc.enable()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def keep_large_buffers() -> None:
    """Stop glibc from returning each large buffer to the kernel, which must then clear it at every step.

    This is not for a machine with an accelerator: there the host holds no large tensors, and the single
    arena would make the loader's threads wait for each other.
    """
    if _is_ours and (libc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1):
            libc.mallopt(option, value)


def release_memory() -> None:
    """Give back the buffers that the allocator has kept, once the work that reused them is over."""
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
