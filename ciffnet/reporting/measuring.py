"""Every figure about a file of scores, a run's out-of-fold scores, or a run's scores on test records."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.evaluation import controls, diagnostics, risk
from ciffnet.evaluation.comparison import with_intervals
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import auc
from ciffnet.evaluation.operating_point import calibration_at
from ciffnet.reporting import notes
from ciffnet.reporting.external import External, score_external
from ciffnet.runs import lone_images, score_files
from ciffnet.runs.control_advice import lack_of_control
from ciffnet.runs.folder import Run
from ciffnet.runs.results import baseline_predictions, control_predictions, dice_of, models_of
from ciffnet.runs.score_files import ScoreFile
from ciffnet_support.paths import PathLike
from tfrecords_tools.records import Records

Scores = dict[str, np.ndarray]  # by the name of a model, control or baseline


class Options(NamedTuple):
    """The flags of `evaluate` that change its figures."""

    sensitivity: float | None
    prevalence: float | None
    resamples: int
    seed: int


class Evaluation(NamedTuple):
    """The figures, and what a report needs besides to draw them."""

    result: dict[str, Any]  # what `--json` prints
    rows: pd.DataFrame  # as `score_files` describes them
    scores: Scores  # in the order of the rows
    run: Run | None = None
    chosen: Mapping[int, int] = {}  # the run's models, as `Run.trained` gives them
    external: External | None = None


def of_file(name: str, file: ScoreFile, options: Options) -> Evaluation:
    """Evaluate anyone's scores. Their only control is the lesion count."""
    rows = lone_images.numbered(file.rows)
    scores = {"model": rows["score"].to_numpy(), "count_only": -rows["count"].to_numpy()}
    result = {
        "name": name,
        "score_column": file.column,
        "left_out": file.left_out,
        "positives_left_out": file.positives_left_out,
        **_ranking(rows, options),
        **_acting(rows, options.sensitivity or Config().sensitivity, options),
        "controls": controls.compare(rows, scores, options.resamples, options.seed),
    }
    result["notes"] = notes.about_file(result, rows)
    return Evaluation(result, rows, scores)


def of_run(run: Run, phase: int | None, test: PathLike | None, options: Options) -> Evaluation:
    """Evaluate a run out of fold, or on `test` records. Without a `phase`, it is the furthest reached."""
    phase = max(run.trained("all", phase).values())
    rows = lone_images.numbered(score_files.from_run(run, phase))
    chosen = run.trained("all", phase)
    calibration = calibration_at(run, chosen, options.sensitivity, options.prevalence)
    sensitivity = options.sensitivity or run.config.sensitivity
    uses_context = run.uses_context(chosen)
    result: dict[str, Any] = {
        "name": run.path.resolve().name,
        "operating_point": calibration._asdict() if calibration else None,
    }

    if test is None:
        external = None
        result |= _ranking(rows, options) | _acting(rows, sensitivity, options)
        scores = _stored_scores(run, phase, rows, uses_context)
    else:
        external = score_external(run, chosen, Records(test))
        result |= _about_test(external, rows)
        rows = lone_images.numbered(external.rows)
        result |= _ranking(rows, options) | _acting_as_the_run_would(rows, calibration, sensitivity, options)
        no_context = rows["no_context"].to_numpy() if "no_context" in rows else None
        scores = _model_and_controls(rows, no_context) | _with_other_contexts(rows)

    result["controls"] = controls.compare(rows, scores, options.resamples, options.seed)
    result["context_sizes"] = []
    if uses_context:
        context = run.config.context
        result["context_sizes"] = controls.by_context_size(rows, context, options.resamples, options.seed)
    lack = lack_of_control(run, chosen) if uses_context else None
    why_no_control = notes.why_no_control(lack) if lack else ""
    result["verdict"] = controls.verdict(result["controls"], uses_context, why_no_control)
    result["phase"] = phase

    if external is None:
        result |= _about_training(run, rows)
        result["notes"] = notes.about_folds(run, rows) + notes.about_run(result, rows)
    else:
        result["notes"] = external.notes + notes.about_run(result, rows)
    if lack and lack.is_unequal:
        result["notes"].append(notes.about_control(lack))
    return Evaluation(result, rows, scores, run, chosen, external)


def _ranking(rows: pd.DataFrame, options: Options) -> dict[str, Any]:
    """The figures of the scores as they are, with nothing fitted to them."""
    resamples, seed = options.resamples, options.seed
    folds = rows.groupby("fold") if "fold" in rows else []
    return {
        **with_intervals(rows, resamples, seed),
        "count_only_auc": auc(rows["label"], -rows["count"]),
        "resamples": resamples,
        "folds": {str(fold): with_intervals(own, resamples, seed) for fold, own in folds},
        "at_half": diagnostics.at_half(rows),
        "calibration": diagnostics.calibration(rows),
        "within_patient": diagnostics.within_patient(rows),
        "breakdown": diagnostics.breakdown(rows, resamples, seed),
    }


def _acting(rows: pd.DataFrame, sensitivity: float, options: Options) -> dict[str, Any]:
    """The figures of a threshold and risks that are fitted on the other patients."""
    risks = risk.cross_fitted(rows) if diagnostics.are_probabilities(rows) else None
    return {
        "at_sensitivity": diagnostics.at_sensitivity(rows, sensitivity, options.resamples, options.seed),
        "risk": diagnostics.of_risks(rows, risks),
    }


def _acting_as_the_run_would(
    rows: pd.DataFrame, calibration: risk.Calibration | None, sensitivity: float, options: Options
) -> dict[str, Any]:
    """The figures of the run's own threshold and risks, since those are what a new site would use."""
    threshold = calibration.threshold if calibration else None
    risks = calibration.risk(rows["score"]) if calibration else None
    calls = diagnostics.at_sensitivity(rows, sensitivity, options.resamples, options.seed, threshold)
    return {"at_sensitivity": calls, "risk": diagnostics.of_risks(rows, risks)}


def _stored_scores(run: Run, phase: int, rows: pd.DataFrame, uses_context: bool) -> Scores:
    """The model's scores, and those of each control and baseline that the run holds for all the rows."""
    no_context = _scores_for(rows, control_predictions(run, phase)) if uses_context else None
    found: dict[str, np.ndarray | None] = dict(_model_and_controls(rows, no_context))
    if phase != run.phases[0]:
        found["phase_1"] = _scores_for(rows, run.predictions(run.phases[0]))
    found |= _with_other_contexts(rows)
    for name, predictions in baseline_predictions(run).items():
        found[name] = _scores_for(rows, predictions)
    return {name: scores for name, scores in found.items() if scores is not None}


def _scores_for(rows: pd.DataFrame, predictions: pd.DataFrame) -> np.ndarray | None:
    """Stored predictions in the order of `rows`, or None unless they cover them all."""
    if not len(predictions) or not rows["image_name"].isin(predictions["image_name"]).all():
        return None
    return predictions.set_index("image_name")["target"][rows["image_name"]].to_numpy()


def _model_and_controls(rows: pd.DataFrame, no_context: np.ndarray | None) -> Scores:
    scores = {"model": rows["score"].to_numpy()}
    if no_context is not None:
        scores["no_context"] = no_context
        scores |= controls.plus_metadata(rows, scores["model"], no_context)
    scores["count_only"] = -rows["count"].to_numpy()
    return scores


def _with_other_contexts(rows: pd.DataFrame) -> Scores:
    """The same model's scores with its context masked, and with another patient's."""
    return {name: rows[name].to_numpy() for name in ("masked", "swapped") if name in rows}


def _about_test(external: External, own_rows: pd.DataFrame) -> dict[str, Any]:
    return {
        "test": external.records.path.resolve().name,
        "seen_in_training": external.left_out,
        "cohorts": {"run": diagnostics.cohort(own_rows), "test": diagnostics.cohort(external.rows)},
    }


def _about_training(run: Run, rows: pd.DataFrame) -> dict[str, Any]:
    first_phase = pd.DataFrame([run.summary(fold, 1) for fold in rows["fold"].unique()])
    means = first_phase[["training_auc", "auc"]].astype(float).mean().replace(np.nan, None)
    return {
        "models": {name: fold_aucs(frame) for name, frame in models_of(run).items()},
        "segmentation": dice_of(run),
        "phase_1_fit": {"training_auc": means["training_auc"], "held_out_auc": means["auc"]},
    }
