"""The out-of-fold predictions that a run holds: its own, its control's and its baselines'."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ciffnet.runs import folder
from ciffnet.runs.folder import Run


def control_predictions(run: Run, phase: int) -> pd.DataFrame:
    """The no-context control's predictions, for the folds that it trained just as the run did."""
    if not (run.control / folder.DESCRIPTION).exists():
        return pd.DataFrame()
    control = Run(run.control)
    predictions = control.predictions(phase)
    alike = [fold for fold in run.folds if _trained_alike(run, control, fold, phase)]
    return predictions[predictions["fold"].isin(alike)] if len(predictions) else predictions


def _trained_alike(run: Run, control: Run, fold: int, last_phase: int) -> bool:
    """Whether both gave each phase as many epochs, and a control that copied phase 1 has the present one."""

    def agree_on(key: str, phase: int) -> bool:
        ours = run.summary(fold, phase) or {}
        theirs = control.summary(fold, phase) or {}
        return ours.get(key) == theirs.get(key)

    same_epochs = [agree_on("epochs", phase) for phase in range(1, last_phase + 1)]
    if control.description.init_from and not agree_on("weights_digest", 1):
        return False
    return all(same_epochs)


def has_control(run: Run, chosen: Mapping[int, int]) -> bool:
    """Whether the control has trained each of the chosen models just as the run did."""
    for fold, phase in chosen.items():
        controlled_folds = set(control_predictions(run, phase).get("fold", ()))
        if fold not in controlled_folds:
            return False
    return True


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
