"""From scores to risks, and one threshold at which to act."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, logit

from ciffnet.evaluation import intervals
from ciffnet.evaluation.cross_fitting import can_cross_fit, cross_predict, parts
from ciffnet.evaluation.metrics import defined, ratio, threshold_for
from ciffnet.evaluation.seeds import by_seed
from tfrecords_tools._support.errors import InputError

LARGEST_LOGIT = 16.0  # Beyond it, a probability in float32 is 1.
_LEAST_SLOPE = 1e-3


def log_odds(scores: ArrayLike) -> np.ndarray:
    return np.asarray(np.clip(logit(np.asarray(scores, float)), -LARGEST_LOGIT, LARGEST_LOGIT))


def check_shares(sensitivity: float | None, prevalence: float | None) -> None:
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise InputError(f"--sensitivity must be above 0 and at most 1, not {sensitivity}.")
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"--prevalence is a share between 0 and 1, such as 0.02 for 2%, not {prevalence}.")


class Calibration(NamedTuple):
    """The risk is `sigmoid(slope · logit(score) + intercept)`. Scores from `threshold` up are flagged."""

    slope: float
    intercept: float
    prevalence: float  # at which those risks hold
    sensitivity: float
    threshold: float
    positives: int  # that it was fitted on

    @classmethod
    def fit(cls, rows: pd.DataFrame, sensitivity: float) -> Self | None:
        """Fit the risks, and the threshold that reaches `sensitivity`. None if the rows are of one class."""
        positive = rows["label"].to_numpy() == 1
        threshold = threshold_for(positive, rows["score"], sensitivity)
        if threshold is None or positive.all():
            return None
        slope, intercept = _platt_scaling(log_odds(rows["score"]), positive)
        positives = int(positive.sum())
        return cls(slope, intercept, positives / len(rows), sensitivity, threshold, positives)

    def at(self, prevalence: float | None) -> Self:
        """For a site whose lesions look the same, but have another share of positives (Bayes's rule)."""
        if prevalence is None:
            return self
        shift = float(logit(prevalence) - logit(self.prevalence))
        return self._replace(intercept=self.intercept + shift, prevalence=prevalence)

    def risk(self, scores: ArrayLike) -> np.ndarray:
        return np.asarray(expit(self.slope * log_odds(scores) + self.intercept))


def _platt_scaling(logits: np.ndarray, positive: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of a logistic fit. Platt's softened labels keep it finite on few positives."""
    positives = int(positive.sum())
    negatives = len(positive) - positives
    soft_labels = np.where(positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre = float(logits.mean())
    inputs = np.column_stack([logits - centre, np.ones(len(logits))])

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        z = inputs @ line
        return float(np.sum(np.logaddexp(0, z) - soft_labels * z)), (expit(z) - soft_labels) @ inputs

    bounds = [(_LEAST_SLOPE, None), (None, None)]  # A higher score never means a lower risk.
    start = [1, logit(soft_labels.mean())]
    slope, height_at_centre = minimize(loss_and_gradient, start, jac=True, bounds=bounds).x.tolist()
    return slope, height_at_centre - slope * centre


def cross_fitted(rows: pd.DataFrame) -> np.ndarray | None:
    """Each row's risk, by a calibration on the other parts of the patients. None if those lack a class."""
    positive = rows["label"].to_numpy() == 1
    part = parts(rows)
    if not can_cross_fit(positive, part):
        return None
    logits = log_odds(rows["score"])

    def calibrate(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        slope, intercept = _platt_scaling(logits[training], positive[training])
        return expit(slope * logits[held_out] + intercept)

    return cross_predict(calibrate, part)


def calls(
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

    def counts_of(called: np.ndarray) -> list[list[np.ndarray]]:
        """Each figure is the share of right calls among some of the images."""
        is_right = positive == called
        among = positive, ~positive, called, ~called
        return [[np.bincount(patient, own & is_right), np.bincount(patient, own)] for own in among]

    # The counts are by figure, then right calls or all calls, then seed, then patient.
    counts = np.stack([counts_of(called) for called in by_seed(flagged)], axis=2)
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


def decision_curve(labels: np.ndarray, risks: np.ndarray) -> list[dict[str, float]]:
    """Net benefit (Vickers and Elkin, 2006) of acting from each risk up, and of acting on all."""
    highest = min(max(10 * labels.mean(), 0.05), 0.9)
    curve = []
    for risk in np.linspace(0, highest, 41)[1:]:
        # Whoever acts from this risk up values a false alarm at its odds, against 1 for a positive found.
        benefit = np.where(labels == 1, 1, -risk / (1 - risk))
        by_model = np.where(risks >= risk, benefit, 0)
        curve.append({"risk": float(risk), "model": float(by_model.mean()), "all": float(benefit.mean())})
    return curve
