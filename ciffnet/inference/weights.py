"""Networks to and from a run's weight files, which hold arrays and nothing else."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
from pydantic import ValidationError

from ciffnet import runs
from ciffnet.models.backbones import BackboneSpec, rebuild_backbone
from ciffnet.models.network import Network
from ciffnet.runs import Run
from tfrecords_tools.atomic import whole
from tfrecords_tools.errors import InputError

Arrays = dict[str, np.ndarray]


def snapshot(groups: Mapping[str, Sequence[keras.Variable]]) -> Arrays:
    return {f"{name}/{n}": v.numpy() for name, variables in groups.items() for n, v in enumerate(variables)}


def restore(groups: Mapping[str, Sequence[keras.Variable]], arrays: Arrays, origin: Path) -> None:
    for name, variables in groups.items():
        stored = [arrays.get(f"{name}/{n}") for n in range(len(variables) + 1)]
        if [getattr(a, "shape", None) for a in stored] != [*(tuple(v.shape) for v in variables), None]:
            raise InputError(
                f"The weights in {origin} do not fit the {name} that the run's config describes."
            )
        for variable, array in zip(variables, stored, strict=False):
            variable.assign(array)


def weights_of(parts: Mapping[str, keras.Model]) -> dict[str, list[keras.Variable]]:
    return {name: part.weights for name, part in parts.items()}


def digest(arrays: Arrays) -> str:
    total = hashlib.sha256()
    for name in sorted(arrays):
        total.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return total.hexdigest()[:32]


def save(path: Path, arrays: Arrays) -> None:
    with whole(path) as draft:
        np.savez(draft, allow_pickle=False, **arrays)


def load(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from None


def read_spec(run: Run) -> BackboneSpec:
    try:
        return BackboneSpec.model_validate_json(run.backbone_spec.read_bytes())
    except (FileNotFoundError, ValidationError):
        raise InputError(f"{run.backbone_spec} is missing or damaged.") from None


@contextmanager
def precision(policy: str) -> Iterator[None]:
    """Build layers under a precision policy, and leave the process's own as it was."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def starting_backbone(run: Run) -> keras.Model:
    """The backbone as phase 1 first meets it: pretrained, or random where the run has no weights for it."""
    backbone = rebuild_backbone(read_spec(run))
    if run.config.weights != "none" or run.config.freeze_backbone:
        restore({"backbone": backbone.weights}, load(run.backbone_weights), run.backbone_weights)
    return backbone


def load_network(run: Run, fold: int, phase: int, frozen: keras.Model | None = None) -> Network:
    """The network as `phase` left it. Each phase stores only the parts that it trains.

    A run with a frozen backbone gets the `frozen` one, which folds share, or None to work on cached maps.
    """
    spec = read_spec(run)
    network = Network(run.config, spec, frozen if run.config.freeze_backbone else rebuild_backbone(spec))
    for step in range(1, phase + 1):
        if step > 1:
            network.grow(step)
        path = run.phase(fold, step) / runs.WEIGHTS
        restore(weights_of(network.trained_in(step)), load(path), path)
    return network


def load_networks(run: Run, chosen: Mapping[int, int]) -> list[Network]:
    """Networks that take images, for the chosen phase of each fold."""
    frozen = starting_backbone(run) if run.config.freeze_backbone else None
    return [load_network(run, fold, phase, frozen) for fold, phase in chosen.items()]
