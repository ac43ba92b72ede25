"""Paths as callers give them, and the files that they name."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_paths(paths: PathLike | Sequence[PathLike] | None) -> list[Path]:
    if paths is None:
        return []
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def file_sha256(path: Path) -> str:
    """Compute a file's checksum.

    Args:
        path: The file.

    Returns:
        Its SHA-256, in hexadecimal.
    """
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def standard_descriptor(path: Path) -> int | None:
    """1 or 2 if `path` is this process's standard output or error, wherever that was redirected."""
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or standard output: a thing to write to, and never to replace."""
    return (path.exists() and not path.is_file() and not path.is_dir()) or bool(standard_descriptor(path))
