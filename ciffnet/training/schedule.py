"""The learning rate through a stage: lowered on a plateau, or along a cosine."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from ciffnet.config import Config

_PLATEAU_STATE = ("best", "wait", "cooldown_counter")


class Schedule:
    """That of the config, for one phase. `monitored` is the logged loss that a plateau is judged by."""

    def __init__(self, config: Config, phase: int, monitored: str) -> None:
        self.config, self.rate, self.epochs = (
            config,
            config.learning_rates[phase - 1],
            config.epochs[phase - 1],
        )
        self._plateau = keras.callbacks.ReduceLROnPlateau(
            monitored, config.plateau_factor, config.plateau_patience, mode="min"
        )

    def begin(self, model: keras.Model) -> None:
        """Start anew, on the optimiser that the model holds."""
        self._plateau.set_model(model)
        self._plateau.on_train_begin()

    def rates(self, epoch: int, steps: int) -> np.ndarray | None:
        """The cosine's rate for each of an epoch's steps, or None where the optimiser's own holds.

        It rests on the epoch alone, so a resumed run finds it again.
        """
        if self.config.schedule != "cosine":
            return None
        ramp, done = self.config.ramp, (epoch + (np.arange(steps) + 0.5) / steps) / self.epochs
        rising = done / (ramp or 1)
        falling = (1 + np.cos(np.pi * (done - ramp) / (1 - ramp))) / 2
        return np.asarray(self.rate * np.where(done < ramp, rising, falling))

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> None:
        if self.config.schedule == "plateau":
            self._plateau.on_epoch_end(epoch, dict(logs))

    def state(self) -> dict[str, Any]:
        return {name: getattr(self._plateau, name) for name in _PLATEAU_STATE}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._plateau, name, value)
