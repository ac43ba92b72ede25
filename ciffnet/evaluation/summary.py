"""The models that a run holds, and their table of AUC by fold."""

import numpy as np
import pandas as pd

from ciffnet import runs
from ciffnet.evaluation.metrics import auc, shown
from ciffnet.runs import Run
from tfrecords_tools.delimited import from_csv
from tfrecords_tools.terminal import say, show_table


def control_predictions(run: Run, phase: int) -> pd.DataFrame:
    """The no-context control's predictions, for the folds that it trained just as the run did."""
    if not (run.control / runs.DESCRIPTION).exists():
        return pd.DataFrame()
    control = Run(run.control)

    def recipe(one: Run, fold: int) -> list[object]:
        summaries = [one.summary(fold, n) or {} for n in range(1, phase + 1)]
        return [summaries[0].get("weights_digest"), *(summary.get("epochs") for summary in summaries)]

    predictions = control.predictions(phase)
    alike = [fold for fold in run.folds if recipe(run, fold) == recipe(control, fold)]
    return predictions[predictions["fold"].isin(alike)] if len(predictions) else predictions


def baseline_predictions(run: Run) -> dict[str, pd.DataFrame]:
    return {path.stem: from_csv(path) for path in sorted(run.baselines.glob("[!.]*.csv"))}


def models_of(run: Run) -> dict[str, pd.DataFrame]:
    """Out-of-fold predictions by the model's name."""
    models = {f"phase {phase}": run.predictions(phase) for phase in runs.PHASES}
    models |= {f"no context, phase {phase}": control_predictions(run, phase) for phase in runs.PHASES[1:]}
    return {name: frame for name, frame in (models | baseline_predictions(run)).items() if len(frame)}


def fold_aucs(predictions: pd.DataFrame) -> dict[str, object]:
    folds = {int(k): auc(part["label"], part["target"]) for k, part in predictions.groupby("fold")}
    defined = [value for value in folds.values() if value is not None]
    return {
        "folds": folds,
        "mean": float(np.mean(defined)) if defined else None,
        "sd": float(np.std(defined, ddof=1)) if len(defined) > 1 else None,
        "pooled": auc(predictions["label"], predictions["target"]),
    }


def auc_table(aucs: dict[str, dict]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for models' `fold_aucs`."""
    folds = sorted({fold for model in aucs.values() for fold in model["folds"]})
    rows = [
        [
            name,
            *(shown(model["folds"][fold]) if fold in model["folds"] else "-" for fold in folds),
            shown(model["mean"]),
            "-" if model["sd"] is None else shown(model["sd"]),
            shown(model["pooled"]),
        ]
        for name, model in aucs.items()
    ]
    return ["model", *(f"fold {fold}" for fold in folds), "mean", "sd", "pooled"], rows


OPTIMISTIC = "These figures are optimistic: the epoch was chosen on the reported fold (monitor = fold)."


def show_run(run: Run) -> None:
    aucs = {name: fold_aucs(frame) for name, frame in models_of(run).items()}
    show_table(*auc_table(aucs), f"Out-of-fold AUC of {run.path}")
    if run.config.monitor == "fold":
        say(OPTIMISTIC)
