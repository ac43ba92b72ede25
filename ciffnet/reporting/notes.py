"""What a reader must know to take an evaluation's figures for what they are."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ciffnet.evaluation.comparison import WHY_NO_INTERVAL
from ciffnet.evaluation.diagnostics import are_probabilities
from ciffnet.runs.controls import Lack
from ciffnet.runs.folder import Run
from ciffnet.runs.sweeps import share_phase_1
from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools.metadata import OLDEST

OPTIMISTIC = "These figures are optimistic: the epoch was chosen on the reported fold (monitor = fold)."
_FEW_POSITIVES = 100


def about_file(result: dict[str, Any], rows: pd.DataFrame) -> list[str]:
    notes = [f"The scores are from column {result['score_column']}."]
    if result["left_out"]:
        notes.append(
            f"Left out for want of a score: {counted(result['left_out'], 'row')} of the table, "
            f"{result['positives_left_out']:,} positive. Lesion counts are from the whole table."
        )
    if rows["score"].isin([0, 1]).all():
        notes.append(
            "The scores are only 0 and 1, so they are taken as the model's predicted classes, and AUC is the "
            "mean of sensitivity and specificity."
        )
    if result["auc"] is not None and result["auc"] < 0.5:
        notes.append("AUC is under 0.5. Check that a higher score in that column means positive.")
    elif result["auc_ci"] and result["auc_ci"][0] < 0.5:
        notes.append("AUC may be that of chance. Check that each score stands in its own image's row.")
    return notes + _about_data(result, rows)


def about_folds(run: Run, rows: pd.DataFrame) -> list[str]:
    """The notes that only a run's out-of-fold figures need."""
    notes = []
    if rows["fold"].nunique() < len(run.folds):
        notes.append(
            f"Only fold {listing(rows['fold'].unique())} of {len(run.folds)} has reached this phase."
        )
    if run.description.records.format_version < 4:
        notes.append(
            "An earlier ciffnet prepared this run's records, and found only exact copies. If the images may "
            "hold others, prepare them again and train anew."
        )
    if run.config.monitor == "fold":
        notes.append(OPTIMISTIC)
    return notes


def about_runs(result: dict[str, Any], rows: pd.DataFrame, runs: Sequence[Run]) -> list[str]:
    notes = _about_data(result, rows)
    if len(runs) > 1:
        notes.append(
            f"Figures are means over {len(runs)} seeds, and intervals cover the noise of training too."
        )
    elif result["auc_ci"]:
        notes.append(
            "Intervals cover the choice of patients. To cover the noise of training too, give several runs "
            "that differ in --seed."
        )
    if len(runs) == 2:
        notes.append("Two seeds say so little of that noise that intervals may be very wide. Add a third.")
    if share_phase_1(runs):
        notes.append("The runs share a phase 1 by --init-from, so the intervals leave out its noise.")
    return notes


def why_no_control(lack: Lack) -> str:
    """The end of the verdict's sentence. An unequal control's cure is long, and has a note of its own."""
    return lack.reason if lack.is_unequal else f"{lack.reason}. {lack.cure.removesuffix('.')}"


def about_control(lack: Lack) -> str:
    return f"No gain over the control is given, since {lack.reason}. {lack.cure}"


def _about_data(result: dict[str, Any], rows: pd.DataFrame) -> list[str]:
    if rows["label"].nunique() < 2:
        notes = ["The labels are all of one class, so AUC is undefined."]
    else:
        notes = _about_intervals(result)
    if (rows["count"] == 1).all():
        notes.append(
            "No patient id has two images. The intervals count each lesion, with its copies, as one patient."
        )
    if not are_probabilities(rows):
        notes.append("The scores are not between 0 and 1, so calibration and the 0.5 threshold are left out.")
    if (too_old := rows["age"] > OLDEST).any():
        notes.append(
            f"The ages of {counted(int(too_old.sum()), 'image')} are over {OLDEST:g}, up to "
            f"{rows['age'].max():g}, so the figures by age may be wrong. Give ages in years, or blanks."
        )
    return notes + _about_threshold(result)


def _about_threshold(result: dict[str, Any]) -> list[str]:
    """Why the sensitivity that is reported is not the one that was aimed at, where the two differ."""
    calls = result["at_sensitivity"]
    if not calls or calls["sensitivity"] is None:
        return []
    wanted, reached = (f"{calls[key]:.0%}" for key in ("wanted", "sensitivity"))
    if wanted == reached:
        return []
    if "test" in result and all(result["seeds"]["operating_points"]):
        how = "it was chosen on the run's own held-out patients"
    else:
        how = "it is cross-fitted: each patient is judged by a threshold that was chosen on other patients"
    return [f"The threshold aims at {wanted} sensitivity and reaches {reached} here, because {how}."]


def _about_intervals(result: dict[str, Any]) -> list[str]:
    if not result["auc_ci"]:
        have = f"{result['positive_patients']:,} of {counted(result['patients'], 'patient')}"
        return [f"No intervals: {WHY_NO_INTERVAL}. The positives here are from {have}."]
    notes = []
    positives = result["positives"]
    if positives < _FEW_POSITIVES:
        notes.append(f"With {positives} positives, only large differences can show: read the intervals.")
    groups = list(result["folds"].values())
    for subgroups in result["breakdown"].values():
        groups += subgroups.values()
    if any(group["auc"] is not None and not group["auc_ci"] for group in groups):
        notes.append(f"Some folds or subgroups are too small for an interval: {WHY_NO_INTERVAL}.")
    return notes
