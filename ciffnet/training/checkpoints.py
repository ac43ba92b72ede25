"""How far a phase has got, and the checkpoint from which it resumes exactly."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ciffnet.runs import migrations, weights

_PLATEAU_STATE = ("best", "wait", "cooldown_counter")  # the attributes of ReduceLROnPlateau that change
_SETS_OF_ARRAYS = ("best", "cross_validation")


@dataclass
class Progress:
    """All of a phase's state that lies in no variable.

    Attributes:
        history: Each finished epoch's logs.
        start_loss: The validation loss of the starting weights, which are a candidate as epoch 0.
        stopped_at: If a callback ended the phase, the number of epochs that was set then.
        plateau: The state of ReduceLROnPlateau.
        best: The weights of the best epoch so far, where they may differ from the present ones.
        cross_validation: The state of the copies by which phase 2 is validated, and each epoch's logits.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    start_loss: float | None = None
    stopped_at: int | None = None
    plateau: dict[str, Any] = field(default_factory=dict)
    best: weights.Arrays = field(default_factory=dict)
    cross_validation: weights.Arrays = field(default_factory=dict)

    @property
    def best_epoch(self) -> int:
        """The epoch with the lowest validation loss or, without validation, the last."""
        if not (self.history and "val_loss" in self.history[0]):
            return len(self.history)
        best = min(self.history, key=lambda logs: logs["val_loss"])
        return 0 if self.start_loss is not None and self.start_loss < best["val_loss"] else int(best["epoch"])

    def record_plateau(self, callback: keras.callbacks.ReduceLROnPlateau) -> None:
        self.plateau = {name: getattr(callback, name) for name in _PLATEAU_STATE}

    def restore_plateau(self, callback: keras.callbacks.ReduceLROnPlateau) -> None:
        """Call this after `on_train_begin`, which resets the callback."""
        vars(callback).update(self.plateau)


def save(path: Path, progress: Progress, variables: weights.Variables) -> None:
    state = {name: value for name, value in vars(progress).items() if name not in _SETS_OF_ARRAYS}
    more = {
        f"{kind}/{name}": one for kind in _SETS_OF_ARRAYS for name, one in getattr(progress, kind).items()
    }
    weights.save(path, weights.snapshot(variables) | more | {"state": np.array(json.dumps(state))})


def load(path: Path, architecture: str) -> tuple[Progress, weights.Arrays]:
    """Read a checkpoint's progress, and the arrays for `restore`."""
    arrays = migrations.with_current_names(weights.load(path), architecture)
    state = migrations.checkpoint_state(json.loads(str(arrays.pop("state"))))
    for kind in _SETS_OF_ARRAYS:
        own = [name for name in arrays if name.startswith(f"{kind}/")]
        state[kind] = {name.removeprefix(f"{kind}/"): arrays.pop(name) for name in own}
    return Progress(**state), arrays


def restore(
    path: Path, arrays: weights.Arrays, variables: weights.Variables, trained: Collection[str]
) -> None:
    """Assign a checkpoint's arrays. It must have the optimiser's and those of the `trained` layers.

    It may lack others: the loss scale is absent if the precision has changed.
    """
    present = {"optimizer", *trained, *map(weights.layer_of, arrays)}
    weights.restore(weights.of_layers(variables, present), arrays, path)
