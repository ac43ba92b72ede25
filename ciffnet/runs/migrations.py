"""Reading what earlier releases stored in a run. All other code sees only today's format.

Nothing here writes, so an old run's files stay as they are. Records have `tfrecords_tools/older_records.py`.

    Version 1   One `extra`. Arrays are numbered within each part of the model. No count of the images.
    Version 2   No profile of the records. Summaries lack `uses_context`. Checkpoints lack the starting loss.
    Version 3   No groups or identities of the images, and no record of where a fine-tuned fold started.
                Weights lie under the parts `neck` and `head`. Scoring took `context` siblings.
                The setting `withhold` kept patients from phase 1.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.messages import warn
from tfrecords_tools.links.groups import with_groups
from tfrecords_tools.links.overlap import ID_COLUMNS, Identities

Arrays = dict[str, np.ndarray]
Run = Any  # `folder.Run`, whose module imports this one

# The start of an old name of a weight, and what takes its place. The first that fits is used.
_RENAMED = {
    "neck/standardise/": "standardise_inputs/",
    "columns/standardise/": "columns/",
    "neck/": "",
    "context_neck/": "context_",
    "head/": "",
}
_POOLING = ("se", "cbam", "mksa")
_HEAD_END = ("context_hidden", "primary_hidden", "context_logit", "logit")
_HEAD_WITH_CCFF = ("drop_context", "drop_primary", "project_context", "project_primary", "ccff", "cff")
_HEAD_WITHOUT_CCFF = ("drop_context", "project_context", "drop_primary", "cff", "project_primary")


# Descriptions


def description(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring the content of `run.json` up to date."""
    if stored.get("extra"):
        stored = stored | {"extras": [stored["extra"]]}
    config = stored.get("config")
    if not isinstance(config, dict) or "withhold" not in config and "scoring_context" in config:
        return stored
    config = {"scoring_context": config.get("context")} | config
    return stored | {"withheld": config.pop("withhold", 0.0), "config": config}


def config_file(settings: dict[str, Any], path: object) -> dict[str, Any]:
    """Bring the settings of a user's TOML file up to date."""
    if settings.get("withhold"):
        warn(
            f"{path} sets withhold, which a new run ignores: monitor = auto keeps patients back for phase 2."
        )
    return {name: value for name, value in settings.items() if name != "withhold"}


def summary(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Bring the content of a finished phase's `summary.json` up to date."""
    added = {"epochs_trained": stored.get("epochs"), "check": None}
    if "uses_context" not in stored:  # Only a model with context has scores without it.
        predictions = folder / "predictions.csv"
        added["uses_context"] = (
            predictions.exists() and b",masked" in predictions.read_bytes().partition(b"\n")[0]
        )
    return added | stored


def has_profile(format_version: int) -> bool:
    return format_version >= 3


def start_of(run: Run, parent: Run | None, fold: int) -> dict[str, Any]:
    """Find which model of its parent a fine-tuned fold took, by comparing their weights."""
    start = run.starting_weights(fold)
    for phase in reversed(parent.phases) if parent else ():
        assert parent
        for theirs in (one for one in parent.folds if parent.summary(one, phase)):
            arrays = parent.phase_weights(theirs, phase)
            has_them = all(name in start and np.array_equal(start[name], one) for name, one in arrays.items())
            # A start from phase 2 has phase 1's weights too, but also layers that phase 1 lacks.
            if has_them and set(start) <= set(parent.weights_after(theirs, phase)):
                digest = parent.summary(theirs, phase)["weights_digest"]
                return {"fold": theirs, "phase": phase, "weights_digest": digest}
    # The parent no longer has it. All that can be told is whether it went beyond phase 1.
    layers = [{name.partition("/")[0] for name in one} for one in (start, run.phase_weights(fold, 1))]
    return {"fold": fold, "phase": 1 if layers[0] <= layers[1] else 2, "weights_digest": ""}


# Images


def has_all_patients(run: Run, images: pd.DataFrame) -> bool:
    """Check the `images.csv` of a run that stored no count of them, by a fold's list of all the patients."""
    if run.description.records.images:
        return False
    folds = [fold for fold in run.folds if run.split(fold).exists()]
    return not folds or set(run.uses_of_patients(folds[0]).index) == set(images["patient_id"])


def with_group_column(run: Run, images: pd.DataFrame) -> pd.DataFrame:
    """Add each image's group.

    Such a run stored no lesion ids, so its records must tell, if they are there.
    """
    try:
        rows = run.find(run.description.records).rows
    except InputError:
        rows = images.assign(lesion_id="")
    return images.assign(group=np.asarray(with_groups(rows)["group"]))


def image_profile(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring a phase's profile of its images up to date. One that has no colours finds none reversed."""
    return {"colours": np.empty((0, 6)), "most_colour_ratio": np.inf} | stored


def identities_from_records(run: Run, records: Any) -> Identities | None:
    """Compute what a run now stores to recognise its images, if their records are still there."""
    try:
        return run.find(records).identities(run.config.inputs).compact()
    except (InputError, OSError):
        return None


def identities_from_names(run: Run) -> Identities:
    """Without its records, such a run knows its own images by their names and patient ids alone."""
    return Identities(run.images.reindex(columns=ID_COLUMNS, fill_value=""))


# Weights and checkpoints


def with_current_names(arrays: Arrays, architecture: str) -> Arrays:
    """Rename the arrays of a file of weights, or of a checkpoint, after the layers that now hold them."""
    renamed = {"neck/": "decoder/"} if architecture == "taxonomies" else _RENAMED

    def current(name: str) -> str:
        for section in "best/", "optimizer/":
            if name.startswith(section):
                return section + current(name.removeprefix(section))
        old = next((old for old in renamed if name.startswith(old)), None)
        return name if old is None or _is_numbered(name) else renamed[old] + name.removeprefix(old)

    return {current(name): array for name, array in arrays.items()}


def named_by_position(arrays: Arrays, names: Sequence[str]) -> Arrays:
    """Give version 1's numbered arrays their names.

    Args:
        arrays: Any arrays. Those that have names stay as they are, and take precedence, being the later ones.
        names: Those of the variables that are to be restored, in Keras's own order within each layer.

    Returns:
        The arrays by name.
    """
    if not any(map(_is_numbered, arrays)):
        return arrays
    layers = {name.partition("/")[0] for name in names}
    parts = {
        "backbone": ("backbone",),
        "neck": _POOLING,
        "classifier": ("classifier",),
        "head": ("standardise", *(_HEAD_WITH_CCFF if "ccff" in layers else _HEAD_WITHOUT_CCFF), *_HEAD_END),
        "context_neck": tuple(f"context_{layer}" for layer in _POOLING),
        "context_backbone": ("context_backbone",),
    }
    in_order = {
        part: [name for layer in own for name in names if name.startswith(f"{layer}/")]
        for part, own in parts.items()
    }
    moments = [
        f"optimizer/{name}/{kind}"
        for own in in_order.values()
        for name in own
        for kind in ("momentum", "velocity")
    ]
    in_order["optimizer"] = [
        name for name in ("optimizer/iterations", "optimizer/learning_rate", *moments) if name in names
    ]
    in_order["loss_scale"] = [name for name in ("loss_scale/steps", "loss_scale/scale") if name in names]
    found: Arrays = {}
    for part, own in in_order.items():
        if f"{part}/{len(own)}" not in arrays:  # With more arrays than variables, none fits.
            found |= {name: arrays[f"{part}/{n}"] for n, name in enumerate(own) if f"{part}/{n}" in arrays}
    return found | {name: array for name, array in arrays.items() if not _is_numbered(name)}


def checkpoint_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring the JSON within a checkpoint up to date."""
    return {name: value for name, value in stored.items() if name != "loss_scaled"}  # Only version 1 has it.


def _is_numbered(name: str) -> bool:
    return name.count("/") == 1 and name.partition("/")[2].isdecimal()
