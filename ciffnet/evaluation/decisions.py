"""Acting on scores: which lesions are flagged, what risk each is given, and how well both turn out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ciffnet.evaluation import calibration, risk
from ciffnet.evaluation.cross_fitting import cross_predict, parts
from ciffnet.evaluation.diagnostics import are_probabilities
from ciffnet.evaluation.metrics import threshold_for


class Decisions(NamedTuple):
    """The arrays have a row for each seed. They are None where they could not be fitted."""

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
        risks = risk.cross_fitted(rows) if are_probabilities(rows) else None
        return cls(
            wanted,
            by_row[first_of_each_part].tolist(),
            (scores >= by_row)[None],
            None if risks is None else risks[None],
        )

    @classmethod
    def calibrated(cls, rows: pd.DataFrame, fitted: risk.Calibration) -> Self:
        """By a threshold and a calibration that were fitted elsewhere."""
        scores = rows["score"].to_numpy()[None]
        return cls(fitted.sensitivity, [fitted.threshold], scores >= fitted.threshold, fitted.risk(scores))

    @classmethod
    def of_seeds(cls, each: Sequence["Decisions"]) -> Self:
        return cls(
            each[0].wanted,
            [threshold for one in each for threshold in one.thresholds],
            _stacked([one.flagged for one in each]),
            _stacked([one.risks for one in each]),
        )

    def at_sensitivity(self, rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any] | None:
        if self.flagged is None:
            return None
        return {
            "wanted": self.wanted,
            "thresholds": self.thresholds,
            "accuracy": float((self.flagged == (rows["label"].to_numpy() == 1)).mean()),
            **risk.calls(rows, self.flagged, resamples, seed),
        }

    def of_risks(self, rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any] | None:
        """How well calibrated the risks are, beside always saying these rows' share of positives."""
        if self.risks is None:
            return None
        found = calibration.in_bins(rows, self.risks)
        found["mean_risk"] = found.pop("mean_score")
        found["brier_of_prevalence"] = found["prevalence"] * (1 - found["prevalence"])
        found |= calibration.slope_and_intercept(rows, self.risks, resamples, seed)
        found["decision_curve"] = risk.decision_curve(rows["label"].to_numpy(), self.risks)
        return found


def _stacked(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    fitted = [one for one in arrays if one is not None]
    return np.vstack(fitted) if len(fitted) == len(arrays) else None
