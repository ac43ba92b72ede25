"""A run's calibration and threshold, which come from its out-of-fold scores and are stored with it."""

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ciffnet.data.siblings import fewer_siblings
from ciffnet.evaluation.decisions import Decisions
from ciffnet.evaluation.risk import Calibration, check_shares
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import write_json


def calibration_at(
    run: Run,
    chosen: Mapping[int, int],
    sensitivity: float | None = None,
    prevalence: float | None = None,
    context: int | None = None,
) -> Calibration | None:
    """The stored one if it is of these very models and settings, and else one that is fitted now.

    `context` is the most siblings that each lesion is scored with, if not as trained.
    """
    check_shares(sensitivity, prevalence)
    wanted, column = sensitivity or run.config.sensitivity, _score_column(run, chosen, context)
    calibration = _stored(run, chosen, wanted, prevalence) if column == "target" else None
    if calibration is not None:
        return calibration
    calibration = _fit(run, chosen, wanted, column)
    if calibration is not None:
        return calibration.at(prevalence)
    if sensitivity or prevalence:
        raise InputError(f"{run.path} gives no risks, since its held-out images are all of one class.")
    return None


def _score_column(run: Run, chosen: Mapping[int, int], context: int | None) -> str:
    """Where the out-of-fold predictions have the scores with so many siblings."""
    if context in (None, run.config.context) or not run.uses_context(chosen):
        return "target"
    columns = {0: "masked"} | {count: f"context_{count}" for count in fewer_siblings(run.config.context)}
    if context not in columns:
        raise InputError(
            f"{run.path} has no held-out scores with --context {context}, so it cannot give risks for them. "
            f"Give --context {listing([*columns, run.config.context])}, or leave out --details and --report."
        )
    return columns[context]


def _stored(
    run: Run, chosen: Mapping[int, int], sensitivity: float, prevalence: float | None
) -> Calibration | None:
    if not run.calibration.exists():
        return None
    try:
        stored = json.loads(run.calibration.read_bytes())
        if stored and stored.pop("folds") == run.describe(chosen) and stored["sensitivity"] == sensitivity:
            return Calibration(**stored).at(prevalence)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{run.calibration} is damaged. Remove it, and it is fitted again.") from None
    return None


def _fit(
    run: Run, chosen: Mapping[int, int], sensitivity: float, column: str = "target"
) -> Calibration | None:
    return Calibration.fit(_held_out(run, chosen, column), sensitivity)


def _held_out(run: Run, chosen: Mapping[int, int], column: str) -> pd.DataFrame:
    rows = run.out_of_fold(chosen)
    # A fold that has not reached a phase with context has one score only.
    return rows.assign(score=rows[column].fillna(rows["target"]))


def held_out_calls(
    run: Run, chosen: Mapping[int, int], sensitivity: float, context: int | None = None
) -> dict[str, Any] | None:
    """How a threshold for that sensitivity fares on patients who played no part in its choice."""
    rows = _held_out(run, chosen, _score_column(run, chosen, context))
    return Decisions.cross_fitted(rows, sensitivity).at_sensitivity(rows, resamples=1000, seed=0)


def store_calibration(run: Run) -> None:
    """Fit and store the calibration of the models that `predict` and `export` use by default."""
    if not run.has_scores():
        return
    chosen = run.trained()
    if fitted := _fit(run, chosen, run.config.sensitivity):
        write_json(run.calibration, fitted._asdict() | {"folds": run.describe(chosen)})


def in_words(calibration: Calibration) -> str:
    return (
        f"Risks hold where {calibration.prevalence:.2%} of lesions are positive. Scores from "
        f"{calibration.threshold:.4g} up are flagged, which found at least "
        f"{calibration.sensitivity:.0%} of the run's {counted(calibration.positives, 'held-out positive')}."
    )
