"""Files and folders that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ciffnet_support.errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a place beside `path` for a file or folder, and rename it into `path` on success."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{os.getpid()}-{path.name}")
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        draft.replace(path)
    finally:
        _remove(draft)


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Remove the drafts that a killed process left. The caller holds the lock on their targets."""
    for draft in list(folder.glob(f".draft-*-{name}")):
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_unused(folder: Path) -> None:
    """Refuse to put an output folder in the place of anything that exists."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty. Choose another --out, or remove it.")


def require_file_place(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse, before any slow work, an output file that is a folder or would replace an input."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.resolve() in [one.resolve() for one in inputs]:
        raise InputError(f"{path} is an input of this command. Name another file to write.")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read the JSON file that describes a stored format, refusing a version newer than `newest`."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"Found no {kind} in {path.parent}: it has no {path.name}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
    if version > newest:
        raise InputError(
            f"{path.parent} has {kind} format version {version}, and this ciffnet reads up to "
            f"version {newest}. Upgrade ciffnet."
        )
    return content
