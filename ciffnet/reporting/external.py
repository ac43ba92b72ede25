"""`evaluate --test`: a run's scores on other labelled records, less what it has seen in training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ciffnet import backend
from ciffnet.checks import drift
from ciffnet.checks.image_check import REASONS, PictureCheck, check_for, unchecked
from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.reporting.attention import Attended, attended_by_row
from ciffnet.runs.folder import Run, describe_choice
from ciffnet.runs.results import has_control
from ciffnet.runs.score_files import with_lesion_counts
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools.records import Records

_USUAL_SHARE = 0.03  # Fewer of the pictures from a run's own site are doubted.


class External(NamedTuple):
    """A run's scores on a record set that it was not trained on."""

    records: Records
    rows: pd.DataFrame  # as `score_files.from_run` gives them, with the controls' scores in further columns
    attended: Attended
    left_out: int  # the images of patients that the run knows
    notes: list[str]
    doubtful_pictures: dict[str, Any] | None  # None if there are no pictures, or the run has no profile


def score_external(run: Run, chosen: Mapping[int, int], records: Records) -> External:
    if not records.labelled:
        raise InputError(
            f"--test {records.path} has no labels. Prepare it from a table that has, or use predict."
        )
    records = run.description.records.conformed(records)
    seen, seen_notes = _seen_patients(run, chosen, records)
    notes = [f"The scores are the mean of {describe_choice(chosen)}.", *seen_notes]
    if records.manifest.size != run.description.records.size:
        notes.append(
            f"These records are {records.manifest.size} px, and the run's {run.description.records.size}."
        )
    drifts = drift.about_scoring(run, records, f"--test {records.path}", run.uses_context(chosen))
    notes += [f"Warning: {one}" for one in drifts]
    logger.info(f"Scoring {counted(len(records), 'image')} with {describe_choice(chosen)}.")
    check = check_for(run, chosen, records)
    scores, attended = _score(run, chosen, records, check)
    doubtful = _shares(check.doubts[~seen], records.rows["target"][~seen]) if check.profiles else None
    notes += [_about_doubtful(doubtful)] if doubtful else unchecked(run, chosen, check)
    rows = records.rows[["image_name", "patient_id", "group", "sex", "age", "site"]].join(scores)
    rows = with_lesion_counts(rows.assign(label=records.rows["target"]))
    return External(records, rows[~seen].reset_index(drop=True), attended, int(seen.sum()), notes, doubtful)


def _shares(reasons: pd.DataFrame, labels: pd.Series) -> dict[str, Any]:
    """A picture may be doubtful for several reasons, and then counts under each."""
    doubtful, positive = reasons.any(axis=1), labels == 1
    return {
        "images": int(doubtful.sum()),
        "share": float(doubtful.mean()),
        "share_among_positives": float(doubtful[positive].mean()) if positive.any() else None,
        "by_reason": {reason: int(count) for reason, count in reasons.sum().items()},
    }


def _about_doubtful(found: Mapping[str, Any]) -> str:
    if not found["images"]:
        return "The check of each picture doubts none."
    shares = f"{found['share']:.1%} of all"
    if found["share_among_positives"] is not None:
        shares += f" and {found['share_among_positives']:.1%} of the positives"
    reasons = listing(f"{count:,} {REASONS[key]}" for key, count in found["by_reason"].items() if count)
    sign = ""
    if found["share"] > _USUAL_SHARE:
        sign = f" Over {_USUAL_SHARE:.0%} is a sign that this site's pictures differ from the run's."
    return (
        f"The check of each picture doubts {counted(found['images'], 'image')}, {shares}: {reasons}. They "
        f"are in all the figures, and `predict --details` names them.{sign}"
    )


def _seen_patients(run: Run, chosen: Mapping[int, int], records: Records) -> tuple[np.ndarray, list[str]]:
    """Which rows are of patients that the chosen models trained on, and the notes that say so."""
    check = TrainingOverlap(run, records)
    matches = check.by(chosen)
    seen = np.zeros(len(records), bool)
    for rows, _ in matches:
        seen |= rows
    for detail in check.details:  # These name images and patients, so they are kept out of the report.
        logger.info(detail)
    how = " ".join(sentence for _, sentence in matches)
    if seen.all():
        raise InputError(
            f"{run.path} trained on all the patients of --test {records.path}. {how} Leave --test out, "
            "for the run's out-of-fold figures."
        )
    notes = [f"Warning: {gap}" for gap in check.gaps]
    if seen.any():
        notes.append(f"Left out {counted(int(seen.sum()), 'image')} of patients that the run knows. {how}")
    return seen, notes


def _score(
    run: Run, chosen: Mapping[int, int], records: Records, check: PictureCheck
) -> tuple[pd.DataFrame, Attended]:
    """The chosen models' mean scores, with a column for each context, for phase 1 and for the control."""
    backend.start()
    from ciffnet.inference.ensemble import load_ensemble

    uses_context = run.uses_context(chosen)
    ensemble = load_ensemble(run, chosen, records, "auto", controls=uses_context and has_control(run, chosen))
    own = len(chosen)  # In the ensemble, the control's networks and phase 1's follow the run's own.
    scores = []
    attended: Attended = {}
    for part in ensemble.in_parts(run.config.context, uses_context, check):
        means = {name: each[:own].mean(axis=0) for name, each in part.probabilities.items()}
        if len(ensemble.networks) > own:
            _, means["no_context"], means["phase_1"] = (
                part.probabilities["score"].reshape(3, own, -1).mean(axis=1)
            )
        scores.append(pd.DataFrame(means, part.rows))
        attended |= attended_by_row(part.rows, part.siblings, part.attention)
    return pd.concat(scores), attended
