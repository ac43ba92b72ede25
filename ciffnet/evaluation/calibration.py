"""Calibration: turning scores into risks, and measuring how well risks match the observed outcomes."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy  # It imports `optimize` on first use, and `predict` seldom needs that.
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from ciffnet.evaluation import intervals
from ciffnet.evaluation.cross_fitting import can_cross_fit, cross_predict, parts
from ciffnet.evaluation.metrics import by_seed, defined, threshold_for

LARGEST_LOGIT = 16.0  # Beyond it, a probability in float32 is 1.
_LEAST_SLOPE = 1e-3

_BINS = 10


def log_odds(scores: ArrayLike) -> np.ndarray:
    return np.asarray(np.clip(logit(np.asarray(scores, float)), -LARGEST_LOGIT, LARGEST_LOGIT))


class Calibration(NamedTuple):
    """The risk is `sigmoid(slope · logit(score) + intercept)`. Scores from `threshold` up are flagged."""

    slope: float
    intercept: float
    prevalence: float  # for which the risks are calibrated
    sensitivity: float  # at which the threshold aims
    threshold: float
    positives: int  # how many positives it was fitted on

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
        """Adjust the risks, by Bayes's rule, to a site with similar lesions and another prevalence."""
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
    slope, height_at_centre = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, bounds=bounds
    ).x.tolist()
    return slope, height_at_centre - slope * centre


def folds_disagree(rows: pd.DataFrame) -> bool:
    """Tell whether the scores vary more between the folds' models than between one model's lesions.

    That happens where the models learnt almost nothing. A score then mostly says which model gave it, so a
    threshold acts differently on each fold's scores and on their mean.

    Args:
        rows: Out-of-fold scores, with their `fold`.

    Returns:
        Whether the variance of the logits between folds exceeds that within them.
    """
    logits = pd.Series(log_odds(rows["score"]))
    of_fold = logits.groupby(rows["fold"].to_numpy()).transform("mean")
    return bool(of_fold.var() > (logits - of_fold).var())


def cross_fitted_risks(rows: pd.DataFrame) -> np.ndarray | None:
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


def in_bins(rows: pd.DataFrame, probabilities: ArrayLike) -> dict[str, Any]:
    """The Brier score, the expected calibration error, and the bins of a reliability diagram.

    The bins hold equal numbers of images, since at a prevalence of 2% bins of equal width are nearly empty.
    """
    labels, seeds = rows["label"].to_numpy(), by_seed(probabilities)
    binned = [_binned(labels, own) for own in seeds]
    errors = [np.abs(own["predicted"] - own["observed"]).sum() / len(labels) for own in binned]
    totals = pd.concat(binned).groupby(level=0).sum()
    bins = totals.div(totals["images"], axis=0)
    bins["images"] = (totals["images"] / len(seeds)).round().astype(int)
    return {
        "brier": float(((seeds - labels) ** 2).mean()),
        "ece": float(np.mean(errors)),
        "mean_score": float(seeds.mean()),
        "prevalence": float(labels.mean()),
        "bins": bins.to_dict("records"),
    }


def _binned(labels: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """Each bin's images, and how many positives are `predicted` and `observed` among them."""
    images = pd.DataFrame({"images": 1, "predicted": probabilities, "observed": labels.astype(float)})
    tenth = (images["predicted"].rank(method="min") - 1) * _BINS // len(images)
    return images.groupby(tenth).sum()


def slope_and_intercept(rows: pd.DataFrame, risks: ArrayLike, resamples: int, seed: int) -> dict[str, Any]:
    """Cox's calibration slope, and the intercept with that slope held at 1, each with its interval.

    A slope under 1 means that the risks are too extreme, and an intercept under 0 that they are too high.
    """
    positive = rows["label"].to_numpy() == 1
    patient = intervals.patient_numbers(rows)
    patients = intervals.patients_of_rarer_class(patient, positive)
    constant = np.ones((len(rows), 1))
    slopes, intercepts = [], []
    for logits in log_odds(by_seed(risks)):
        slope = intercept = np.full(patient.max() + 1, np.nan)
        if _classes_overlap(logits, positive):
            slope = _coefficient_by_patient(np.column_stack([logits, constant]), 0.0, positive, patient)
        if patients:
            intercept = _coefficient_by_patient(constant, logits, positive, patient)
        slopes.append(slope)
        intercepts.append(intercept)

    found: dict[str, Any] = {}
    resampled = intervals.resampled_sums(np.array([slopes, intercepts]), resamples, seed)
    for name, values in zip(("calibration_slope", "calibration_intercept"), resampled, strict=True):
        value, bounds = defined(values[:, 0].mean()), None
        if value is not None and patients >= intervals.FEWEST_PATIENTS:
            half_width = intervals.margin(patients, values)
            bounds = [value - half_width, value + half_width]
        found |= {name: value, f"{name}_ci": bounds}
    return found


def _classes_overlap(logits: np.ndarray, positive: np.ndarray) -> bool:
    """Without overlap, a steeper line always fits better, so the slope is undefined."""
    of_positives, of_negatives = logits[positive], logits[~positive]
    if not (len(of_positives) and len(of_negatives)):
        return False
    return bool(of_positives.min() < of_negatives.max() and of_negatives.min() < of_positives.max())


def _coefficient_by_patient(
    inputs: np.ndarray, offset: np.ndarray | float, positive: np.ndarray, patient: np.ndarray
) -> np.ndarray:
    """A logistic regression's first coefficient, as a sum with a term for each patient.

    A term is an equal share plus the patient's influence. So the sum over a resample of the patients is, to
    first order, what a new fit would give. It costs far less, and is finite where a resample lacks a class.
    """

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ line + offset
        return float(np.sum(np.logaddexp(0, logits) - positive * logits)), (expit(logits) - positive) @ inputs

    def curvature(line: np.ndarray) -> np.ndarray:
        fitted = expit(inputs @ line + offset)
        return np.asarray(inputs.T * (fitted * (1 - fitted)) @ inputs)

    start = np.zeros(inputs.shape[1])
    line = scipy.optimize.minimize(loss_and_gradient, start, jac=True, hess=curvature, method="trust-exact").x
    residuals = positive - expit(inputs @ line + offset)
    influence = np.bincount(patient, residuals * (inputs @ np.linalg.pinv(curvature(line))[0]))
    return np.asarray(line[0] / len(influence) + influence)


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
