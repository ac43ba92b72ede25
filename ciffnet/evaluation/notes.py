"""The notes of an evaluation: what a reader must know in order to interpret its figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ciffnet.evaluation.calibration import folds_disagree
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL
from ciffnet.evaluation.metrics import are_probabilities
from ciffnet.evaluation.sweeps import share_phase_1
from ciffnet.runs.controls import MissingControl
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.tables import metadata

OPTIMISTIC = "These figures are optimistic: the epoch was chosen on the reported fold (monitor = fold)."
_FEW_POSITIVES = 100


def about_file(result: dict[str, Any], rows: pd.DataFrame) -> list[str]:
    """The notes on a file of scores."""
    notes = [f"The scores are from column {result['score_column']}."]
    if result["left_out"]:
        notes.append(
            f"Left out because they have no score: {counted(result['left_out'], 'row')} of the table, "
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
        notes.append(
            "The AUC's interval includes 0.5. If you expected better, check that each score is in its own "
            "image's row."
        )
    return notes + _about_data(result, rows)


def about_unlabelled(count: int) -> list[str]:
    """The note on the lesions that have no label, if there are any."""
    return [f"No figure counts the {counted(count, 'lesion')} with no label, except as siblings."] * bool(
        count
    )


def about_folds(run: Run, rows: pd.DataFrame) -> list[str]:
    """The notes that only a run's out-of-fold figures need."""
    notes = about_unlabelled(int((run.images["target"] == UNLABELLED).sum()))
    if rows["fold"].nunique() < len(run.folds):
        notes.append(
            f"Only fold {listing(rows['fold'].unique())} of {len(run.folds)} has reached this phase."
        )
    if folds_disagree(rows):
        notes.append(
            "The scores differ more between folds than between lesions, so the models have learnt little. "
            "Do not rely on the pooled AUC, the risks or the threshold."
        )
    if run.description.records.format_version < 4:
        notes.append(
            "An earlier ciffnet prepared this run's records, and found only exact copies. If the images may "
            "hold others, prepare them again and train anew."
        )
    if run.config.monitor == "fold":
        notes.append(OPTIMISTIC)
    return notes


def about_checks(runs: Sequence[Run], chosen: Mapping[int, int]) -> list[str]:
    """The note on the folds in which no later phase beat phase 1."""

    def kept_phase_1(run: Run, fold: int) -> bool:
        checks = [(run.summary(fold, phase) or {})["check"] for phase in run.phases[: chosen[fold]]]
        return any(checks) and not any(check["factor"] for check in checks if check)

    kept = [kept_phase_1(run, fold) for run in runs for fold in chosen]
    if not any(kept):
        return []
    folds = counted(len(kept), "fold") + (" over all seeds" if len(runs) > 1 else "")
    return [
        f"In {sum(kept)} of {folds}, no later phase improved on the validation patients. There the model "
        "kept phase 1's scores, and ignores context."
    ]


def about_runs(result: dict[str, Any], rows: pd.DataFrame, runs: Sequence[Run]) -> list[str]:
    """The notes on a run's seeds, out of fold or on test records."""
    notes = _about_data(result, rows)
    if len(runs) > 1:
        notes.append(
            f"Figures are means over {len(runs)} seeds, and intervals include the randomness of training."
        )
    elif result["auc_ci"]:
        notes.append(
            "The intervals reflect the sampling of patients. To include the randomness of training, give "
            "several runs that differ in --seed."
        )
    if len(runs) == 2:
        notes.append("With only two seeds, intervals may be very wide. Add a third.")
    if share_phase_1(runs):
        notes.append("The runs share a phase 1 by --init-from, so the intervals leave out its randomness.")
    return notes


def about_control(lack: MissingControl) -> str:
    """The note on a control that was not trained as its model was."""
    return f"No gain over the control is given, since {lack.reason}. {lack.hint}"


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
    # Subgroups take any word for a sex or a site, so only the ages can be wrong.
    if (rows["age"] >= 0).any():
        ages = rows[["age"]].assign(sex="", site="")
        notes += [f"Warning: {one}" for one in metadata.oddities(ages, "the evaluated images", {})]
    return notes + about_details(result)


def about_details(result: dict[str, Any]) -> list[str]:
    """Write the notes that concern only the tables of subgroups and thresholds.

    Args:
        result: The figures of `evaluate`.

    Returns:
        Those notes, which a summary without such tables can leave out.
    """
    groups = list(result["folds"].values())
    for of_column in result["breakdown"].values():
        groups += of_column.values()
    notes = []
    if result["auc_ci"] and any(group["auc"] is not None and not group["auc_ci"] for group in groups):
        notes.append(f"Some folds or subgroups are too small for an interval: {WHY_NO_INTERVAL}.")
    return notes + _about_threshold(result)


def _about_threshold(result: dict[str, Any]) -> list[str]:
    """Why the sensitivity that is reported is not the one that was aimed at, where the two differ."""
    point = result["at_sensitivity"]
    if not point or point["sensitivity"] is None:
        return []
    wanted, reached = (f"{point[key]:.0%}" for key in ("wanted", "sensitivity"))
    if wanted == reached:
        return []
    if "test" in result and all(result["seeds"]["operating_points"]):
        how = "it was chosen on the run's own held-out patients"
    else:
        how = "each patient is judged by a threshold that was chosen on other patients"
    return [f"The threshold aims at {wanted} sensitivity and reaches {reached} here, because {how}."]


def _about_intervals(result: dict[str, Any]) -> list[str]:
    if not result["auc_ci"]:
        have = f"{result['positive_patients']:,} of {counted(result['patients'], 'patient')}"
        return [f"No intervals: {WHY_NO_INTERVAL}. The positives here are from {have}."]
    if result["positives"] < _FEW_POSITIVES:
        return [f"With {result['positives']} positives, only large differences can be detected."]
    return []
