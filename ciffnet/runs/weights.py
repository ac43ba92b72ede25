"""Variables by name, and the files of arrays that hold them."""

import hashlib
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ciffnet.runs import migrations
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import atomic_write

Arrays = dict[str, np.ndarray]
# Keras variables by name. A name starts with that of a top-level layer, or with `optimizer`.
Variables = dict[str, Any]


def named(layers: Mapping[str, Any], seeds: bool = False) -> Variables:
    """Name the layers' weights and, with `seeds`, their dropout's state too, in Keras's own order."""
    found: Variables = {}
    for name, layer in layers.items():
        paths = dict(reversed(list(_walk(layer, name))))
        found |= {paths[id(variable)]: variable for variable in (layer.variables if seeds else layer.weights)}
    return found


def _walk(layer: Any, path: str) -> Iterator[tuple[int, str]]:
    """Yield each variable's id and name. A shared variable is first named under its innermost layer."""
    # Only models list their layers in public.
    children = layer._flatten_layers(include_self=False, recursive=False)
    for child, name in zip(children, _stable_names(children, layer.name), strict=True):
        yield from _walk(child, f"{path}/{name}")
    inherited = {id(variable) for child in children for variable in child.variables}
    own = [variable for variable in layer.variables if id(variable) not in inherited]
    yield from (
        (id(variable), f"{path}/{name}")
        for variable, name in zip(own, _stable_names(own, layer.name), strict=True)
    )


def _stable_names(siblings: Sequence[Any], parent: str) -> Iterator[str]:
    """Yield their names, without the numbers that Keras adds from a counter that spans the whole process."""
    seen: Counter[str] = Counter()
    for one in siblings:
        name = one.name.removeprefix(f"{parent}_")  # Some layers repeat their parent's name, made up or not.
        stem = re.sub(r"_\d+$", "", name)
        stable = stem if stem.replace("_", "") == type(one).__name__.lower() else name
        seen[stable] += 1
        yield stable if seen[stable] == 1 else f"{stable}#{seen[stable]}"


def snapshot(variables: Variables) -> Arrays:
    return {name: variable.numpy() for name, variable in variables.items()}


def layer_of(name: str) -> str:
    return name.partition("/")[0]


def of_layers(variables: Variables, layers: Collection[str]) -> Variables:
    return {name: variable for name, variable in variables.items() if layer_of(name) in layers}


def stored_layers(variables: Variables, arrays: Arrays) -> set[str]:
    """Return the names of the layers among `variables` for which there are arrays."""
    stored = migrations.named_by_position(arrays, list(variables))
    return set(map(layer_of, stored)) & set(map(layer_of, variables))


def matched(variables: Variables, arrays: Arrays, origin: Path) -> Arrays:
    """Return each variable's array, or refuse arrays that differ from any layer's in names or shapes."""
    arrays = migrations.named_by_position(arrays, list(variables))
    for layer in dict.fromkeys(map(layer_of, variables)):
        stored = {name: array.shape for name, array in arrays.items() if layer_of(name) == layer}
        if stored != {name: tuple(one.shape) for name, one in variables.items() if layer_of(name) == layer}:
            raise InputError(
                f"The weights in {origin} do not fit the {layer} that the run's config describes."
            )
    return {name: arrays[name] for name in variables}


def restore(variables: Variables, arrays: Arrays, origin: Path) -> None:
    for name, array in matched(variables, arrays, origin).items():
        variables[name].assign(array)


def start_from(variables: Variables, arrays: Arrays, origin: Path) -> None:
    """As `restore`, but the initialisers of variables that have no values yet never run."""
    for name, array in matched(variables, arrays, origin).items():
        if variables[name]._value is None:  # Keras has no public way to see or replace a pending initialiser.
            variables[name]._initializer = lambda shape, dtype, array=array: array.astype(dtype, copy=False)
        else:
            variables[name].assign(array)


def digest(arrays: Arrays) -> str:
    total = hashlib.sha256()
    for name in sorted(arrays):
        total.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return total.hexdigest()[:32]


def save(path: Path, arrays: Arrays) -> None:
    with atomic_write(path) as draft:
        # No allow_pickle: NumPy 2.0 would store it as one more array.
        np.savez(draft, **arrays)  # type: ignore[arg-type]


def load(path: Path) -> Arrays:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from None
