"""Finds the settings in which several runs differ, and the runs that are one recipe with several seeds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ciffnet.config import Config
from ciffnet.runs import controls
from ciffnet.runs.controls import records_identity
from ciffnet.runs.folder import Run, describe_choice, existing
from ciffnet.runs.record_sets import RecordsInfo
from tfrecords_tools._support.errors import InputError, listing

_HARDWARE = set(Config.names(resumable=True, scopes=["hardware"])) - set(controls.BATCHING)


def recipe_of(run: Run, phase: int | None = None) -> dict[str, Any]:
    """Collect all that decides a run's scores, but for the hardware: settings, data and phases trained."""

    def identity(note: RecordsInfo) -> str:
        return "/".join(part[:8] for part in records_identity(run.config, note) if part)

    described = run.description
    return {
        **run.config.model_dump(mode="json", exclude=_HARDWARE),
        "records": identity(described.records),
        "extra": [identity(note) for note in described.extras],
        "fine_tune": _parents_recipe(run),
        "trained": describe_choice(run.trained("all", phase)),
    }


def _parents_recipe(run: Run) -> dict[str, Any] | str | None:
    """The recipe of the run that this one fine-tunes, without its seed, or its path if it is gone."""
    path = run.description.fine_tunes
    parent = existing(Path(path)) if path else None
    if parent is None or parent.path.resolve() == run.path.resolve():
        return path
    return recipe_of(parent) | {"seed": None}


def differences(runs: Sequence[Run], phase: int | None = None) -> list[dict[str, Any]]:
    """For each run, its values of the settings in which the runs are not all alike."""
    recipes = [recipe_of(run, phase) for run in runs]
    differing = [key for key in recipes[0] if any(one[key] != recipes[0][key] for one in recipes)]
    found = [{key: recipe[key] for key in differing} for recipe in recipes]
    notes = [(run.description.records, *run.description.extras) for run in runs]
    names = [[Path(note.places[-1]).name for note in own] for own in notes]
    contents: dict[str, list[str]] = {}
    for recipe, own_names in zip(recipes, names, strict=True):
        for name, content in zip(own_names, [recipe["records"], *recipe["extra"]], strict=True):
            if content not in contents.setdefault(name, []):
                contents[name].append(content)

    def shown(name: str, content: str) -> str:
        """Records are shown by their folder's name, with a number if other records have that name too."""
        return f"{name} ({contents[name].index(content) + 1})" if len(contents[name]) > 1 else name

    for own, run, (name, *extra_names) in zip(found, runs, names, strict=True):
        if "records" in own:
            own["records"] = shown(name, own["records"])
        if "extra" in own:
            own["extra"] = list(map(shown, extra_names, own["extra"]))
        if "fine_tune" in own:
            own["fine_tune"] = run.description.fine_tunes
    return found


def by_recipe(runs: Sequence[Run]) -> list[list[int]]:
    """Group the runs' indices, so that a group differs in seed alone. A repeated seed starts a new group."""
    recipes = [recipe_of(run) | {"seed": None} for run in runs]
    groups: list[list[int]] = []
    for index, run in enumerate(runs):
        for group in groups:
            seeds = {runs[other].config.seed for other in group}
            if recipes[group[0]] == recipes[index] and run.config.seed not in seeds:
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def require_seeds(runs: Sequence[Run], phase: int | None) -> None:
    """Refuse runs that differ in anything but their seeds, or that share a seed."""
    first, *others = runs
    for run in others:
        ours, theirs = differences([run, first], phase)
        texts = {key: contrast_values([ours[key], theirs[key]]) for key in ours if key != "seed"}
        faults = [f"{key} is {found}, not {expected}" for key, (found, expected) in texts.items()]
        if faults:
            raise InputError(
                f"Several runs must differ in seed alone, but {run.path} differs from {first.path}: "
                f"{listing(faults, 20, '; ')}. To set different recipes side by side, use `ciffnet compare`."
            )
    for seed in {run.config.seed for run in runs}:
        if len(alike := [run.path for run in runs if run.config.seed == seed]) > 1:
            raise InputError(
                f"These runs all have seed {seed}: {listing(alike)}. They would hide the noise of training. "
                "Give each seed once."
            )


def share_phase_1(runs: Sequence[Run]) -> bool:
    """Whether some of the runs copied the same phase 1, which their seeds then never changed."""
    digests = {(run.summary(min(run.trained()), 1) or {}).get("weights_digest") for run in runs}
    return any(run.description.init_from for run in runs) and len(digests) < len(runs)


def as_typed(value: Any) -> str:
    """Format a setting's value as `--set` takes it. A serialised Keras object is shown by its class."""
    if value is None or value == []:
        return "none"
    if isinstance(value, list):
        return ",".join(map(as_typed, value))
    if is_keras_object(value):
        return str(value["class_name"])
    return value if isinstance(value, str) else json.dumps(value)


def contrast_values(values: Sequence[Any]) -> list[str]:
    """Format several runs' values of one setting. Keras objects of one class also show how they differ."""
    objects = list(filter(is_keras_object, values))
    texts = []
    for value in values:
        text = as_typed(value)
        if is_keras_object(value):
            config = value["config"]
            others = [other["config"] for other in objects if other["class_name"] == value["class_name"]]
            # A serialised function has its name in the place of a dict.
            if not isinstance(config, dict):
                text = str(config)
            elif keys := [key for key in config if any(other.get(key) != config[key] for other in others)]:
                text += f"({', '.join(f'{key}={as_typed(config[key])}' for key in keys)})"
        texts.append(text)
    return texts


def is_keras_object(value: Any) -> bool:
    """Whether a setting holds a user's own layer, loss or optimiser, as Keras serialises it."""
    return isinstance(value, dict) and "class_name" in value
