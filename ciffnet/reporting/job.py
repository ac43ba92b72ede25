"""`evaluate`: every figure about a run or a file of scores, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from ciffnet.evaluation import controls, diagnostics
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, with_intervals
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import auc
from ciffnet.reporting.tables import OPTIMISTIC
from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet.runs.results import baseline_predictions, control_predictions, models_of
from ciffnet_support.errors import InputError, counted, listing
from ciffnet_support.outputs import guard_outputs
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
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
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
    if positive not in (None, *get_args(Positive)):
        raise InputError(f"--positive must be {' or '.join(get_args(Positive))}, not {positive!r}.")
    needs = {
        "--phase": (phase is not None, "--run", run),
        "--records": (records is not None, "--run", run),
        "--column": (bool(columns), "--predictions", predictions),
        "--diagnosis": (bool(diagnoses), "--predictions", predictions),
        "--allow-missing": (allow_missing, "--predictions", predictions),
    }
    for flag, (given, partner, present) in needs.items():
        if given and not present:
            raise InputError(f"{flag} has a use only with {partner}. Leave it out.")
    guard_outputs(files={"--report": report}, inputs=[run, records, predictions, *tables])
    opened = None if run is None else Run(run)
    if opened:
        _check_run(opened, positive, records)
        phase = max(opened.trained("all", phase).values())
        rows = score_files.from_run(opened, phase)
        result: dict[str, Any] = {"name": opened.path.resolve().name}
    else:
        path = Path(predictions or "")
        read = score_files.from_file(path, tables, positive or "melanoma", columns, allow_missing, diagnoses)
        rows = read.rows
        result = {"name": path.name, "score_column": read.column, "left_out": read.left_out}
        result["positives_left_out"] = read.positives_left_out
    result |= _measure(rows, sensitivity, resamples, seed)
    scores = {"model": rows["score"].to_numpy(), "count_only": -rows["count"].to_numpy()}
    if opened and phase:
        scores = _control_scores(rows, opened, phase)
    result["controls"] = controls.compare(rows, scores, resamples, seed)
    if opened and phase:
        result |= _about_run(opened, phase, rows, result["controls"], resamples, seed)
    result["notes"] = _notes(result, rows, opened)
    if report:
        from ciffnet.reporting.report import write_report

        write_report(result, rows, scores, opened, records, Path(report))
    return result


def _check_run(run: Run, positive: Positive | None, records: PathLike | None) -> None:
    stored = run.description.records
    if positive not in (None, stored.positive):
        raise InputError(
            f"--positive {positive}: {run.path} holds labels of --positive {stored.positive}. Leave the flag "
            "out, or give the run's scores as --predictions, with a --table."
        )
    if records is not None:
        run.find(stored, records)


def _control_scores(rows: pd.DataFrame, run: Run, phase: int) -> dict[str, np.ndarray]:
    """By name, the scores of each control and baseline that covers all of `rows`."""
    scores = {"model": rows["score"].to_numpy()}

    def add(name: str, predictions: pd.DataFrame) -> None:
        if len(predictions) and rows["image_name"].isin(predictions["image_name"]).all():
            scores[name] = predictions.set_index("image_name")["target"][rows["image_name"]].to_numpy()

    if "masked" in rows:  # only a model that uses context has such scores
        add("no_context", control_predictions(run, phase))
    if "no_context" in scores:
        scores |= controls.plus_metadata(rows, scores["model"], scores["no_context"])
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


def _notes(result: dict[str, Any], rows: pd.DataFrame, run: Run | None) -> list[str]:
    notes = [] if run else _file_notes(result, rows)
    if run and rows["fold"].nunique() < len(run.folds):
        notes.append(
            f"Only fold {listing(rows['fold'].unique())} of {len(run.folds)} has reached this phase."
        )
    if run and run.config.monitor == "fold":
        notes.append(OPTIMISTIC)
    if rows["label"].nunique() < 2:
        notes.append("The labels are all of one class, so AUC is undefined.")
    else:
        notes += _interval_notes(result)
    if (rows["count"] == 1).all():
        notes.append(
            "No patient has two images. If the table lacks patient ids, the intervals are too narrow."
        )
    if not diagnostics.are_probabilities(rows):
        notes.append("The scores are not between 0 and 1, so calibration and the 0.5 threshold are left out.")
    if run and result["auc_ci"]:
        notes.append(
            "Intervals cover the choice of patients. They do not cover training again with another seed."
        )
    return notes


def _file_notes(result: dict[str, Any], rows: pd.DataFrame) -> list[str]:
    notes = [f"The scores are from column {result['score_column']}."]
    if result["left_out"]:
        notes.append(
            f"Left out for want of a score: {counted(result['left_out'], 'row')} of the table, "
            f"{result['positives_left_out']:,} positive. Lesion counts are from the whole table."
        )
    if rows["score"].isin([0, 1]).all():
        notes.append(
            "The scores are only 0 and 1, so they are taken as the model's yes-or-no calls, and AUC is the "
            "mean of sensitivity and specificity."
        )
    if result["auc"] is not None and result["auc"] < 0.5:
        notes.append("AUC is under 0.5. Check that a higher score in that column means positive.")
    return notes


def _interval_notes(result: dict[str, Any]) -> list[str]:
    if not result["auc_ci"]:
        have = f"{result['positive_patients']:,} of {counted(result['patients'], 'patient')}"
        return [f"No intervals: {WHY_NO_INTERVAL}. The positives here are from {have}."]
    notes, positives = [], result["positives"]
    if positives < _FEW_POSITIVES:
        notes.append(f"With {positives} positives, only large differences can show: read the intervals.")
    groups = [one for kind in (result["folds"], *result["breakdown"].values()) for one in kind.values()]
    if any(one["auc"] is not None and not one["auc_ci"] for one in groups):
        notes.append(f"Some folds or subgroups have no interval: {WHY_NO_INTERVAL}.")
    return notes
