"""Setting this process up for TensorFlow: its start-up notices, oneDNN, and the C library's allocator."""

import ctypes
import os
import platform
import sys
from functools import cache

from ciffnet_support.quiet_tensorflow import start_tensorflow
from ciffnet_support.terminal import note

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


@cache
def start() -> None:
    """Import TensorFlow, tuned for long work on large tensors."""
    if "tensorflow" in sys.modules and "TF_ENABLE_ONEDNN_OPTS" not in os.environ and not _has_onednn():
        note(
            "Warning: TensorFlow was imported before ciffnet, and runs without oneDNN, which can halve a "
            "CPU's speed. Import ciffnet first, or set TF_ENABLE_ONEDNN_OPTS=1."
        )
    # By default glibc returns each large buffer to the kernel, which must then clear it at every step.
    if (libc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1):
            libc.mallopt(option, value)
    start_tensorflow()


def release_memory() -> None:
    """Give back the buffers that the allocator has kept, once the work that reused them is over."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _has_onednn() -> bool:
    from tensorflow.python.framework.test_util import IsMklEnabled  # there is no public name for it

    return bool(IsMklEnabled())
