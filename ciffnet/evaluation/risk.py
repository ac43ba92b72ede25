"""From scores to risks, and one threshold at which to act."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, logit

from ciffnet.evaluation import intervals
from ciffnet.evaluation.folds import parts
from ciffnet.evaluation.metrics import defined, ratio, threshold_for
from ciffnet_support.errors import InputError

LARGEST_LOGIT = 16.0  # Beyond it, a probability in float32 is 1.
_LEAST_SLOPE = 1e-3
_BLOCK = 100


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
        """Platt's scaling, whose softened labels keep it finite on few positives. None for one class."""
        positive, x = rows["label"].to_numpy() == 1, log_odds(rows["score"])
        threshold, count = threshold_for(positive, rows["score"], sensitivity), int(positive.sum())
        if threshold is None or positive.all():
            return None
        soft = np.where(positive, (count + 1) / (count + 2), 1 / (len(x) - count + 2))
        inputs = np.column_stack([x - x.mean(), np.ones(len(x))])

        def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
            z = inputs @ line
            return float(np.sum(np.logaddexp(0, z) - soft * z)), (expit(z) - soft) @ inputs

        bounds = [(_LEAST_SLOPE, None), (None, None)]  # A higher score never means a lower risk.
        slope, height = minimize(loss, [1, logit(soft.mean())], jac=True, bounds=bounds).x.tolist()
        return cls(slope, height - slope * float(x.mean()), count / len(x), sensitivity, threshold, count)

    def at(self, prevalence: float | None) -> Self:
        """For a site whose lesions look the same, but have another share of positives (Bayes's rule)."""
        if prevalence is None:
            return self
        shift = float(logit(prevalence) - logit(self.prevalence))
        return self._replace(intercept=self.intercept + shift, prevalence=prevalence)

    def risk(self, scores: ArrayLike) -> np.ndarray:
        return np.asarray(expit(self.slope * log_odds(scores) + self.intercept))


def cross_fitted(rows: pd.DataFrame) -> np.ndarray | None:
    """Each part of the patients' risks, by a calibration on all the others."""
    part, risks = parts(rows), np.zeros(len(rows))
    for name in np.unique(part):
        if not (fitted := Calibration.fit(rows[part != name], 1)):
            return None
        risks[part == name] = fitted.risk(rows["score"][part == name])
    return risks


def calls(rows: pd.DataFrame, flagged: np.ndarray, resamples: int, seed: int) -> dict[str, Any]:
    """Sensitivity, specificity, PPV, NPV and lesions flagged per positive found, each with its interval."""
    positive, patient = rows["label"].to_numpy() == 1, pd.factorize(rows["patient_id"], sort=True)[0]
    among = {"sensitivity": positive, "specificity": ~positive, "ppv": flagged, "npv": ~flagged}
    counts = np.array(
        [[np.bincount(patient, one) for one in (own & (positive == flagged), own)] for own in among.values()]
    )
    draws = intervals.patient_weights(np.zeros(patient.max() + 1, int), resamples, seed, _BLOCK)
    resampled = np.concatenate([counts @ weights for weights in draws], axis=-1)
    rarer = min(len(np.unique(patient[side])) for side in (positive, ~positive))
    found: dict[str, Any] = {}
    for name, (right, every), again in zip(among, counts, resampled, strict=True):
        share, patients = (
            defined(float(ratio(right.sum(), every.sum()))),
            min(rarer, int(np.count_nonzero(every))),
        )
        found |= {name: share, f"{name}_ci": None}
        if share is not None and patients >= intervals.FEWEST_PATIENTS:
            half_width = intervals.margin(ratio(*again), patients)
            found[f"{name}_ci"] = intervals.share_interval(share, half_width, int(every.sum()), "share")
    ppv, bounds = found["ppv"], found["ppv_ci"]
    found["flagged_per_positive"] = 1 / ppv if ppv else None
    found["flagged_per_positive_ci"] = (
        [1 / bounds[1], 1 / bounds[0]] if ppv and bounds and bounds[0] else None
    )
    return found


def decision_curve(labels: np.ndarray, risks: np.ndarray) -> list[dict[str, float]]:
    """Net benefit (Vickers and Elkin, 2006) of acting from each risk up, and of acting on all."""
    highest = min(max(10 * labels.mean(), 0.05), 0.9)
    return [
        {"risk": float(risk), "model": float(np.mean(gain * (risks >= risk))), "all": float(np.mean(gain))}
        for risk in np.linspace(0, highest, 41)[1:]
        for gain in [np.where(labels == 1, 1, -risk / (1 - risk))]
    ]
