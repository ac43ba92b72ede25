"""What a trained stage leaves in its phase's folder."""

import platform
import shutil
from importlib import import_module
from typing import Any, NamedTuple

import keras
import pandas as pd

from ciffnet.checks.image_profile import PictureProfile
from ciffnet.data.splits import Split
from ciffnet.evaluation.digits import decimals_for
from ciffnet.evaluation.metrics import auc, shown
from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run
from ciffnet.training.curves import plot_history
from ciffnet.training.loop import Loop
from ciffnet.training.setup import Ready
from tfrecords_tools._support.files import atomic_write, write_json, write_text
from tfrecords_tools.delimited import to_csv


class Outcome(NamedTuple):
    weights: weights.Arrays
    predictions: pd.DataFrame | None  # None for a stage that only segments
    attention: weights.Arrays
    summary: dict[str, Any]

    def in_words(self) -> str:
        summary, figures = self.summary, []
        if self.predictions is not None:
            digits = decimals_for(self.predictions["label"].sum(), len(self.predictions))
            figures.append(f"AUC {shown(summary['auc'], digits)}")
        if "dice" in summary:
            figures.append(f"Dice {shown(summary['dice'])}")
        return (
            f"epoch {summary['chosen_epoch']} kept, held-out {' and '.join(figures)}, "
            f"weights {summary['weights_digest'][:12]}"
        )


def measure(ready: Ready, loop: Loop, split: Split) -> Outcome:
    """Score the held-out fold with the weights that the loop chose. All workers take part."""
    task, validator = ready.task, ready.validator
    stage, engine, memory = task.network.stage, task.engine, task.steps.memory
    arrays = weights.snapshot(loop.trained)
    summary = {
        "epochs": loop.epochs,
        "epochs_trained": len(loop.history),
        "chosen_epoch": loop.chosen_epoch,
        "monitor": split.monitor if loop.validate else "train",
        "auc": None,
        "training_auc": None,
        "weight_decay": task.steps.weight_decay,
        "start_loss": loop.start_loss,
        "uses_context": stage.uses_context,
        "engine": engine.name,
        "versions": {
            "python": platform.python_version(),
            "keras": keras.__version__,
            engine.name: import_module(engine.name).__version__,
        },
        "devices": engine.device_names,
        "replicas": engine.replicas,
        **task.config.model_dump(include={"precision", "xla", "memory_gb"}),
        "memory_plan": memory.words if memory else None,
        "weights_digest": weights.digest(arrays),
    }
    predictions: pd.DataFrame | None = None
    attention: weights.Arrays = {}
    if stage.scores:
        predictions, attention = validator.out_of_fold(split.held_out, seed=loop.fold)
        summary["auc"] = auc(predictions["label"], predictions["target"])
        if not task.sampler.whole_patients:
            summary["training_auc"] = validator.training_auc(task.sampler.rows)
    if ready.mask_validator:
        masked = ready.split.held_out
        summary |= {"dice": ready.mask_validator.dice(masked), "masks": len(masked), "scores": stage.scores}
    return Outcome(arrays, predictions, attention, summary)


def store(run: Run, loop: Loop, outcome: Outcome, pictures: PictureProfile | None) -> None:
    with atomic_write(run.phase(loop.fold, loop.phase)) as draft:
        weights.save(draft / folder.WEIGHTS, outcome.weights)
        if pictures:
            pictures.save(draft / folder.PICTURES)
        if outcome.attention:
            weights.save(draft / folder.ATTENTION, outcome.attention)
        if outcome.predictions is not None:
            write_text(draft / folder.PREDICTIONS, to_csv(outcome.predictions))
        write_text(draft / folder.HISTORY, to_csv(pd.DataFrame(loop.history or {"epoch": []})))
        monitor = outcome.summary["monitor"]
        plot_history(loop.history, loop.label, loop.chosen_epoch, monitor, draft / folder.CURVES)
        write_json(draft / folder.SUMMARY, outcome.summary)
        run.set_aside(loop.fold, loop.phase)


def repeat_previous(run: Run, fold: int, phase: int) -> None:
    """For a stage that has nothing to train: the result of the one before it, with no epochs."""
    with atomic_write(run.phase(fold, phase)) as draft:
        shutil.copytree(run.phase(fold, phase - 1), draft, ignore=shutil.ignore_patterns(folder.CURVES))
        no_epochs = dict.fromkeys(("epochs", "epochs_trained", "chosen_epoch"), 0)
        write_json(draft / folder.SUMMARY, (run.summary(fold, phase - 1) or {}) | no_epochs)
        write_text(draft / folder.HISTORY, "epoch\n")
