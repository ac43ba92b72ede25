"""The operating point: the threshold from which lesions are flagged, and the risks that they are given.

A run's operating point is fitted on its out-of-fold scores, and is stored with the run.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ciffnet.data.siblings import fewer_siblings
from ciffnet.evaluation import intervals
from ciffnet.evaluation.calibration import (
    Calibration,
    cross_fitted_risks,
    decision_curve,
    folds_disagree,
    in_bins,
    slope_and_intercept,
)
from ciffnet.evaluation.cross_fitting import cross_predict, parts
from ciffnet.evaluation.metrics import are_probabilities, by_seed, defined, ratio, threshold_for
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import write_json


class Decisions(NamedTuple):
    """Which lesions are flagged, and the risk that each is given.

    The arrays have a row for each seed. They are None where they could not be fitted.
    """

    wanted: float  # the sensitivity that the thresholds aim at
    thresholds: list[float]
    flagged: np.ndarray | None
    risks: np.ndarray | None

    @classmethod
    def cross_fitted(cls, rows: pd.DataFrame, wanted: float) -> Self:
        """Each part of the patients gets the threshold and the calibration that suit the other parts."""
        labels, scores, part = rows["label"].to_numpy(), rows["score"].to_numpy(), parts(rows)

        def choose_threshold(training: np.ndarray, held_out: np.ndarray) -> float:
            chosen = threshold_for(labels[training], scores[training], wanted)
            return np.nan if chosen is None else chosen

        by_row = cross_predict(choose_threshold, part)
        if np.isnan(by_row).any():
            return cls(wanted, [], None, None)
        first_of_each_part = np.unique(part, return_index=True)[1]
        risks = cross_fitted_risks(rows) if are_probabilities(rows) else None
        return cls(
            wanted,
            by_row[first_of_each_part].tolist(),
            (scores >= by_row)[None],
            None if risks is None else risks[None],
        )

    @classmethod
    def calibrated(cls, rows: pd.DataFrame, fitted: Calibration) -> Self:
        """Apply a threshold and a calibration that were fitted on other data."""
        scores = rows["score"].to_numpy()[None]
        return cls(fitted.sensitivity, [fitted.threshold], scores >= fitted.threshold, fitted.risk(scores))

    @classmethod
    def of_seeds(cls, each: Sequence["Decisions"]) -> Self:
        """Join several seeds' decisions on the same rows."""
        return cls(
            each[0].wanted,
            [threshold for one in each for threshold in one.thresholds],
            _stacked([one.flagged for one in each]),
            _stacked([one.risks for one in each]),
        )

    def at_sensitivity(self, rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any] | None:
        """Measure how well the flags agree with the labels."""
        if self.flagged is None:
            return None
        return {
            "wanted": self.wanted,
            "thresholds": self.thresholds,
            "accuracy": float((self.flagged == (rows["label"].to_numpy() == 1)).mean()),
            **threshold_metrics(rows, self.flagged, resamples, seed),
        }

    def of_risks(self, rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any] | None:
        """Measure how well calibrated the risks are, beside always predicting the rows' prevalence."""
        if self.risks is None:
            return None
        found = in_bins(rows, self.risks)
        found["mean_risk"] = found.pop("mean_score")
        found["brier_of_prevalence"] = found["prevalence"] * (1 - found["prevalence"])
        found |= slope_and_intercept(rows, self.risks, resamples, seed)
        found["decision_curve"] = decision_curve(rows["label"].to_numpy(), self.risks)
        return found


def _stacked(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    fitted = [one for one in arrays if one is not None]
    return np.vstack(fitted) if len(fitted) == len(arrays) else None


def threshold_metrics(
    rows: pd.DataFrame, flagged: np.ndarray, resamples: int, seed: int, rarer_patients: int | None = None
) -> dict[str, Any]:
    """Sensitivity, specificity, PPV, NPV and lesions flagged per positive found, each with its interval.

    For a subgroup, `rarer_patients` counts the rarer class in its whole cohort, on which the threshold rests.
    A subgroup with no positive then still has an interval for its specificity.
    """
    positive = rows["label"].to_numpy() == 1
    patient = intervals.patient_numbers(rows)
    if rarer_patients is None:
        rarer_patients = intervals.patients_of_rarer_class(patient, positive)
    names = "sensitivity", "specificity", "ppv", "npv"

    def counts_of(is_flagged: np.ndarray) -> list[list[np.ndarray]]:
        """Each figure is the share of right predictions among some of the images."""
        is_right = positive == is_flagged
        among = positive, ~positive, is_flagged, ~is_flagged
        return [[np.bincount(patient, own & is_right), np.bincount(patient, own)] for own in among]

    # The counts are by figure, then right predictions or all predictions, then seed, then patient.
    counts = np.stack([counts_of(is_flagged) for is_flagged in by_seed(flagged)], axis=2)
    resampled_counts = intervals.resampled_sums(counts, resamples, seed)

    found: dict[str, Any] = {}
    for name, (_, every), resampled in zip(names, counts, resampled_counts, strict=True):
        values = ratio(*resampled)
        share = defined(values[:, 0].mean())
        patients = min(rarer_patients, int(np.count_nonzero(every, axis=1).min()))
        found |= {name: share, f"{name}_ci": None}
        if share is not None and patients >= intervals.FEWEST_PATIENTS:
            half_width, images = intervals.margin(patients, values), int(every.sum(axis=1).mean())
            found[f"{name}_ci"] = intervals.share_interval(share, half_width, images, "share")
    return found | _flagged_per_positive(found["ppv"], found["ppv_ci"])


def _flagged_per_positive(ppv: float | None, bounds: intervals.Interval) -> dict[str, Any]:
    """The inverse of the PPV and of its interval, where those are above 0."""
    inverse, inverse_bounds = None, None
    if ppv:
        inverse = 1 / ppv
        if bounds and bounds[0]:
            inverse_bounds = [1 / bounds[1], 1 / bounds[0]]
    return {"flagged_per_positive": inverse, "flagged_per_positive_ci": inverse_bounds}


def check_sensitivity_and_prevalence(sensitivity: float | None, prevalence: float | None) -> None:
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise InputError(f"--sensitivity must be above 0 and at most 1, not {sensitivity}.")
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"--prevalence is a share between 0 and 1, such as 0.02 for 2%, not {prevalence}.")


def calibration_at(
    run: Run,
    chosen: Mapping[int, int],
    sensitivity: float | None = None,
    prevalence: float | None = None,
    context: int | None = None,
) -> Calibration | None:
    """Get the calibration of a run's models: the stored one if it matches, and else one that is fitted now.

    Args:
        run: A trained run.
        chosen: The phase of each fold's model, as `Run.trained` gives it.
        sensitivity: The sensitivity at which the threshold aims. The default is the run's setting.
        prevalence: The prevalence for which risks are given. The default is that of the run's data.
        context: The most siblings that a lesion is scored with. The default is as in training.

    Returns:
        The calibration, or None if the held-out images are all of one class.
    """
    check_sensitivity_and_prevalence(sensitivity, prevalence)
    wanted, column = sensitivity or run.config.sensitivity, _score_column(run, chosen, context)
    calibration = _stored(run, chosen, wanted, prevalence) if column == "target" else None
    if calibration is not None:
        return calibration
    calibration = Calibration.fit(_held_out(run, chosen, column), wanted)
    if calibration is not None:
        return calibration.at(prevalence)
    if sensitivity or prevalence:
        raise InputError(f"{run.path} gives no risks, since its held-out images are all of one class.")
    return None


def _score_column(run: Run, chosen: Mapping[int, int], context: int | None) -> str:
    """The column of the out-of-fold predictions that holds the scores with so many siblings."""
    if context in (None, run.config.scoring_context) or not run.uses_context(chosen):
        return "target"
    columns = {0: "masked"} | {
        count: f"context_{count}" for count in fewer_siblings(run.config.scoring_context)
    }
    if context not in columns:
        raise InputError(
            f"{run.path} has no held-out scores with --context {context}, so it cannot give risks for them. "
            f"Give --context {listing([*columns, run.config.scoring_context])}, or leave out --details "
            "and --report."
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


def _held_out(run: Run, chosen: Mapping[int, int], column: str) -> pd.DataFrame:
    rows = run.out_of_fold(chosen)
    # A fold that has not reached a phase with context has one score only.
    return rows.assign(score=rows[column].fillna(rows["target"]))


def store_calibration(run: Run) -> None:
    """Fit and store the calibration of the models that `predict` and `export` use by default."""
    if not run.has_scores():
        return
    chosen = run.trained()
    if fitted := Calibration.fit(_held_out(run, chosen, "target"), run.config.sensitivity):
        write_json(run.calibration, fitted._asdict() | {"folds": run.describe(chosen)})


def held_out_accuracy(
    run: Run, chosen: Mapping[int, int], calibration: Calibration, context: int
) -> dict[str, Any] | None:
    """Measure the run's threshold on patients who played no part in its choice, if that can be done.

    The result's `ppv_at_prevalence` is the share of flags that are right at the calibration's prevalence.
    """
    rows = _held_out(run, chosen, _score_column(run, chosen, context))
    found = Decisions.cross_fitted(rows, calibration.sensitivity).at_sensitivity(rows, resamples=1000, seed=0)
    if found is None or folds_disagree(rows):
        return None
    true_flags = calibration.prevalence * found["sensitivity"]
    false_flags = (1 - calibration.prevalence) * (1 - found["specificity"])
    return found | {"ppv_at_prevalence": true_flags / (true_flags + false_flags) if true_flags else 0.0}


def describe_calibration(calibration: Calibration) -> str:
    """Say for which prevalence the risks are calibrated, and which scores are flagged."""
    return (
        f"Risks are calibrated for a prevalence of {100 * calibration.prevalence:.3g}%. Scores of "
        f"{calibration.threshold:.4g} or more are flagged. That threshold was chosen to find "
        f"{calibration.sensitivity:.0%} of the run's {counted(calibration.positives, 'positive')}."
    )
