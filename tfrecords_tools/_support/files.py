"""Files and folders that appear whole or not at all."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from tfrecords_tools._support.errors import InputError

# A folder that holds only these is empty: our unfinished work, and what a new file system starts with.
_NOT_CONTENT = re.compile(r"\.draft-\d+-.+|\..+\.partial|lost\+found")


@contextmanager
def atomic_write(path: Path, *, repair: bool = False) -> Iterator[Path]:
    """Yield a place for a file or folder, and rename it into `path` on success.

    A stream is sent the finished file. A folder that exists may be a mount point, which cannot be replaced,
    so it is filled instead. It must be empty, unless this is to `repair` it: then new entries replace their
    namesakes, and the others stay.
    """
    if is_stream(path):
        with _streamed(path) as draft:
            yield draft
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    filling = path.is_dir() and (repair or is_unused(path))
    _remove_abandoned_drafts(path)
    draft = (path if filling else path.parent) / f".draft-{os.getpid()}-{path.name}"
    try:
        yield draft
        _flush_to_disk(draft)
        if filling:
            _move_entries(draft, path)
        else:
            if path.is_dir():
                require_unused(path)  # The caller may have moved an earlier folder aside meanwhile.
            draft.replace(path)
    finally:
        _remove(draft)


@contextmanager
def _streamed(path: Path) -> Iterator[Path]:
    with TemporaryDirectory() as scratch:
        draft = Path(scratch, path.name)
        yield draft
        # Opening standard output by its name would empty a file that it was redirected to.
        descriptor = standard_descriptor(path)
        with open(os.dup(descriptor) if descriptor else path, "wb") as stream:  # noqa: PTH123
            stream.write(draft.read_bytes())


def _flush_to_disk(draft: Path) -> None:
    files = draft.rglob("*") if draft.is_dir() else [draft]
    for file in files:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def _move_entries(draft: Path, folder: Path) -> None:
    """Readers know a stored folder by its JSON description, so that arrives last."""
    entries = sorted(draft.iterdir(), key=lambda entry: entry.suffix == ".json")
    for entry in entries:
        if entry.suffix != ".json":
            _remove(folder / entry.name)
    for entry in entries:
        entry.replace(folder / entry.name)


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts of `path` whose processes are gone. In a container, one may have had our own id."""
    for draft in [*path.parent.glob(".draft-*"), *path.glob(".draft-*")]:
        found = re.fullmatch(rf"\.draft-(\d{{1,9}})-{re.escape(path.name)}", draft.name)
        if found and (int(found[1]) == os.getpid() or not psutil.pid_exists(int(found[1]))):
            _remove(draft)


def partial_folder(out: Path) -> Path:
    """Where to keep resumable work on the folder `out`: inside it if it exists, as a mount point does."""
    return (out if out.is_dir() else out.parent) / f".{out.name}.partial"


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Remove the drafts that a killed process left. The caller's lock must keep other writers out."""
    for draft in list(folder.glob(f".draft-*-{name}")):
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_unused(folder: Path) -> bool:
    """Whether `folder` is absent or empty."""
    if not folder.is_dir():
        return not folder.exists()
    return all(_NOT_CONTENT.fullmatch(entry.name) for entry in folder.iterdir())


def require_unused(folder: Path) -> None:
    """Refuse to put an output folder in the place of anything that exists."""
    if not is_unused(folder):
        raise InputError(f"{folder} already exists and is not empty. Choose another --out, or remove it.")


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


def read_span(file: Path, offset: int, length: int) -> bytes:
    with file.open("rb") as handle:
        handle.seek(offset)
        return handle.read(length)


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
