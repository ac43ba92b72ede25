"""A later phase keeps its result only if that ranks unseen patients better than the earlier phase's did.

These trainers serve phases 2 and 3 under `monitor = "auto"`. They never look at the held-out fold.
docs/method.md gives the reasons.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import keras
import numpy as np
import scipy  # It imports `stats`, which is slow, on first use.

from ciffnet.data.sampling import Sampler
from ciffnet.data.siblings import EMPTY
from ciffnet.evaluation.metrics import auc
from ciffnet.models.ciffnet import FUSION_LOGITS
from ciffnet.models.network import Network
from ciffnet.runs import weights
from ciffnet.training.probe import PARTS
from ciffnet.training.trainer import Trainer
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.messages import logger
from tfrecords_tools.folds import balanced_split
from tfrecords_tools.labels import UNLABELLED

_FACTORS = (1.0, 0.5, 0.25)  # The validation loss chooses one of these to multiply the fusion's logit by.
# One-sided confidence levels. Phase 2 needs less, since a gain that barely passes gets a factor near 0.
_FUSION_CONFIDENCE, _END_TO_END_CONFIDENCE = 0.93, 0.975
_STANDARD_ERRORS = 2  # The weight of the siblings' mean logit is 0 unless it is this far from 0.


class Gain(NamedTuple):
    """How much better some logits rank the lesions than others do.

    Attributes:
        auc_before: The earlier phase's AUC.
        auc_after: The later phase's.
        t: The gain over its standard error, in which each patient counts once.
        patients: Those of the rarer class. With fewer than two, nothing is measured.
    """

    auc_before: float = 0.0
    auc_after: float = 0.0
    t: float = 0.0
    patients: int = 0

    @classmethod
    def of(cls, labels: np.ndarray, groups: np.ndarray, before: np.ndarray, after: np.ndarray) -> Self:
        """Compare the normal scores of the ranks, as van der Waerden's test does.

        The AUC has a ceiling, against which even a perfect ranking of a few positives would prove little.
        """
        positive = labels == 1
        patients = min(len(np.unique(groups[own])) for own in (positive, ~positive))
        if patients < 2:
            return cls(patients=patients)
        old, new = (
            scipy.stats.norm.ppf(scipy.stats.rankdata(one) / (len(one) + 1)) for one in (before, after)
        )
        gain, terms = 0.0, np.empty(len(labels))
        for own, sign in (positive, 1), (~positive, -1):
            moves = sign * (new - old)[own]
            gain, terms[own] = gain + moves.mean(), (moves - moves.mean()) / len(moves)
        error = np.sqrt((np.bincount(groups, terms) ** 2).sum() * patients / (patients - 1))
        return cls(
            auc(labels, before) or 0, auc(labels, after) or 0, float(gain / max(error, 1e-9)), patients
        )

    def share_beyond_noise(self, confidence: float) -> float:
        """Return 1 - (noise / gain)², or 0 if the gain is within its noise at this level of confidence."""
        if self.auc_after <= self.auc_before or self.t <= 0:
            return 0.0
        return float(max(1 - (scipy.stats.t.ppf(confidence, self.patients - 1) / self.t) ** 2, 0))


def _relative_weight(labels: np.ndarray, logits: np.ndarray, other: np.ndarray) -> float:
    """Return the weight of `other` beside the logits in a linear discriminant, less its noise."""
    design = np.column_stack([np.ones(len(labels)), logits, other])
    inverse = np.linalg.pinv(design.T @ design)
    _, of_logits, of_other = fitted = inverse @ design.T @ labels
    variance = np.var(labels - design @ fitted) * inverse[2, 2]
    if of_logits <= 0 or of_other**2 <= _STANDARD_ERRORS**2 * variance:
        return 0.0
    return float(np.clip((of_other - _STANDARD_ERRORS**2 * variance / of_other) / of_logits, -1, 1))


class _CheckedTrainer(Trainer):
    def gain_on(self, rows: np.ndarray, before: np.ndarray, after: np.ndarray) -> Gain:
        table = self.data.table.iloc[rows]
        return Gain.of(table["target"].to_numpy(), table["group"].to_numpy(), before, after)

    def report(self, gain: Gain, factor: float) -> None:
        """Record the decision in the phase's summary, and log it."""
        self.check = {"factor": factor, **gain._asdict()}
        patients = counted(gain.patients, "patient")
        evidence = (
            f"the validation AUC went from {gain.auc_before:.3f} to {gain.auc_after:.3f}, "
            f"with positives from {patients}"
        )
        if factor:
            scaled = (
                f" Its change to the logit is multiplied by {factor:.2f}." if round(factor, 2) < 1 else ""
            )
            logger.info(f"{self.label} is kept: {evidence}.{scaled}")
        else:
            why = (
                f"its gain is within the noise: {evidence}"
                if gain.patients > 1
                else f"validation positives from {patients} are too few to show a gain"
            )
            logger.info(f"{self.label} keeps phase {self.number - 1}'s scores, since {why}.")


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
        if not self.cross_fitted:
            return self.split.validation
        rows = self.cross_fitted["rows"]
        return np.asarray(rows[self.data.table["target"].to_numpy()[rows] != UNLABELLED])

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        rows, table = self.validation_rows(), self.data.table
        if self.cross_fitted:  # In the probe's own thirds, a left-out patient is new to both phases.
            self.part = self.cross_fitted["part"][: len(rows)]
        else:
            groups, labels = (table[name].to_numpy()[rows] for name in ("group", "target"))
            self.part = balanced_split(groups, labels, PARTS, 0) if len(rows) else rows
        self.copies: dict[int, Sampler] = {
            int(part): replace(self.sampler, rows=np.setdiff1d(self.sampler.rows, rows[self.part == part]))
            for part in np.unique(self.part)
        }

    def fit(self, user_callbacks: Sequence[keras.callbacks.Callback]) -> int:
        rows = self.validation_rows()
        if not self.epochs:
            return super().fit(user_callbacks)
        starting = weights.snapshot(self.trained_weights)
        self._scale_fusion(0)
        of_phase_1 = self._logits_by_part()
        self.phase_1_logits = of_phase_1[rows]
        weights.restore(self.trained_weights, starting, self.checkpoint)
        if len(rows) and "siblings_logit" in self.trained_layers:
            self._fit_siblings_logit(of_phase_1)
        self.starting_logits = self._logits_by_part()[rows]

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
        if not epoch:
            at_start = weights.snapshot(variables).items()
            stored |= {f"copy{part}/{name}": one for part in self.copies for name, one in at_start}
        loss = super().run_epoch(sampler, epoch, callbacks)
        own, logits = weights.snapshot(variables), np.empty(len(rows))
        for part, copy in self.copies.items():
            for name, variable in variables.items():
                variable.assign(stored[f"copy{part}/{name}"])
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

    def _fit_siblings_logit(self, of_phase_1: np.ndarray) -> None:
        """Solve for the weight of the siblings' mean logit, which shows what is usual for the patient.

        Gradient descent would fit noise with its many weights long before it found this one.
        """
        rows, usual = self.validation_rows(), self.phase_1_logits.mean()
        index, labels = self.validator.siblings_of(rows), self.validator.labels[rows]

        def of_siblings(values: np.ndarray) -> np.ndarray:
            return np.asarray((values[index] * (index != EMPTY)).sum(1) / ((index != EMPTY).sum(1) + 1))

        weight = _relative_weight(labels, self.phase_1_logits, of_siblings(of_phase_1 - usual))
        self.trained_layers["siblings_logit"].set_weights([weight * np.array([[1], [-usual]])])
        # The siblings' logits must be cross-fitted too. The sampler holds this same array.
        offsets = self.validator.offsets
        offsets[rows] += weight * of_siblings(offsets)

    def _logits_by_part(self) -> np.ndarray:
        """Score the validation patients' lesions, labelled or not. The table's other rows get 0."""
        rows, logits = self.validation_rows(), np.zeros(len(self.data.table))
        for part in self.copies:
            whole = self.validator.with_context(rows[self.part == part])
            logits[whole] = self.validator.logits(whole)
        return logits

    def _scale_fusion(self, factor: float) -> None:
        """Multiply what the fusion adds to phase 1's logit."""
        for variable in weights.of_layers(self.trained_weights, FUSION_LOGITS).values():
            variable.assign(factor * variable.numpy())


class EndToEndTrainer(_CheckedTrainer):
    """Phase 3 is too slow to cross-validate, so its best epoch must beat phase 2 on the validation split."""

    def fit(self, user_callbacks: Sequence[keras.callbacks.Callback]) -> int:
        if not self.epochs:
            return super().fit(user_callbacks)
        starting, rows = weights.snapshot(self.trained_weights), self.validation_rows()
        epoch = super().fit(user_callbacks)
        trained, after = weights.snapshot(self.trained_weights), self._logits(rows)
        weights.restore(self.trained_weights, starting, self.checkpoint)
        # With both extractors equal again, this is phase 2's model.
        self.network.copy_weights(self.phase.copy_prefix)
        gain = self.gain_on(rows, self._logits(rows), after)
        is_better = gain.share_beyond_noise(_END_TO_END_CONFIDENCE) > 0
        if is_better:
            weights.restore(self.trained_weights, trained, self.checkpoint)
        self.report(gain, float(is_better))
        return epoch if is_better else 0

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        return self.validator.logits(rows) if len(rows) else np.empty(0)


CHECKED_TRAINERS: dict[int, type[Trainer]] = {2: FusionTrainer, 3: EndToEndTrainer}
