"""Every figure about a file of scores, or about a run's seeds out of fold or on test records."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.evaluation import calibration, controls, diagnostics, subgroups
from ciffnet.evaluation.comparison import with_intervals
from ciffnet.evaluation.decisions import Decisions
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import auc
from ciffnet.evaluation.operating_point import calibration_at
from ciffnet.evaluation.risk import Calibration
from ciffnet.evaluation.seeds import by_seed, mean_over_seeds, spread_of_aucs
from ciffnet.reporting import notes, own_groups, run_scores
from ciffnet.reporting.external import External
from ciffnet.reporting.run_scores import Scores
from ciffnet.runs import score_files
from ciffnet.runs.controls import lack_of_control
from ciffnet.runs.folder import Run
from ciffnet.runs.group_order import in_fixed_order
from ciffnet.runs.named_files import folder_names
from ciffnet.runs.results import dice_of
from ciffnet.runs.results import models_of
from ciffnet.runs.score_files import ScoreFile
from tfrecords_tools.records import Records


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
    own_columns: dict[str, pd.Series]  # those of `--by`
    runs: Sequence[Run] = ()  # in the order of their seeds
    chosen: Mapping[int, int] = {}  # each run's models, as `Run.trained` gives them
    external: External | None = None
    file: ScoreFile | None = None


def of_file(name: str, file: ScoreFile, options: Options) -> Evaluation:
    """Evaluate anyone's scores. Their only control is the lesion count."""
    rows = in_fixed_order(file.rows)
    scores = {"model": by_seed(rows["score"]), "count_only": by_seed(-rows["count"])}
    decisions = Decisions.cross_fitted(rows, options.sensitivity or Config().sensitivity)
    own_columns = own_groups.of_rows(file.cells, rows)
    result = {
        "name": name,
        "score_column": file.column,
        "left_out": file.left_out,
        "positives_left_out": file.positives_left_out,
        **_figures([rows], scores, decisions, own_columns, options),
    }
    result["notes"] = notes.about_file(result, rows)
    return Evaluation(result, rows, scores, own_columns, file=file)


def of_runs(
    given: Sequence[Run], phase: int | None, test: Records | None, cells: pd.DataFrame, options: Options
) -> Evaluation:
    """Evaluate runs that differ in seed alone. Without a `phase`, it is the furthest reached.

    `cells` has the columns of `--by`, by the images' names.
    """
    runs = sorted(given, key=lambda run: run.config.seed)  # No figure depends on the order that was given.
    first = runs[0]
    phase = max(first.trained("all", phase).values())
    chosen = first.trained("all", phase)
    calibrations = [calibration_at(run, chosen, options.sensitivity, options.prevalence) for run in runs]
    each, scores, by_context_size, external = run_scores.of_seeds(runs, chosen, test)
    rows, wanted = each[0], options.sensitivity or first.config.sensitivity
    if external:
        decided = [_as_the_run_would(*pair, wanted) for pair in zip(each, calibrations, strict=True)]
    else:
        decided = [Decisions.cross_fitted(own, wanted) for own in each]
    own_columns = own_groups.of_rows(cells, rows)

    names, places = folder_names([run.path for run in given]), [runs.index(run) for run in given]
    points = [point._asdict() if point else None for point in calibrations]
    result: dict[str, Any] = {
        "name": ", ".join(names),
        "phase": phase,
        "seeds": {
            "runs": names,
            "values": [run.config.seed for run in given],
            **spread_of_aucs(rows["label"], scores["model"][places]),
            "operating_points": [points[place] for place in places],
        },
        "operating_point": points[0] if len(runs) == 1 else None,
        **_figures(each, scores, Decisions.of_seeds(decided), own_columns, options),
        "context_sizes": controls.by_context_size(rows, by_context_size, options.resamples, options.seed),
    }

    uses_context = first.uses_context(chosen)
    lacks = (lack_of_control(run, chosen) for run in runs if uses_context)
    lack = next(filter(None, lacks), None)
    why_no_control = notes.why_no_control(lack) if lack else ""
    result["verdict"] = controls.verdict(result["controls"], uses_context, why_no_control, len(runs))

    if external:
        result |= _about_test(external, in_fixed_order(score_files.from_run(first, phase)))
        result["notes"] = external.notes + notes.about_runs(result, rows, runs)
    else:
        result |= mean_over_seeds([_about_training(run, rows) for run in runs])
        result["notes"] = notes.about_folds(first, rows) + notes.about_runs(result, rows, runs)
    if lack and lack.is_unequal:
        result["notes"].append(notes.about_control(lack))
    return Evaluation(result, rows, scores, own_columns, runs, chosen, external)


def _figures(
    each: Sequence[pd.DataFrame],
    scores: Scores,
    decisions: Decisions,
    own_columns: Mapping[str, pd.Series],
    options: Options,
) -> dict[str, Any]:
    """Those that files and runs both have. `each` has every seed's rows."""
    rows, model, resampling = each[0], scores["model"], (options.resamples, options.seed)
    folds = rows.groupby("fold").indices if "fold" in rows else {}
    groupings = own_groups.groupings(rows, own_columns)
    return {
        **with_intervals(rows, *resampling, model),
        "count_only_auc": auc(rows["label"], -rows["count"]),
        "resamples": options.resamples,
        "folds": {
            str(fold): with_intervals(rows.iloc[own], *resampling, model[:, own])
            for fold, own in folds.items()
        },
        "at_half": mean_over_seeds([diagnostics.at_half(own) for own in each]),
        "calibration": calibration.in_bins(rows, model) if diagnostics.are_probabilities(rows) else None,
        "within_patient": mean_over_seeds([diagnostics.within_patient(own) for own in each]),
        "breakdown": subgroups.breakdown(rows, groupings, scores, decisions, *resampling),
        "at_sensitivity": decisions.at_sensitivity(rows, *resampling),
        "risk": decisions.of_risks(rows, *resampling),
        "controls": controls.compare(rows, scores, *resampling),
    }


def _as_the_run_would(rows: pd.DataFrame, fitted: Calibration | None, wanted: float) -> Decisions:
    """A new site would use the run's own threshold and risks. A run that has none gives no risks."""
    if fitted is None:
        return Decisions.cross_fitted(rows, wanted)._replace(risks=None)
    return Decisions.calibrated(rows, fitted)


def _about_test(external: External, own_rows: pd.DataFrame) -> dict[str, Any]:
    return {
        "test": external.records.path.resolve().name,
        "seen_in_training": external.left_out,
        "doubtful_pictures": external.doubtful_pictures,
        "cohorts": {
            "run": diagnostics.cohort(own_rows),
            "test": diagnostics.cohort(in_fixed_order(external.rows)),
        },
    }


def _about_training(run: Run, rows: pd.DataFrame) -> dict[str, Any]:
    first_phase = pd.DataFrame([run.summary(fold, 1) for fold in rows["fold"].unique()])
    means = first_phase[["training_auc", "auc"]].astype(float).mean().replace(np.nan, None)
    return {
        "models": {name: fold_aucs(frame) for name, frame in models_of(run).items()},
        "segmentation": dice_of(run),
        "phase_1_fit": {"training_auc": means["training_auc"], "held_out_auc": means["auc"]},
    }
