"""The check that every command makes, before any slow work, on the places where it will write."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ciffnet_support.errors import InputError
from ciffnet_support.paths import PathLike, is_stream


class StoredFolder(NamedTuple):
    kind: str
    description: str  # A folder is of this kind if it has this file, with `key` in it.
    key: bytes
    own_names: str  # A pattern for the entries that belong to the folder. Users may add others.

    def owns(self, entry: Path) -> bool:
        """Whether `entry` lies directly in a folder of this kind, and is one of that folder's own."""
        if not re.fullmatch(self.own_names, entry.name):
            return False
        description = entry.parent / self.description
        is_readable = os.access(description, os.R_OK) and description.is_file()
        return is_readable and self.key in description.read_bytes()


# A run's control folder has its own run.json, so it is guarded as a run and need not be listed.
_STORED = (
    StoredFolder("records", "manifest.json", b'"index_sha256"', r".*"),
    StoredFolder(
        "run",
        "run.json",
        b'"ciffnet_version"',
        r"(run|calibration)\.json|images\.csv|backbone\.(json|npz)|fold\d+|baselines|cache|\.locks",
    ),
    StoredFolder(
        "export",
        "export.json",
        b'"weights_digest"',
        r"export\.json|(saved_model|fingerprint)\.pb|variables|assets|README\.md",
    ),
)
_PAGE_SUFFIXES = ("", ".html", ".htm")
# These files are what a command reads from a folder of images. Others may be its own earlier results.
_IMAGES = re.compile(r"\.(jpe?g|jfif|png|bmp|tiff?|webp|hei[cf]|dcm|dicom|tfrec(ords?)?|h5|hdf5|zip)", re.I)


def guard_outputs(
    *,
    files: Mapping[str, PathLike | None] | None = None,
    folders: Mapping[str, PathLike | None] | None = None,
    inputs: Iterable[PathLike | None] = (),
) -> None:
    """Refuse an output that would replace an input or another output, or change stored records or a run.

    `files` and `folders` give each output under the name that messages use for it, usually its flag.
    `inputs` are files and folders. Anywhere, None stands for a flag that was not given.
    """
    places = {flag: Path(path) for flag, path in {**(files or {}), **(folders or {})}.items() if path}
    input_paths = [Path(path) for path in inputs if path]
    for flag, path in places.items():
        noun = "folder" if flag in (folders or {}) else "file"
        if fault := _wrong_kind(path, noun) or _harm(path, input_paths) or _unwritable(path):
            raise InputError(f"{flag}: {path} {fault}. Name another {noun} to write.")
    stored = {flag: path.resolve() for flag, path in places.items() if not is_stream(path)}
    for (flag, path), (other_flag, other) in combinations(stored.items(), 2):
        if path.is_relative_to(other) or other.is_relative_to(path) or _same_file(path, other):
            raise InputError(f"{flag} and {other_flag} would both write {path}. Give each its own place.")
    if "--report" in stored:
        _require_page(places["--report"])


def _require_page(path: Path) -> None:
    """Under another format's ending, a report would not open."""
    if path.suffix.lower() not in _PAGE_SUFFIXES:
        raise InputError(
            f"--report writes HTML, not {path.suffix}. Give --report {path.with_suffix('.html')}. "
            "A browser can print that page as a PDF."
        )


def _wrong_kind(path: Path, noun: str) -> str | None:
    if path.exists() and path.is_dir() != (noun == "folder"):
        return "is a folder" if path.is_dir() else "is not a folder"
    return None


def _harm(path: Path, inputs: Iterable[Path]) -> str | None:
    if owner := _owner(path):
        return f"lies among the files of {owner}"
    if not path.is_file():
        return None
    for given in inputs:
        if file := _read_as(path, given):
            return (
                "is an input of this command" if file == path else f"is an input of this command, as {file}"
            )
    return None


def _read_as(path: Path, given: Path) -> Path | None:
    """The name under which a command reads the file `path`, if its input `given` is or holds that file."""
    if not given.is_dir():
        return given if _same_file(path, given) else None
    for file in _files_under(given):
        if _same_file(path, file) and (_IMAGES.fullmatch(file.suffix) or _owner(file)):
            return file
    return None


def _unwritable(path: Path) -> str | None:
    if is_stream(path):
        return None
    place = path.resolve()
    nearest = place if place.is_dir() else next(parent for parent in place.parents if parent.exists())
    if not nearest.is_dir():
        return f"lies under {nearest}, which is not a folder"
    # A folder that exists may hold finished work, to which nothing needs to be written.
    return None if nearest == place or os.access(nearest, os.W_OK) else f"is in {nearest}, which is read-only"


def _owner(path: Path) -> str | None:
    """The stored folder to which `path` belongs, either by where it is or by where its links lead."""
    for place in path.resolve(), Path(os.path.abspath(path)):  # noqa: PTH100
        for entry in place, *place.parents:
            for stored in _STORED:
                if stored.owns(entry):
                    return f"the {stored.kind} in {entry.parent}"
    return None


def _same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def _files_under(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, children, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:  # Links can form a loop.
            children.clear()
        else:
            seen.add(real)
            yield from (Path(folder, name) for name in names)
