"""A later phase keeps its result only if that ranks unseen patients better than the earlier phase's did.

These trainers serve phases 2 and 3 under `monitor = "auto"`. They never look at the held-out fold.
docs/method.md gives the reasons.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import keras
import numpy as np
from scipy import stats

from ciffnet.data.sampling import Sampler
from ciffnet.models.ciffnet import FUSION_LOGITS
from ciffnet.models.network import Network
from ciffnet.runs import weights
from ciffnet.training.probe import PARTS
from ciffnet.training.trainer import Trainer
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.messages import logger
from tfrecords_tools.folds import balanced_split

_FACTORS = (1.0, 0.5, 0.25)  # Those on the fusion's logit among which the validation loss chooses.
# One-sided confidence levels. Phase 2 needs less, since a gain that barely passes gets a factor near 0.
_FUSION_CONFIDENCE, _END_TO_END_CONFIDENCE = 0.93, 0.975


class Gain(NamedTuple):
    """A paired difference in AUC, with its standard error over patients."""

    auc: float = 0.0
    standard_error: float = 0.0
    positives: int = 0
    degrees_of_freedom: int = 0

    @classmethod
    def of(cls, labels: np.ndarray, groups: np.ndarray, before: np.ndarray, after: np.ndarray) -> Self:
        """DeLong's method, with each patient's terms added up as in Obuchowski's (Biometrics 53, 1997)."""
        positive = labels == 1
        patients = min(len(np.unique(groups[own])) for own in (positive, ~positive))
        if patients < 2:
            return cls(positives=int(positive.sum()))
        terms = _share_of_pairs_right(positive, after) - _share_of_pairs_right(positive, before)
        gain = terms[positive].mean()
        by_patient = np.bincount(
            groups, (terms - gain) / np.where(positive, positive.sum(), (~positive).sum())
        )
        error = np.sqrt((by_patient**2).sum() * patients / (patients - 1))
        return cls(float(gain), float(error), int(positive.sum()), patients - 1)

    def share_beyond_noise(self, confidence: float) -> float:
        """Return 1 - (noise / gain)², or 0 if the gain is within its noise at this level of confidence."""
        if self.auc <= 0:
            return 0.0
        noise = stats.t.ppf(confidence, self.degrees_of_freedom) * self.standard_error
        return float(max(1 - (noise / self.auc) ** 2, 0))


def _share_of_pairs_right(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each lesion, the share of the other class against which it is ranked rightly."""
    others_below = stats.rankdata(scores)
    for own in positive, ~positive:
        others_below[own] -= stats.rankdata(scores[own])
    return np.where(positive, others_below / (~positive).sum(), 1 - others_below / positive.sum())


class _CheckedTrainer(Trainer):
    def gain_on(self, rows: np.ndarray, before: np.ndarray, after: np.ndarray) -> Gain:
        table = self.data.table.iloc[rows]
        return Gain.of(table["target"].to_numpy(), table["group"].to_numpy(), before, after)

    def report(self, gain: Gain, factor: float) -> None:
        """Record the decision in the phase's summary, and log it."""
        self.check = {"factor": factor, **gain._asdict()}
        evidence = (
            f"it changed the AUC by {gain.auc:+.3f} (standard error {gain.standard_error:.3f}) on unseen "
            f"training patients with {counted(gain.positives, 'positive')}"
        )
        if not gain.degrees_of_freedom:
            evidence = "too few training patients have a positive to check it on"
        if not factor:
            logger.info(f"{self.label} keeps phase {self.number - 1}'s scores, since {evidence}.")
        else:
            scaled = f", at {factor:.2f} of its strength" if round(factor, 2) < 1 else ""
            logger.info(f"{self.label} is kept{scaled}, since {evidence}.")


class FusionTrainer(_CheckedTrainer):
    """Phase 2 trains on all training patients, and is validated by cross-validation.

    Three more copies of the fusion train beside it, epoch by epoch, and each leaves out a third of the
    patients that phase 1 has not fitted. The copies share the one compiled step, so their weights and their
    optimisers' state take turns in its variables.
    """

    latest_epoch = 0

    def training_rows(self) -> np.ndarray:
        return np.union1d(self.split.train, self.split.validation)

    def validation_rows(self) -> np.ndarray:
        return self.cross_fitted["rows"] if self.cross_fitted else self.split.validation

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        rows, table = self.validation_rows(), self.data.table
        if self.cross_fitted:  # In the probe's own thirds, a left-out patient is new to both phases.
            self.part = self.cross_fitted["part"]
        else:
            groups, labels = (table[name].to_numpy()[rows] for name in ("group", "target"))
            self.part = balanced_split(groups, labels, PARTS, 0) if len(rows) else rows
        self.copies: dict[int, Sampler] = {
            int(part): replace(self.sampler, rows=np.setdiff1d(self.sampler.rows, rows[self.part == part]))
            for part in np.unique(self.part)
        }

    def fit(self, user_callbacks: Sequence[keras.callbacks.Callback]) -> int:
        rows = self.validation_rows()
        if not (self.epochs or self.is_inherited):  # The fusion's logit is still 0.
            return super().fit(user_callbacks)
        starting = weights.snapshot(self.trained_weights)
        self._scale_fusion(0)
        self.phase_1_logits = self._logits_by_part()
        weights.restore(self.trained_weights, starting, self.checkpoint)
        self.starting_logits = self._logits_by_part() if self.is_inherited else self.phase_1_logits

        epoch = super().fit(user_callbacks)
        gain, factor = Gain(), 0.0
        if len(rows):
            factor, logits = self._at_best_factor(epoch)
            gain = self.gain_on(rows, self.phase_1_logits, logits)
            factor *= gain.share_beyond_noise(_FUSION_CONFIDENCE)
        self._scale_fusion(factor)
        self.report(gain, factor)
        return epoch if factor else 0

    def run_epoch(
        self, sampler: Sampler, epoch: int, callbacks: keras.callbacks.CallbackList | None
    ) -> float:
        """Train the fusion itself for one epoch, and then each copy."""
        variables = weights.named(self.trained_layers, seeds=True) | self.step.optimizer.state()
        del variables["optimizer/learning_rate"]  # All follow one schedule.
        stored, rows = self.progress.cross_validation, self.validation_rows()
        at_start = weights.snapshot(variables)
        loss = super().run_epoch(sampler, epoch, callbacks)
        own, logits = weights.snapshot(variables), np.empty(len(rows))
        for part, copy in self.copies.items():
            for name, variable in variables.items():
                variable.assign(stored.get(f"copy{part}/{name}", at_start[name]))
            super().run_epoch(copy, epoch, None)
            stored |= {f"copy{part}/{name}": one for name, one in weights.snapshot(variables).items()}
            with self.averaged_weights():
                logits[self.part == part] = self.validator.logits(rows[self.part == part])
        for name, variable in variables.items():
            variable.assign(own[name])
        stored[f"logits{epoch + 1}"] = logits
        self.latest_epoch = epoch + 1
        return loss

    def validate(self) -> dict[str, float]:
        return self.validator.logs_of(self.validation_rows(), self._at_best_factor(self.latest_epoch)[1])

    def _at_best_factor(self, epoch: int) -> tuple[float, np.ndarray]:
        """Return the factor with the lowest loss after an epoch, and the validation logits with it."""
        logits = self.progress.cross_validation[f"logits{epoch}"] if epoch else self.starting_logits
        scaled = {
            factor: self.phase_1_logits + factor * (logits - self.phase_1_logits) for factor in _FACTORS
        }
        best = min(scaled, key=lambda factor: self.validator.loss(self.validation_rows(), scaled[factor]))
        return best, scaled[best]

    def _logits_by_part(self) -> np.ndarray:
        rows = self.validation_rows()
        logits = np.empty(len(rows))
        for part in self.copies:
            logits[self.part == part] = self.validator.logits(rows[self.part == part])
        return logits

    def _scale_fusion(self, factor: float) -> None:
        """Multiply what the fusion adds to phase 1's logit."""
        for variable in weights.of_layers(self.trained_weights, FUSION_LOGITS).values():
            variable.assign(factor * variable.numpy())


class EndToEndTrainer(_CheckedTrainer):
    """Phase 3 is too slow to cross-validate, so its best epoch must beat phase 2 on the validation split."""

    def fit(self, user_callbacks: Sequence[keras.callbacks.Callback]) -> int:
        if not (self.epochs or self.is_inherited):
            return super().fit(user_callbacks)
        starting, rows = weights.snapshot(self.trained_weights), self.validation_rows()
        epoch = super().fit(user_callbacks)
        trained, after = weights.snapshot(self.trained_weights), self._logits(rows)
        weights.restore(self.trained_weights, starting, self.checkpoint)
        self.network.copy_weights(
            self.phase.copy_prefix
        )  # With one extractor again, this is phase 2's model.
        gain = self.gain_on(rows, self._logits(rows), after)
        is_better = gain.share_beyond_noise(_END_TO_END_CONFIDENCE) > 0
        if is_better:
            weights.restore(self.trained_weights, trained, self.checkpoint)
        self.report(gain, float(is_better))
        return epoch if is_better else 0

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        return self.validator.logits(rows) if len(rows) else np.empty(0)


CHECKED_TRAINERS: dict[int, type[Trainer]] = {2: FusionTrainer, 3: EndToEndTrainer}
