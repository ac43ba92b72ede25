"""The out-of-fold predictions that a run holds: its own, its control's and its baselines'."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ciffnet.runs.controls import is_equal
from ciffnet.runs.folder import Run


def control_predictions(run: Run, phase: int) -> pd.DataFrame:
    """The no-context control's predictions, for the folds that it trained just as the run did."""
    equal = [fold for fold in run.folds if is_equal(run, fold, phase) and run.scores(fold, phase)]
    return Run(run.control).out_of_fold(dict.fromkeys(equal, phase)) if equal else pd.DataFrame()


def has_control(run: Run, chosen: Mapping[int, int]) -> bool:
    """Whether the control has trained each of the chosen models just as the run did."""
    return all(is_equal(run, fold, phase) for fold, phase in chosen.items())


def baseline_predictions(run: Run) -> dict[str, pd.DataFrame]:
    return {
        path.stem: run.read_predictions(path, run.folds) for path in sorted(run.baselines.glob("[!.]*.csv"))
    }


def dice_of(run: Run) -> list[dict[str, Any]]:
    """The mean Dice on held-out masks of each phase and fold that segments."""
    found = []
    for phase in run.phases:
        for fold in run.folds:
            summary = run.summary(fold, phase) or {}
            if "dice" in summary:
                found.append(
                    {"phase": phase, "fold": fold, "masks": summary["masks"], "dice": summary["dice"]}
                )
    return found


def models_of(run: Run) -> dict[str, pd.DataFrame]:
    """Out-of-fold predictions by the model's name."""
    models = {f"phase {phase}": run.predictions(phase) for phase in run.phases}
    models |= {f"no context, phase {phase}": control_predictions(run, phase) for phase in run.phases[1:]}
    models |= baseline_predictions(run)
    return {name: frame for name, frame in models.items() if len(frame)}
