"""How well scores or risks agree with the share of positives among the lesions that get them."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit

from ciffnet.evaluation import intervals
from ciffnet.evaluation.metrics import defined
from ciffnet.evaluation.risk import log_odds
from ciffnet.evaluation.seeds import by_seed

_BINS = 10


def in_bins(rows: pd.DataFrame, probabilities: ArrayLike) -> dict[str, Any]:
    """Bins hold equal numbers of images: at 2% positives, bins of equal width would be nearly empty."""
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
            slope = _shares_of_fit(np.column_stack([logits, constant]), 0.0, positive, patient)
        if patients:
            intercept = _shares_of_fit(constant, logits, positive, patient)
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
    """If they do not, a steeper line always fits better, so there is no slope."""
    ours, theirs = logits[positive], logits[~positive]
    return bool(len(ours) and len(theirs) and ours.min() < theirs.max() and theirs.min() < ours.max())


def _shares_of_fit(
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
    line = minimize(loss_and_gradient, start, jac=True, hess=curvature, method="trust-exact").x
    residuals = positive - expit(inputs @ line + offset)
    influence = np.bincount(patient, residuals * (inputs @ np.linalg.pinv(curvature(line))[0]))
    return np.asarray(line[0] / len(influence) + influence)
