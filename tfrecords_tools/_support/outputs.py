"""The check that every command makes, before any slow work, on the places where it will write.

An output replaces only a file of the kind that it writes. A single file's kind is told from its content. A
folder of results has a JSON file with the digest of each other file, so one that was edited is never
replaced.
"""

import json
import mmap
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, atomic_write, file_sha256, is_stream, write_json

# A folder is of each kind if it has that file, with that key in it.
_STORED = {
    "records": ("manifest.json", b'"index_sha256"'),
    "run": ("run.json", b'"ciffnet_version"'),
    "export": ("export.json", b'"weights_digest"'),
}
_DIGESTS = "sha256"  # the key in the JSON file of a folder of results


class Output(NamedTuple):
    """A file that a command will write.

    Attributes:
        path: Its place, or None if its flag was not given.
        kind: What messages call such a file, such as "a file of scores".
        is_of_kind: Whether a file that exists is one of that kind.
    """

    path: PathLike | None
    kind: str
    is_of_kind: Callable[[Path], bool]


def holds(pattern: bytes) -> Callable[[Path], bool]:
    """Make a test of a file's kind.

    Args:
        pattern: A regular expression that the bytes of every such file match from their start.

    Returns:
        A function that says whether a file, which must not be empty, matches it.
    """

    def matches(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(re.match(pattern, content, re.DOTALL))

    return matches


def guard_outputs(
    *,
    files: Mapping[str, Output] | None = None,
    folders: Mapping[str, PathLike | None] | None = None,
    inputs: Iterable[PathLike | None] = (),
) -> None:
    """Refuse an output that would replace anything but an earlier one, or lies within stored files.

    Args:
        files: Each file to write, under the name that messages use for it, which is usually its flag.
        folders: Each folder to write, in the same way. The caller must check what it already holds.
        inputs: What the command reads. Anywhere, None stands for a flag that was not given.
    """
    files, read = files or {}, [Path(path) for path in inputs if path]
    given = {flag: one.path for flag, one in files.items()} | dict(folders or {})
    places = {flag: Path(path) for flag, path in given.items() if path}
    for flag, path in places.items():
        noun = "file" if flag in files else "folder"
        fault = _wrong_type(path, noun) or _inside_stored(path) or _unwritable(path)
        if not fault and flag in files:
            fault = _irreplaceable(path, files[flag], read)
        if fault:
            raise InputError(f"{flag}: {path} {fault}. Name another {noun} to write.")
    stored = {flag: path.resolve() for flag, path in places.items() if not is_stream(path)}
    for (flag, path), (other_flag, other) in combinations(stored.items(), 2):
        if path.is_relative_to(other) or other.is_relative_to(path) or _same_file(path, other):
            raise InputError(f"{flag} and {other_flag} would both write {path}. Give each its own place.")


class ResultsFolder(NamedTuple):
    """A folder of `--out`, which may hold a user's own files beside the results.

    Attributes:
        path: The folder.
        description: The name of its JSON file.
        names: Those of all the other files that the command may write.
    """

    path: Path
    description: str
    names: Collection[str]

    def guard(
        self, inputs: Collection[PathLike | None] = (), files: Mapping[str, Output] | None = None
    ) -> None:
        """Refuse the folder if any result would replace a file that is not an earlier result, unchanged.

        Args:
            inputs: What the command reads.
            files: The command's other outputs, as `guard_outputs` takes them.
        """
        guard_outputs(folders={"--out": self.path})
        if _kind_of(self.path) == "records":
            raise InputError(f"--out: results would lie among the files of the records in {self.path}.")
        digests = self._stored_digests()
        foreign = [self.description] if digests is None and (self.path / self.description).exists() else []
        for name in self.names:
            path = self.path / name
            if path.exists() and not (path.is_file() and file_sha256(path) == (digests or {}).get(name)):
                foreign.append(name)
        if foreign:
            raise InputError(
                f"--out {self.path} has {listing(foreign)}, which ciffnet did not write or which has changed "
                "since. Move such files away, or choose another folder."
            )
        others = [*inputs, *(one.path for one in (files or {}).values())]
        taken = {Path(one).resolve() for one in others if one}
        for name in self.description, *self.names:
            if (self.path / name).resolve() in taken:
                raise InputError(f"--out would replace {self.path / name}, which this command also uses.")
        guard_outputs(files=files, inputs=inputs)

    @contextmanager
    def writing(self, description: dict[str, Any]) -> Iterator[Path]:
        """Replace all the earlier results with new ones.

        Args:
            description: The content of the JSON file. The new files' digests are added to it.

        Returns:
            A context that gives a temporary folder, into which the caller writes the other files.
        """
        with TemporaryDirectory() as scratch:
            yield Path(scratch)
            self.guard()
            new = sorted(Path(scratch).iterdir())
            description[_DIGESTS] = {file.name: file_sha256(file) for file in new}
            # In this order, whatever a stop midway leaves is still described by the JSON file beside it.
            for name in self.names:
                (self.path / name).unlink(missing_ok=True)
            write_json(self.path / self.description, description)
            for file in new:
                with atomic_write(self.path / file.name) as draft:
                    draft.write_bytes(file.read_bytes())

    def _stored_digests(self) -> dict[str, str] | None:
        try:
            return dict(json.loads((self.path / self.description).read_bytes())[_DIGESTS])
        except (OSError, ValueError, KeyError, TypeError):
            return None


def _wrong_type(path: Path, noun: str) -> str | None:
    if path.exists() and path.is_dir() != (noun == "folder"):
        return "is a folder" if path.is_dir() else "is not a folder"
    return None


def _irreplaceable(path: Path, output: Output, inputs: Iterable[Path]) -> str | None:
    if is_stream(path) or not path.exists():
        return None
    if any(_same_file(path, one) for one in inputs):
        return "is an input of this command"
    if path.stat().st_size and not output.is_of_kind(path):
        return f"exists and is not {output.kind}, so it is not replaced"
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


def _inside_stored(path: Path) -> str | None:
    """Whether a path lies in records, a run or an export, either by where it is or by where its links lead.

    Users keep a report or a submission beside a run's files, none of which is of a kind that an output
    replaces. So what lies directly in a run or an export is allowed.
    """
    for place in path.resolve(), Path(os.path.abspath(path)):  # noqa: PTH100
        for folder in place.parents:
            kind = _kind_of(folder)
            if kind == "records" or (kind and folder != place.parent):
                return f"lies among the files of the {kind} in {folder}"
    return None


def _kind_of(folder: Path) -> str | None:
    for kind, (name, key) in _STORED.items():
        description = folder / name
        if os.access(description, os.R_OK) and description.is_file() and key in description.read_bytes():
            return kind
    return None


def _same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)
