"""Paths as callers give them."""

import os
from collections.abc import Sequence
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
