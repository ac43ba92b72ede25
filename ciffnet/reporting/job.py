"""`evaluate`: every figure about a run or a file of scores, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.evaluation import controls, diagnostics, risk
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, with_intervals
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import auc
from ciffnet.evaluation.operating_point import calibration_at
from ciffnet.reporting.external import score_external
from ciffnet.reporting.tables import OPTIMISTIC
from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet.runs.results import baseline_predictions, control_predictions, dice_of, models_of
from ciffnet_support.errors import InputError, counted, listing
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools.labels import Positive
from tfrecords_tools.records import Records

_MOST_RESAMPLES = 100_000
_FEW_POSITIVES = 100


def evaluate(
    run: PathLike | None = None,
    *,
    predictions: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
    report: PathLike | None = None,
    phase: int | None = None,
    sensitivity: float | None = None,
    resamples: int = 1000,
    seed: int = 0,
    records: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
    test: PathLike | None = None,
    prevalence: float | None = None,
) -> dict[str, Any]:
    """Return what `ciffnet evaluate --json` prints. The arguments are its flags."""
    tables = as_paths(table)
    if (run is None) == (predictions is None) or bool(predictions) != bool(tables):
        raise InputError("Give either --run, or --predictions with the --table that has their labels.")
    risk.check_shares(sensitivity, prevalence)
    if not (100 <= resamples <= _MOST_RESAMPLES and seed >= 0):
        raise InputError(f"--resamples must be from 100 to {_MOST_RESAMPLES}, and --seed 0 or more.")
    if positive not in (None, *get_args(Positive)):
        raise InputError(f"--positive must be {' or '.join(get_args(Positive))}, not {positive!r}.")
    needs = {
        "--phase": (phase is not None, "--run", run),
        "--records": (records is not None, "--run", run),
        "--test": (test is not None, "--run", run),
        "--prevalence": (prevalence is not None, "--test", test),
        "--column": (bool(columns), "--predictions", predictions),
        "--diagnosis": (bool(diagnoses), "--predictions", predictions),
        "--allow-missing": (allow_missing, "--predictions", predictions),
    }
    for flag, (given, partner, present) in needs.items():
        if given and not present:
            raise InputError(f"{flag} has a use only with {partner}. Leave it out.")
    guard_outputs(files={"--report": report}, inputs=[run, records, test, predictions, *tables])
    opened, external, calibration = None if run is None else Run(run), None, None
    if opened:
        _check_run(opened, positive, records)
        phase = max(opened.trained("all", phase).values())
        rows = score_files.from_run(opened, phase)
        result: dict[str, Any] = {"name": opened.path.resolve().name}
        chosen = opened.trained("all", phase)
        calibration = calibration_at(opened, chosen, sensitivity, prevalence)
        result["operating_point"] = calibration._asdict() if calibration else None
        if test is not None:
            external = score_external(opened, chosen, Records(test))
            result |= {"test": external.records.path.resolve().name, "seen_in_training": external.left_out}
            result["cohorts"] = {"run": diagnostics.cohort(rows), "test": diagnostics.cohort(external.rows)}
            rows = external.rows
    else:
        path = Path(predictions or "")
        read = score_files.from_file(path, tables, positive or "melanoma", columns, allow_missing, diagnoses)
        rows = read.rows
        result = {"name": path.name, "score_column": read.column, "left_out": read.left_out}
        result["positives_left_out"] = read.positives_left_out
    sensitivity = sensitivity or (opened.config if opened else Config()).sensitivity
    result |= _measure(rows, resamples, seed)
    if external:  # The run's own threshold and risks are put to the test, as a new site would use them.
        threshold, risks = (
            (calibration.threshold, calibration.risk(rows["score"])) if calibration else (None, None)
        )
    else:
        threshold, risks = None, risk.cross_fitted(rows) if diagnostics.are_probabilities(rows) else None
    result["at_sensitivity"] = diagnostics.at_sensitivity(rows, sensitivity, resamples, seed, threshold)
    result["risk"] = diagnostics.of_risks(rows, risks)
    scores = {"model": rows["score"].to_numpy(), "count_only": -rows["count"].to_numpy()}
    if opened and phase:
        scores = _control_scores(rows, None if external else opened, phase)
    result["controls"] = controls.compare(rows, scores, resamples, seed)
    if opened and phase:
        result |= _about_context(rows, opened.config.context, result["controls"], resamples, seed)
        result |= {"phase": phase} | ({} if external else _about_run(opened, rows))
    result["notes"] = (external.notes if external else []) + _notes(result, rows, opened)
    if report:
        from ciffnet.reporting.report import write_report

        write_report(result, rows, scores, opened, external or records, Path(report))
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


def _control_scores(rows: pd.DataFrame, run: Run | None, phase: int) -> dict[str, np.ndarray]:
    """By name, the scores of each control and baseline that `rows` has, or that `run` has for all of them."""
    scores = {"model": rows["score"].to_numpy()}

    def add(name: str, predictions: pd.DataFrame) -> None:
        if len(predictions) and rows["image_name"].isin(predictions["image_name"]).all():
            scores[name] = predictions.set_index("image_name")["target"][rows["image_name"]].to_numpy()

    if "no_context" in rows:
        scores["no_context"] = rows["no_context"].to_numpy()
    elif run and "masked" in rows:  # only a model that uses context has such scores
        add("no_context", control_predictions(run, phase))
    if "no_context" in scores:
        scores |= controls.plus_metadata(rows, scores["model"], scores["no_context"])
    scores["count_only"] = -rows["count"].to_numpy()
    if run and phase != run.phases[0]:
        add("phase_1", run.predictions(run.phases[0]))
    scores |= {name: rows[name].to_numpy() for name in ("masked", "swapped") if name in rows}
    for name, predictions in baseline_predictions(run).items() if run else ():
        add(name, predictions)
    return scores


def _measure(rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any]:
    folds = rows.groupby("fold") if "fold" in rows else []
    return {
        **with_intervals(rows, resamples, seed),
        "count_only_auc": auc(rows["label"], -rows["count"]),
        "resamples": resamples,
        "folds": {str(fold): with_intervals(part, resamples, seed) for fold, part in folds},
        "at_half": diagnostics.at_half(rows),
        "calibration": diagnostics.calibration(rows),
        "within_patient": diagnostics.within_patient(rows),
        "breakdown": diagnostics.breakdown(rows, resamples, seed),
    }


def _about_run(run: Run, rows: pd.DataFrame) -> dict[str, Any]:
    first = pd.DataFrame([run.summary(fold, 1) for fold in rows["fold"].unique()])
    means = first[["training_auc", "auc"]].astype(float).mean().replace(np.nan, None)
    return {
        "models": {name: fold_aucs(frame) for name, frame in models_of(run).items()},
        "segmentation": dice_of(run),
        "phase_1_fit": {"training_auc": means["training_auc"], "held_out_auc": means["auc"]},
    }


def _about_context(
    rows: pd.DataFrame, context: int, compared: dict[str, Any], resamples: int, seed: int
) -> dict[str, Any]:
    uses_context = "masked" in rows
    return {
        "context_sizes": controls.by_context_size(rows, context, resamples, seed) if uses_context else [],
        "verdict": controls.verdict(compared, uses_context),
    }


def _notes(result: dict[str, Any], rows: pd.DataFrame, run: Run | None) -> list[str]:
    notes = [] if run else _file_notes(result, rows)
    if run and "fold" in rows and rows["fold"].nunique() < len(run.folds):
        notes.append(
            f"Only fold {listing(rows['fold'].unique())} of {len(run.folds)} has reached this phase."
        )
    if run and "fold" in rows and run.config.monitor == "fold":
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
