"""Files of scores under the names of their models: a dict's keys, or else the files' own names."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools.in_memory import takes_data

Result = TypeVar("Result")
Files = PathLike | Sequence[PathLike] | Mapping[str, PathLike]


class NamedFile(NamedTuple):
    name: str
    path: Path


def paths_of(files: Files) -> list[Path]:
    return as_paths(list(files.values()) if isinstance(files, Mapping) else files)


def named(files: Files) -> list[NamedFile]:
    """Files without keys go by their own names, or by their whole paths if two would be alike."""
    paths = paths_of(files)
    if isinstance(files, Mapping):
        names = list(files)
    elif len({path.stem for path in paths}) == len(paths):
        names = [path.stem for path in paths]
    else:
        names = [str(path) for path in paths]
    return [NamedFile(name, path) for name, path in zip(names, paths, strict=True)]


def folder_names(runs: Sequence[Path], taken: Sequence[str] = ()) -> list[str]:
    """Runs go by their folders' own names, or by their whole paths if two names would be alike."""
    for spell in (lambda run: run.resolve().name), str, (lambda run: str(run.resolve())):
        names = list(map(spell, runs))
        if len({*names, *taken}) == len(names) + len(taken):
            return names
    raise InputError(f"Two of the models have one name: {listing([*names, *taken], 30)}. Rename one.")


def takes_data_by_model(function: Callable[..., Result]) -> Callable[..., Result]:
    """As `takes_data`, but the keys of a dict of scores are checked, and become the models' names."""
    with_files = takes_data(function)

    @wraps(function)
    def with_data(*args: Any, **kwargs: Any) -> Result:
        for argument in "predictions", "submission":
            if isinstance(given := kwargs.get(argument), Mapping):
                kwargs[argument] = dict(zip(_keys(argument, given), given.values(), strict=True))
        return with_files(*args, **kwargs)

    return with_data


def _keys(argument: str, given: Mapping[object, object]) -> list[str]:
    if empty := [repr(key) for key, scores in given.items() if scores is None]:
        raise InputError(f"`{argument}` has None for {listing(empty)}. Give scores, or remove that key.")
    keys = [str(key) for key in given]
    if len(set(keys)) < len(keys):
        raise InputError(f"`{argument}` has keys that read alike: {listing(map(repr, given))}. Rename one.")
    return keys
