"""`export`: a run's folds as one SavedModel with its model card, or as one Keras file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from jinja2 import Environment, PackageLoader

from ciffnet import __version__
from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.digits import bounded
from ciffnet.evaluation.operating_point import calibration_at
from ciffnet.evaluation.risk import Calibration
from ciffnet.inference.served_columns import argument_names
from ciffnet.inference.writing import write_saved_model
from ciffnet.runs.folder import Run, describe_choice
from ciffnet.runtime import engines
from ciffnet_support.atomic import atomic_write, require_unused, write_json, write_text
from ciffnet_support.errors import InputError, counted, listing
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike
from ciffnet_support.terminal import note

FORMAT_VERSION = 2
DESCRIPTION = "export.json"
CARD = "README.md"
_PARTS = ("saved_model.pb", "variables/variables.index", "variables/variables.data-*", CARD)


def export(
    run: PathLike,
    out: PathLike,
    *,
    fold: int | str = "all",
    phase: int | None = None,
    format: Literal["savedmodel", "keras"] = "savedmodel",
    sensitivity: float | None = None,
    prevalence: float | None = None,
) -> Path:
    """Write a model that averages the chosen folds. The arguments are `ciffnet export`'s flags."""
    opened, path = Run(run), Path(out)
    if format not in ("savedmodel", "keras"):
        raise InputError(f"--format must be savedmodel or keras, not {format!r}.")
    if format == "keras":
        if path.suffix != ".keras":
            raise InputError(f"With --format keras, --out must end in .keras, as {path.name}.keras does.")
        guard_outputs(files={"--out": path}, inputs=[run])
        model = load(run, fold, phase, sensitivity=sensitivity, prevalence=prevalence)
        with atomic_write(path) as draft:
            model.save(draft)
        return path
    if path.suffix == ".keras" and not path.is_dir():
        raise InputError(
            f"--out {path} names a Keras file, and a SavedModel is a folder. Add --format keras, or leave "
            "the ending out."
        )
    guard_outputs(folders={"--out": path})
    chosen = opened.trained(fold, phase)
    calibration = calibration_at(opened, chosen, sensitivity, prevalence)
    description = _describe(opened, chosen, calibration)
    stored = _stored_description(path)
    if isinstance(stored, dict) and stored.get("format_version") == 1 and not (sensitivity or prevalence):
        stored |= {key: description[key] for key in ("format_version", "calibration")}
        note(f"{path} is an export that gives no risks. For one that does, choose another --out.")
    repair = stored == description
    if repair:
        lost = [part for part in _PARTS if not any(file.stat().st_size for file in path.glob(part))]
        if not lost:
            note(f"{path} already holds this model.")
            return path
        note(f"{path} has lost {listing(lost)}, so the model is written again.")
    else:
        require_unused(path)
    note(f"Exporting {describe_choice(chosen)}.")
    engines.load()
    with atomic_write(path, repair=repair) as draft:
        write_saved_model(opened, chosen, calibration, draft)
        write_json(draft / DESCRIPTION, description)
        if not ((path / CARD).is_file() and (path / CARD).stat().st_size):  # Its owner may have added to it.
            write_text(draft / CARD, _card(opened, chosen, description))
    return path


def load(
    run: PathLike,
    fold: int | str = "all",
    phase: int | None = None,
    *,
    sensitivity: float | None = None,
    prevalence: float | None = None,
) -> Any:
    """The Keras model of a fold, or the mean of all trained ones. See docs/using-a-run.md."""
    opened = Run(run)
    chosen = opened.trained(fold, phase)
    calibration = calibration_at(opened, chosen, sensitivity, prevalence)
    engines.load()
    from ciffnet.inference.keras_model import compose
    from ciffnet.runs.networks import load_networks

    return compose(load_networks(opened, chosen), calibration)


def _describe(run: Run, chosen: Mapping[int, int], calibration: Calibration | None) -> dict[str, Any]:
    known = run.description.records
    return {
        "format_version": FORMAT_VERSION,
        **known.model_dump(include={"size", "geometry", "positive"}),
        **({"features": known.features} if known.features else {}),
        **({"inputs": _served_inputs(run)} if run.description.inputs else {}),
        "context": run.config.context if run.uses_context(chosen) else 0,
        "folds": run.describe(chosen),
        "calibration": calibration._asdict() if calibration else None,
    }


def _served_inputs(run: Run) -> list[dict[str, Any]]:
    columns = run.description.inputs
    return [
        {
            "name": name,
            "column": one.name,
            "type": "string" if one.classes else "float32",
            "classes": one.classes,
        }
        for name, one in zip(argument_names(columns), columns, strict=True)
    ]


def _stored_description(path: Path) -> Any:
    file = path / DESCRIPTION
    try:
        return json.loads(file.read_bytes()) if file.is_file() else None
    except ValueError as error:
        raise InputError(
            f"{file} is damaged: it is not JSON ({error}). Remove {path}, or choose another --out."
        ) from None


def _card(run: Run, chosen: Mapping[int, int], facts: Mapping[str, Any]) -> str:
    templates = Environment(loader=PackageLoader("ciffnet.inference", "."), keep_trailing_newline=True)
    templates.filters["as_text"] = _as_text
    return templates.get_template("model_card.md.j2").render(
        facts,
        version=__version__,
        config=run.config,
        models=describe_choice(chosen),
        images=run.images,
        extra=bool(run.description.extras),
        feature_names=run.description.records.feature_names,
        aucs=_held_out_aucs(run.out_of_fold(chosen)),
    )


def _as_text(text: str) -> str:
    """A user's words in a Markdown table, where they are neither markup nor a cell's end."""
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(text.split()))


def _held_out_aucs(predictions: pd.DataFrame) -> str:
    """That of all the folds together and, if there are several, of each."""

    def measured(rows: pd.DataFrame) -> dict[str, Any]:
        return Comparison(rows, {"model": rows["target"]}).figures("model")

    pooled = measured(predictions)
    interval = "with its 95% interval" if pooled["auc_ci"] else "with too few patients for an interval"
    words = f"{bounded(pooled)}, {interval}, on {counted(int(predictions['label'].sum()), 'positive')}"
    if predictions["fold"].nunique() > 1:
        by_fold = [f"{bounded(measured(own))} in fold {fold}" for fold, own in predictions.groupby("fold")]
        words += f". It is {', '.join(by_fold)}"
    return words
