"""The MIL estimators on classic benchmark sets, such as Musk1 and Elephant."""

from pathlib import Path
from typing import Annotated

import numpy as np
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from typer import Argument

from ciffnet.baselines import DCSMIL, MILRL, MISVM, BagScaler
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import show_table


def mil_sets(
    files: Annotated[list[Path], Argument(help=".npz files with `instances`, `bag` and `label`.")],
    repeats: int = 5,
) -> None:
    """Accuracy in repeated 5-fold cross-validation, with each estimator's default settings."""
    models, rows = {"DC-SMIL": DCSMIL(), "MIL-RL": MILRL(), "mi-SVM": MISVM()}, []
    splits = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0)
    for file in files:
        data = dict(np.load(file))
        bags = [data["instances"][data["bag"] == n] for n in range(len(data["label"]))]
        rows.append([file.stem])
        for model in models.values():
            scores = cross_val_score(
                make_pipeline(BagScaler(), model), bags, data["label"], cv=splits, n_jobs=-1
            )
            each = 100 * scores.reshape(repeats, -1).mean(axis=1)
            rows[-1].append(f"{each.mean():.1f} ± {each.std(ddof=repeats > 1):.1f}")
    show_table(["", *models], rows, f"Accuracy (%), mean ± sd over {repeats} repeats")


if __name__ == "__main__":
    run_command(mil_sets)
