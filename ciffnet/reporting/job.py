"""`evaluate`: every figure about a run or a prediction file, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.evaluation import controls, diagnostics
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.intervals import with_intervals
from ciffnet.evaluation.metrics import auc
from ciffnet.reporting.tables import OPTIMISTIC
from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet.runs.results import baseline_predictions, control_predictions, models_of
from ciffnet_support.atomic import require_file_place
from ciffnet_support.errors import InputError, listing
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools.labels import Positive

_MOST_RESAMPLES = 100_000
_FEW_POSITIVES = 100


def evaluate(
    run: PathLike | None = None,
    *,
    predictions: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
    report: PathLike | None = None,
    phase: int | None = None,
    sensitivity: float = 0.9,
    resamples: int = 1000,
    seed: int = 0,
    records: PathLike | None = None,
    positive: Positive = "melanoma",
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return what `ciffnet evaluate --json` prints. The arguments are its flags."""
    tables = as_paths(table)
    if (run is None) == (predictions is None) or bool(predictions) != bool(tables):
        raise InputError("Give either --run, or --predictions with the --table that has their labels.")
    if not (0 < sensitivity <= 1 and 100 <= resamples <= _MOST_RESAMPLES and seed >= 0):
        raise InputError(
            f"--sensitivity must be above 0 and at most 1, --resamples from 100 to {_MOST_RESAMPLES}, and "
            "--seed 0 or more."
        )
    if report:
        require_file_place(Path(report), [*tables, *as_paths(predictions or [])])
    opened = None if run is None else Run(run)
    if opened:
        phase = max(opened.trained("all", phase).values())
        rows = score_files.from_run(opened, phase)
    else:
        rows = score_files.from_file(Path(predictions or ""), tables, positive, columns)
    result = {
        "name": (opened.path.resolve() if opened else Path(predictions or "")).name,
        **_measure(rows, sensitivity, resamples, seed),
    }
    scores = {"model": rows["target"].to_numpy(), "count_only": -rows["count"].to_numpy()}
    if opened and phase:
        scores = _control_scores(rows, opened, phase)
    result["controls"] = controls.compare(rows, scores, resamples, seed)
    if opened and phase:
        result |= _about_run(opened, phase, rows, result["controls"], resamples, seed)
    result["notes"] = _notes(rows, opened)
    if report:
        from ciffnet.reporting.report import write_report

        write_report(result, rows, scores, opened, records, Path(report))
    return result


def _control_scores(rows: pd.DataFrame, run: Run, phase: int) -> dict[str, np.ndarray]:
    """By name, the scores of each control and baseline that covers all of `rows`."""
    scores = {"model": rows["target"].to_numpy()}

    def add(name: str, predictions: pd.DataFrame) -> None:
        if len(predictions) and rows["image_name"].isin(predictions["image_name"]).all():
            scores[name] = predictions.set_index("image_name")["target"][rows["image_name"]].to_numpy()

    if "masked" in rows:  # only a model that uses context has such scores
        add("no_context", control_predictions(run, phase))
    if (
        "no_context" in scores
        and (combined := controls.with_metadata(rows, scores["no_context"])) is not None
    ):
        scores["no_context_plus_metadata"] = combined
    scores["count_only"] = -rows["count"].to_numpy()
    if phase != run.phases[0]:
        add("phase_1", run.predictions(run.phases[0]))
    scores |= {name: rows[name].to_numpy() for name in ("masked", "swapped") if name in rows}
    for name, predictions in baseline_predictions(run).items():
        add(name, predictions)
    return scores


def _measure(rows: pd.DataFrame, sensitivity: float, resamples: int, seed: int) -> dict[str, Any]:
    folds = rows.groupby("fold") if "fold" in rows else []
    return {
        **with_intervals(rows, resamples, seed),
        "count_only_auc": auc(rows["label"], -rows["count"]),
        "resamples": resamples,
        "folds": {str(fold): with_intervals(part, resamples, seed) for fold, part in folds},
        "at_half": diagnostics.at_half(rows),
        "at_sensitivity": diagnostics.at_sensitivity(rows, sensitivity),
        "calibration": diagnostics.calibration(rows),
        "within_patient": diagnostics.within_patient(rows),
        "breakdown": diagnostics.breakdown(rows, resamples, seed),
    }


def _about_run(
    run: Run, phase: int, rows: pd.DataFrame, compared: dict[str, Any], resamples: int, seed: int
) -> dict[str, Any]:
    uses_context = "masked" in rows
    first = pd.DataFrame([run.summary(fold, 1) for fold in rows["fold"].unique()])
    means = first[["training_auc", "auc"]].astype(float).mean().replace(np.nan, None)
    return {
        "phase": phase,
        "models": {name: fold_aucs(frame) for name, frame in models_of(run).items()},
        "phase_1_fit": {"training_auc": means["training_auc"], "held_out_auc": means["auc"]},
        "context_sizes": controls.by_context_size(rows, run.config.context, resamples, seed)
        if uses_context
        else [],
        "verdict": controls.verdict(compared, uses_context),
    }


def _notes(rows: pd.DataFrame, run: Run | None) -> list[str]:
    notes, positives = [], int(rows["label"].sum())
    if run and rows["fold"].nunique() < len(run.folds):
        notes.append(
            f"Only fold {listing(rows['fold'].unique())} of {len(run.folds)} has reached this phase."
        )
    if run and run.config.monitor == "fold":
        notes.append(OPTIMISTIC)
    if rows["label"].nunique() < 2:
        notes.append("The labels are all of one class, so AUC is undefined.")
    elif positives < _FEW_POSITIVES:
        notes.append(f"With {positives} positives, only large differences can show: read the intervals.")
    if (rows["count"] == 1).all():
        notes.append(
            "No patient has two images. If the table lacks patient ids, the intervals are too narrow."
        )
    if not diagnostics.are_probabilities(rows):
        notes.append("The scores are not between 0 and 1, so calibration and the 0.5 threshold are left out.")
    if run:
        notes.append(
            "Intervals cover the choice of patients. They do not cover training again with another seed."
        )
    return notes
