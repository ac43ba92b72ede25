"""Computes all that `evaluate` returns, for a file of scores or for a run's seeds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.evaluation import controls, notes, run_scores, score_files, subgroups
from ciffnet.evaluation.calibration import Calibration, in_bins
from ciffnet.evaluation.comparison import with_intervals
from ciffnet.evaluation.metrics import (
    are_probabilities,
    at_half,
    auc,
    by_seed,
    describe_cohort,
    fold_aucs,
    mean_over_seeds,
    spread_of_aucs,
    within_patient,
)
from ciffnet.evaluation.model_scores import folder_names
from ciffnet.evaluation.operating_point import Decisions, calibration_at
from ciffnet.evaluation.run_scores import ExternalScores, Scores
from ciffnet.evaluation.score_files import ScoreFile, in_fixed_order
from ciffnet.runs.controls import lack_of_control
from ciffnet.runs.folder import Run
from ciffnet.runs.results import dice_of, models_of, repeated_models


class Options(NamedTuple):
    """The flags of `evaluate` that change its figures."""

    sensitivity: float | None
    prevalence: float | None
    resamples: int
    seed: int


class Evaluation(NamedTuple):
    """The figures, and what a report or a paper's files need besides."""

    result: dict[str, Any]  # what `--json` prints
    rows: pd.DataFrame  # as `score_files` describes them, with the first seed's scores
    scores: Scores  # in the order of the rows
    by_columns: dict[str, pd.Series]  # the columns of `--by`
    runs: Sequence[Run] = ()  # in the order of their seeds
    chosen: Mapping[int, int] = {}  # each run's models, as `Run.trained` gives them
    external: ExternalScores | None = None
    file: ScoreFile | None = None


def of_file(name: str, file: ScoreFile, cells: pd.DataFrame, options: Options) -> Evaluation:
    """Evaluate anyone's scores, whose only control is the lesion count. `cells` has the columns of `--by`."""
    rows = in_fixed_order(file.rows)
    scores = {"model": by_seed(rows["score"]), "count_only": by_seed(-rows["count"])}
    decisions = Decisions.cross_fitted(rows, options.sensitivity or Config().sensitivity)
    by_columns = subgroups.parse_columns(cells, rows)
    result = {
        "name": name,
        "score_column": file.column,
        "left_out": file.left_out,
        "positives_left_out": file.positives_left_out,
        **_figures([rows], scores, decisions, by_columns, options),
    }
    result["notes"] = notes.about_file(result, rows)
    return Evaluation(result, rows, scores, by_columns, file=file)


def of_runs(
    given: Sequence[Run],
    phase: int | None,
    cells: pd.DataFrame,
    options: Options,
    score_test: Callable[[Run, Mapping[int, int]], ExternalScores] | None = None,
) -> Evaluation:
    """Evaluate runs that differ in seed alone.

    Args:
        given: The runs, in the order in which the result lists them.
        phase: The phase to evaluate, or None for the last that was reached.
        cells: The text of the columns of `--by`, by image name.
        options: The flags that change the figures.
        score_test: Scores test records with a run's chosen models. Without it, the figures are out of fold.
    """
    runs = sorted(given, key=lambda run: run.config.seed)  # No figure depends on the order that was given.
    first = runs[0]
    phase = max(first.trained("all", phase).values())
    chosen = first.trained("all", phase)
    uses_context, wanted = first.uses_context(chosen), options.sensitivity or first.config.sensitivity
    calibrations = [calibration_at(run, chosen, options.sensitivity, options.prevalence) for run in runs]
    if score_test:
        externals = [score_test(run, chosen) for run in runs]
        external = externals[0]
        each, scores = run_scores.on_test_records(externals)
        decisions = [_as_deployed(*pair, wanted) for pair in zip(each, calibrations, strict=True)]
    else:
        external = None
        each, scores = run_scores.out_of_fold(runs, chosen)
        decisions = [Decisions.cross_fitted(own, wanted) for own in each]
    rows = each[0]
    by_columns = subgroups.parse_columns(cells, rows)
    by_context_size = run_scores.by_context_size(each, first.config.scoring_context) if uses_context else {}

    names, indices = folder_names([run.path for run in given]), [runs.index(run) for run in given]
    points = [point._asdict() if point else None for point in calibrations]
    result: dict[str, Any] = {
        "name": ", ".join(names),
        "phase": phase,
        "seeds": {
            "runs": names,
            "values": [run.config.seed for run in given],
            **spread_of_aucs(rows["label"], scores["model"][indices]),
            "operating_points": [points[index] for index in indices],
        },
        "operating_point": points[0] if len(runs) == 1 else None,
        **_figures(each, scores, Decisions.of_seeds(decisions), by_columns, options),
        "context_sizes": controls.by_context_size(rows, by_context_size, options.resamples, options.seed),
    }

    lack = next(filter(None, (lack_of_control(run, chosen) for run in runs if uses_context)), None)
    why_no_control = ""
    if lack:
        # The hint for an unequal control is long, so it gets a note of its own below.
        why_no_control = lack.reason if lack.is_unequal else f"{lack.reason}. {lack.hint.removesuffix('.')}"
    result["verdict"] = controls.verdict(result["controls"], uses_context, why_no_control, len(runs))

    if external:
        result |= _about_test(external, in_fixed_order(score_files.from_run(first, phase)))
        result["notes"] = external.notes + notes.about_runs(result, rows, runs)
    else:
        result |= mean_over_seeds([_about_training(run, rows) for run in runs])
        result["notes"] = notes.about_folds(first, rows) + notes.about_runs(result, rows, runs)
    result["notes"] += notes.about_checks(runs, chosen)
    if lack and lack.is_unequal:
        result["notes"].append(notes.about_control(lack))
    return Evaluation(result, rows, scores, by_columns, runs, chosen, external)


def _figures(
    each: Sequence[pd.DataFrame],
    scores: Scores,
    decisions: Decisions,
    by_columns: Mapping[str, pd.Series],
    options: Options,
) -> dict[str, Any]:
    """Compute the figures that files and runs have in common. `each` has every seed's rows."""
    rows, model, resampling = each[0], scores["model"], (options.resamples, options.seed)
    folds = rows.groupby("fold").indices if "fold" in rows else {}
    groupings = subgroups.groupings_of(rows, by_columns)
    return {
        **with_intervals(rows, *resampling, model),
        "count_only_auc": auc(rows["label"], -rows["count"]),
        "resamples": options.resamples,
        "folds": {
            str(fold): with_intervals(rows.iloc[own], *resampling, model[:, own])
            for fold, own in folds.items()
        },
        "at_half": mean_over_seeds([at_half(own) for own in each]),
        "calibration": in_bins(rows, model) if are_probabilities(rows) else None,
        "within_patient": mean_over_seeds([within_patient(own) for own in each]),
        "breakdown": subgroups.breakdown(rows, groupings, scores, decisions, *resampling),
        "at_sensitivity": decisions.at_sensitivity(rows, *resampling),
        "risk": decisions.of_risks(rows, *resampling),
        "controls": controls.compare(rows, scores, *resampling),
    }


def _as_deployed(rows: pd.DataFrame, fitted: Calibration | None, wanted: float) -> Decisions:
    """A new site would use the run's own threshold and risks. A run that has none gives no risks."""
    if fitted is None:
        return Decisions.cross_fitted(rows, wanted)._replace(risks=None)
    return Decisions.calibrated(rows, fitted)


def _about_test(external: ExternalScores, own_rows: pd.DataFrame) -> dict[str, Any]:
    return {
        "test": external.records.path.resolve().name,
        "seen_in_training": external.overlap,
        "doubtful_pictures": external.image_quality,
        "cohorts": {
            "run": describe_cohort(own_rows),
            "test": describe_cohort(in_fixed_order(external.rows)),
        },
    }


def _about_training(run: Run, rows: pd.DataFrame) -> dict[str, Any]:
    first_phase = pd.DataFrame([run.summary(fold, 1) for fold in rows["fold"].unique()])
    means = first_phase[["training_auc", "auc"]].astype(float).mean().replace(np.nan, None)
    return {
        "models": {name: fold_aucs(frame) for name, frame in models_of(run).items()},
        "repeated_models": repeated_models(run),
        "segmentation": dice_of(run),
        "phase_1_fit": {"training_auc": means["training_auc"], "held_out_auc": means["auc"]},
    }
