"""Frames, arrays and pictures in the place of files. They are written out, so that one reader checks both."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from tfrecords_tools._support.arguments import checks_paths, takes
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import as_paths
from tfrecords_tools.in_memory_images import listed_files, table_of, write_images
from tfrecords_tools.in_memory_names import RowNames, is_path
from tfrecords_tools.in_memory_tables import write_features, write_tables

Result = TypeVar("Result")

# Tables come first, since arrays take their names from them.
_WRITERS: dict[str, Callable[[Any, Path, RowNames], Any]] = {
    "table": write_tables,
    "test_table": write_tables,
    "predictions": write_tables,
    "submission": write_tables,
    "features": write_features,
    "images": write_images,
}


class SuppliedTable(str):
    """The path of a table that the user did not give, and that only puts a list of image files in order."""


def takes_data(function: Callable[..., Result], table_is_optional: bool = False) -> Callable[..., Result]:
    """Let a command's function take data wherever it takes a file. docs/reference.md lists the forms."""
    signature, checked = inspect.signature(function), checks_paths(function)

    @wraps(function)
    def with_files(*args: Any, **kwargs: Any) -> Result:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        in_memory = _in_memory(given, signature.parameters)
        if is_supplied := table_is_optional and _supply_table(given):
            in_memory.insert(0, "table")
        if not in_memory:
            return checked(*bound.args, **bound.kwargs)
        names = RowNames(given)
        with TemporaryDirectory() as scratch:
            try:
                for name in in_memory:
                    written = _WRITERS[name](given[name], Path(scratch, name), names)
                    if is_supplied and name == "table":
                        written = [SuppliedTable(path) for path in as_paths(written)]
                    given[name] = _as_taken(written, signature.parameters[name])
                return checked(*bound.args, **bound.kwargs)
            except InputError as error:
                # Without its folder, a temporary file has the name of the user's argument.
                raise InputError(str(error).replace(scratch + os.sep, "")) from None

    return with_files


def _in_memory(given: dict[str, Any], parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    """The arguments that the function cannot take as they are. Iterators among `given` become lists."""
    found = []
    for name in _WRITERS:
        if isinstance(given.get(name), Iterator):
            given[name] = list(given[name])
        value = given.get(name)
        if value is None or is_path(value):
            continue
        if takes(parameters[name], Sequence) and isinstance(value, list | tuple) and all(map(is_path, value)):
            continue
        if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 and not len(value):
            raise InputError(f"`{name}` is empty. Give it a path, or the data of at least one image.")
        found.append(name)
    return found


def _supply_table(given: dict[str, Any]) -> bool:
    """Give a list of image files a table if it has none, so that the scores come in the list's order."""
    table = given.get("table")
    if isinstance(table, list) and not table and given.get("records") is None:
        raise InputError("`table` is empty. Give it a path, or leave it out if the images are one patient's.")
    files = listed_files(given.get("images"))
    if not files or not (table is None or (isinstance(table, tuple) and not table)):
        return False
    given["table"] = table_of(files)
    return True


def _as_taken(written: Any, parameter: inspect.Parameter) -> Any:
    """One file, or a list or dict of files, in the form that the function takes."""
    if isinstance(written, dict) and not takes(parameter, Mapping):
        written = list(written.values())
    if not isinstance(written, list) or takes(parameter, Sequence):
        return written
    if len(written) > 1:
        raise InputError(f"`{parameter.name}` has {len(written):,} tables or models. Give one at a time.")
    return written[0]
