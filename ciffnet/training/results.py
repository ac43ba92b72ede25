"""What a trained phase leaves in its folder."""

import platform
import shutil
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import keras
import pandas as pd

from ciffnet.checks.image_profile import ImageProfile
from ciffnet.evaluation.formatting import decimals_for, shown
from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run
from tfrecords_tools._support.files import atomic_write, write_json, write_text
from tfrecords_tools.tables.output import to_csv

if TYPE_CHECKING:
    from ciffnet.training.trainer import Trainer


@dataclass
class Results:
    """A phase's weights, history and summary, with its held-out predictions if it scores lesions."""

    arrays: weights.Arrays
    history: list[dict[str, Any]]
    summary: dict[str, Any]
    predictions: pd.DataFrame | None = None
    attention: weights.Arrays = field(default_factory=dict)
    cross_fitted: weights.Arrays = field(default_factory=dict)

    @classmethod
    def of(cls, trainer: "Trainer", chosen_epoch: int) -> Self:
        """Record how a phase was trained. The trainer then adds its scores."""
        engine, progress, plan = trainer.engine, trainer.progress, trainer.step.memory_plan
        arrays = weights.snapshot(trainer.trained_weights)
        summary = {
            "epochs": trainer.epochs,
            "epochs_trained": len(progress.history),
            "chosen_epoch": chosen_epoch,
            "monitor": trainer.split.monitor if len(trainer.validation_rows()) else "train",
            "check": trainer.check,
            "auc": None,
            "training_auc": None,
            "weight_decay": trainer.weight_decay,
            "start_loss": progress.start_loss,
            "uses_context": trainer.network.uses_context,
            "engine": engine.name,
            "versions": {
                "python": platform.python_version(),
                "keras": keras.__version__,
                engine.name: import_module(engine.name).__version__,
            },
            "devices": engine.device_names,
            "replicas": engine.replicas,
            **trainer.config.model_dump(include={"precision", "xla", "memory_gb"}),
            "memory_plan": plan.description if plan else None,
            "weights_digest": weights.digest(arrays),
        }
        return cls(
            arrays,
            progress.history,
            summary,
            cross_fitted=trainer.cross_fitted if trainer.number == 1 else {},
        )

    def describe(self) -> str:
        summary, figures = self.summary, []
        if self.predictions is not None:
            digits = decimals_for(self.predictions["label"].sum(), len(self.predictions))
            figures.append(f"AUC {shown(summary['auc'], digits)}")
        if "dice" in summary:
            figures.append(f"Dice {shown(summary['dice'])}")
        chosen = summary["chosen_epoch"]
        earlier = f", with the weights of epoch {chosen}" if 0 < chosen < summary["epochs_trained"] else ""
        return f"held-out {' and '.join(figures)}{earlier}"

    def save(self, run: Run, fold: int, phase: int, profile: ImageProfile | None) -> None:
        """Make the phase's folder appear, whole. Any phases that it replaces move to `superseded/`."""
        from ciffnet.reporting.training_curves import plot_history  # Matplotlib would delay the first batch.

        with atomic_write(run.phase(fold, phase)) as draft:
            weights.save(draft / folder.WEIGHTS, self.arrays)
            if profile:
                profile.save(draft / folder.IMAGE_PROFILE)
            if self.attention:
                weights.save(draft / folder.ATTENTION, self.attention)
            if self.cross_fitted:
                weights.save(draft / folder.CROSS_FITTED, self.cross_fitted)
            if self.predictions is not None:
                write_text(draft / folder.PREDICTIONS, to_csv(self.predictions))
            write_text(draft / folder.HISTORY, to_csv(pd.DataFrame(self.history or {"epoch": []})))
            chosen, monitor = self.summary["chosen_epoch"], self.summary["monitor"]
            plot_history(self.history, f"Fold {fold} phase {phase}", chosen, monitor, draft / folder.CURVES)
            write_json(draft / folder.SUMMARY, self.summary)
            run.set_aside(fold, phase)


def repeat_previous(run: Run, fold: int, phase: int) -> None:
    """Give a phase that has nothing to train the result of the one before it, with no epochs."""
    with atomic_write(run.phase(fold, phase)) as draft:
        shutil.copytree(
            run.phase(fold, phase - 1),
            draft,
            ignore=shutil.ignore_patterns(folder.CURVES, folder.CROSS_FITTED),
        )
        no_epochs = dict.fromkeys(("epochs", "epochs_trained", "chosen_epoch"), 0)
        summary = {"model_of_phase": phase - 1} | (run.summary(fold, phase - 1) or {})
        write_json(draft / folder.SUMMARY, summary | no_epochs | {"check": None})
        write_text(draft / folder.HISTORY, "epoch\n")
