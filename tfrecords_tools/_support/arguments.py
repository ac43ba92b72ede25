"""The check of a function's paths that the command line's parser makes for a command."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import wraps
from typing import ParamSpec, TypeVar, get_args, get_origin

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def checks_paths(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hold each argument that is annotated as a path, or several, to that.

    An empty path would mean the current folder, and an empty value would pass for a flag that was not given.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            is_left_out = value is None and parameter.default in (None, ())
            if is_left_out:
                continue
            if _takes(parameter, pd.DataFrame) or _takes(parameter, np.ndarray):
                _refuse_empty_data(parameter, value)  # Their readers check all else.
            elif _takes(parameter, os.PathLike):
                bound.arguments[name] = _checked(parameter, value)
            elif _takes(parameter, Mapping) and isinstance(value, str | list | tuple) and value:
                raise InputError(f"`{name}` needs a dict, not a {type(value).__name__}.")
        return function(*bound.args, **bound.kwargs)

    return checked


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_names(given: str | Sequence[str], argument: str) -> list[str]:
    """List an argument that is one column's name or several."""
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"`{argument}` needs the name of a column, or a list of names, not {given!r}.")
    return names


def _takes(parameter: inspect.Parameter, form: type) -> bool:
    """Whether the parameter's annotation has this among its alternatives, such as `Sequence`."""
    return any((get_origin(one) or one) is form for one in get_args(parameter.annotation))


def _refuse_empty_data(parameter: inspect.Parameter, value: object) -> None:
    is_no_tables = parameter.default == () and isinstance(value, list | tuple)
    if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 and not (len(value) or is_no_tables):
        raise InputError(f"`{parameter.name}` is empty. Give it a path, or the data of at least one image.")


def _checked(parameter: inspect.Parameter, value: object) -> object:
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping) and _takes(parameter, Sequence):
        return [_one_path(parameter, path) for path in value]
    return _one_path(parameter, value)


def _one_path(parameter: inspect.Parameter, value: object) -> object:
    if isinstance(value, Sized) and not len(value):
        raise InputError(f"`{parameter.name}` is empty. Give it a path.")
    if not is_path(value):
        wanted = "a path or a list of paths" if _takes(parameter, Sequence) else "one path"
        raise InputError(f"`{parameter.name}` needs {wanted}, not a {type(value).__name__}.")
    return value
