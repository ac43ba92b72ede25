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

    def recipe(one: Run, fold: int) -> list[object]:
        summaries = [one.summary(fold, n) or {} for n in range(1, phase + 1)]
        shared = control.description.init_from and summaries[0].get("weights_digest")
        return [shared, *(summary.get("epochs") for summary in summaries)]

    predictions = control.predictions(phase)
    alike = [fold for fold in run.folds if recipe(run, fold) == recipe(control, fold)]
    return predictions[predictions["fold"].isin(alike)] if len(predictions) else predictions


def has_control(run: Run, chosen: Mapping[int, int]) -> bool:
    """Whether the control has trained each of the chosen models just as the run did."""
    return all(fold in set(control_predictions(run, phase).get("fold", ())) for fold, phase in chosen.items())


def baseline_predictions(run: Run) -> dict[str, pd.DataFrame]:
    return {
        path.stem: run.read_predictions(path, run.folds) for path in sorted(run.baselines.glob("[!.]*.csv"))
    }


def dice_of(run: Run) -> list[dict[str, Any]]:
    """The mean Dice on held-out masks of each phase and fold that segments."""
    found = ((n, k, run.summary(k, n) or {}) for n in run.phases for k in run.folds)
    return [
        {"phase": n, "fold": k, "masks": one["masks"], "dice": one["dice"]}
        for n, k, one in found
        if "dice" in one
    ]


def models_of(run: Run) -> dict[str, pd.DataFrame]:
    """Out-of-fold predictions by the model's name."""
    models = {f"phase {phase}": run.predictions(phase) for phase in run.phases}
    models |= {f"no context, phase {phase}": control_predictions(run, phase) for phase in run.phases[1:]}
    return {name: frame for name, frame in (models | baseline_predictions(run)).items() if len(frame)}
