"""Settings of the whole process that make training faster. Only the commands make them, never the library."""

import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
# Keras and TensorFlow import these if they are installed, for features that ciffnet does not use.
_OPTIONAL_IMPORTS = ("cv2", "jax", "matplotlib", "sklearn")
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
def importing_an_engine(name: str) -> Iterator[None]:
    """Skip the engine's optional imports, and hide TensorFlow's notices, which no log level silences.

    Keras imports TensorFlow under JAX too, if it is installed. No warning about a device is lost, since each
    engine gives its own.
    """
    if not _is_ours:
        yield
        return
    skipped = [one for one in _OPTIONAL_IMPORTS if one != name and one not in sys.modules]
    sys.modules.update(dict.fromkeys(skipped))  # type: ignore[arg-type]  # Importing these now fails.
    screen = os.dup(2)
    gc.disable()
    try:
        # Python's own messages still reach the screen. The copy stays open, since loggers keep it.
        with open(os.devnull, "w") as nowhere, redirect_stderr(open(screen, "w", 1, closefd=False)):  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(screen, 2)
        for one in skipped:
            del sys.modules[one]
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
