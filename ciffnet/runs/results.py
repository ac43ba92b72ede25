"""The out-of-fold predictions that a run holds: its own, its control's and its baselines'."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ciffnet.runs.controls import is_equal
from ciffnet.runs.folder import Run
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import warn
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.tables.output import to_csv

LINKED_GROUP = "linked_group"  # Images with one number here are of one patient or lesion, or are copies.
_OOF_COLUMNS = ["image_name", "patient_id", LINKED_GROUP, "fold", "label", "score", "sex", "age", "site"]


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


def repeated_models(run: Run) -> list[str]:
    """Find the later phases that had no epochs, and so only repeat the phase before them.

    Args:
        run: A trained run.

    Returns:
        Their names among `models_of`.
    """
    idle = [
        phase
        for phase in run.phases[1:]
        if not run.config.epochs[phase - 1] and run.config.architecture == "ciff-net"
    ]
    return [f"{prefix}phase {phase}" for phase in idle for prefix in ("", "no context, ")]


def store_out_of_fold(run: Run) -> None:
    """Write the scores of the run's last phase as `oof.csv`, unless a user's own file has that name.

    Args:
        run: A run. Nothing is written until one of its folds has scores.
    """
    if not run.has_scores():
        return
    if run.oof.exists() and not run.oof.read_bytes().startswith(",".join(_OOF_COLUMNS).encode()):
        warn(
            f"{run.oof} is not the run's own, so it is kept. Move it and repeat the command to get the run's."
        )
        return
    scores = run.predictions(max(run.trained().values())).rename(columns={"target": "score"})
    rows = scores.merge(run.images[["image_name", "sex", "age", "site"]], on="image_name")
    # An id that was made up for an image without one is no patient's.
    rows["patient_id"] = rows["patient_id"].mask(rows["patient_id"].str.startswith(NO_PATIENT), "")
    write_text(run.oof, to_csv(rows.rename(columns={"group": LINKED_GROUP})[_OOF_COLUMNS]))


def models_of(run: Run) -> dict[str, pd.DataFrame]:
    """Out-of-fold predictions by the model's name."""
    models = {f"phase {phase}": run.predictions(phase) for phase in run.phases}
    models |= {f"no context, phase {phase}": control_predictions(run, phase) for phase in run.phases[1:]}
    models |= baseline_predictions(run)
    return {name: frame for name, frame in models.items() if len(frame)}
