"""The check of a function's paths that the command line's parser makes for a command."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import wraps
from typing import ParamSpec, TypeVar, get_args, get_origin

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
            if takes(parameter, os.PathLike):
                bound.arguments[name] = _checked(parameter, value)
            elif takes(parameter, Mapping) and isinstance(value, str | list | tuple) and value:
                raise InputError(f"`{name}` needs a dict, not a {type(value).__name__}.")
        return function(*bound.args, **bound.kwargs)

    return checked


def takes(parameter: inspect.Parameter, form: type) -> bool:
    """Whether the parameter's annotation has this among its alternatives, such as `Sequence`."""
    return any((get_origin(one) or one) is form for one in get_args(parameter.annotation))


def _checked(parameter: inspect.Parameter, value: object) -> object:
    if isinstance(value, Mapping) and takes(parameter, Mapping):
        return {key: _one_path(parameter, path) for key, path in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping) and takes(parameter, Sequence):
        return [_one_path(parameter, path) for path in value]
    return _one_path(parameter, value)


def _one_path(parameter: inspect.Parameter, value: object) -> object:
    if isinstance(value, Sized) and not len(value):
        raise InputError(f"`{parameter.name}` is empty. Give it a path.")
    if not isinstance(value, str | os.PathLike):
        wanted = "a path or a list of paths" if takes(parameter, Sequence) else "one path"
        raise InputError(f"`{parameter.name}` needs {wanted}, not a {type(value).__name__}.")
    return value
