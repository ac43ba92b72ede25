"""The C library's allocator, tuned for a CPU that works on large tensors."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_large_buffers() -> None:
    """By default glibc returns each large buffer to the kernel, which must then clear it at every step.

    This is not for a machine with an accelerator: there the host holds no large tensors, and the single
    arena would make the loader's threads wait for each other.
    """
    if (libc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1):
            libc.mallopt(option, value)


def release_memory() -> None:
    """Give back the buffers that the allocator has kept, once the work that reused them is over."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
