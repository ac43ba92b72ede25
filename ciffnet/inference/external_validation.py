"""`evaluate --test`: scores other labelled records with a run, leaving out patients that it trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ciffnet import backend
from ciffnet.checks import drift
from ciffnet.checks.image_check import REASONS, ImageCheck, check_for, unchecked
from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.evaluation.notes import about_unlabelled
from ciffnet.evaluation.run_scores import Attention, ExternalScores
from ciffnet.evaluation.score_files import with_lesion_counts
from ciffnet.runs.folder import Run, describe_choice
from ciffnet.runs.results import has_control
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.records import Records

_USUAL_SHARE = 0.03  # At a run's own site, a smaller share of the images gets a quality warning.


def score_external(run: Run, chosen: Mapping[int, int], records: Records) -> ExternalScores:
    """Score test records with a run's models and their controls.

    Args:
        run: A trained run.
        chosen: The phase of each fold's model, as `Run.trained` gives it.
        records: Labelled records.

    Returns:
        The mean scores of the images whose patients the models did not train on, with notes on overlap, drift
        and image quality.
    """
    if not records.labelled:
        raise InputError(
            f"--test {records.path} has no labels. Prepare it from a table that has, or use predict."
        )
    records = run.description.records.conformed(records)
    overlap, overlap_notes = _find_overlap(run, chosen, records)
    notes = [f"The scores are the mean of {describe_choice(chosen)}.", *overlap_notes]
    if records.manifest.size != run.description.records.size:
        notes.append(
            f"These records are {records.manifest.size} px, and the run's {run.description.records.size}."
        )
    drifts = drift.about_scoring(run, records, f"--test {records.path}", run.uses_context(chosen))
    notes += [f"Warning: {one}" for one in drifts]
    logger.info(f"Scoring {counted(len(records), 'image')} with {describe_choice(chosen)}.")
    check = check_for(run, chosen, records)
    scores, attention = _score(run, chosen, records, check)
    labels = records.rows["target"]
    new = ~overlap & (labels != UNLABELLED)
    notes += about_unlabelled(int((labels[~overlap] == UNLABELLED).sum()))
    quality = _quality_summary(check.faults[new], labels[new]) if check.profiles else None
    notes += [_quality_note(quality)] if quality else unchecked(run, chosen, check)
    rows = records.rows[["image_name", "patient_id", "group", "sex", "age", "site"]].join(scores)
    rows = with_lesion_counts(rows.assign(label=labels))[new].reset_index(drop=True)
    return ExternalScores(records, rows, attention, int(overlap.sum()), notes, quality)


def _quality_summary(reasons: pd.DataFrame, labels: pd.Series) -> dict[str, Any]:
    """Count the images with a quality warning. One that has several reasons counts under each."""
    warned, positive = reasons.any(axis=1), labels == 1
    return {
        "images": int(warned.sum()),
        "share": float(warned.mean()),
        "share_among_positives": float(warned[positive].mean()) if positive.any() else None,
        "by_reason": {reason: int(count) for reason, count in reasons.sum().items()},
    }


def _quality_note(found: Mapping[str, Any]) -> str:
    if not found["images"]:
        return "No image has a quality warning."
    shares = f"{found['share']:.1%} of all"
    if found["share_among_positives"] is not None:
        shares += f" and {found['share_among_positives']:.1%} of the positives"
    reasons = listing(f"{count:,} {REASONS[key]}" for key, count in found["by_reason"].items() if count)
    sign = ""
    if found["share"] > _USUAL_SHARE:
        sign = f" Over {_USUAL_SHARE:.0%} is a sign that this site's images differ from the run's."
    return (
        f"The image quality check warns of {counted(found['images'], 'image')}, {shares}: {reasons}. They "
        f"are in all the figures, and `predict --details` names them.{sign}"
    )


def _find_overlap(run: Run, chosen: Mapping[int, int], records: Records) -> tuple[np.ndarray, list[str]]:
    """Mark the rows of patients that the chosen models trained on, and return the notes that say so."""
    check = TrainingOverlap(run, records)
    matches = check.by(chosen)
    overlap = np.zeros(len(records), bool)
    for rows, _ in matches:
        overlap |= rows
    for detail in check.details:  # These name images and patients, so they are kept out of the report.
        logger.info(detail)
    how = " ".join(sentence for _, sentence in matches)
    if overlap[records.rows["target"] != UNLABELLED].all():
        raise InputError(
            f"{run.path} trained on all the patients of --test {records.path}. {how} Leave --test out, "
            "for the run's out-of-fold figures."
        )
    notes = [f"Warning: {gap}" for gap in check.gaps]
    if overlap.any():
        notes.append(
            f"Left out {counted(int(overlap.sum()), 'image')} of patients that the run trained on. {how}"
        )
    return overlap, notes


def _score(
    run: Run, chosen: Mapping[int, int], records: Records, check: ImageCheck
) -> tuple[pd.DataFrame, dict[int, Attention]]:
    """The chosen models' mean scores, with a column for each context, for phase 1 and for the control."""
    backend.start()
    from ciffnet.inference.ensemble import load_ensemble

    uses_context = run.uses_context(chosen)
    ensemble = load_ensemble(
        run, chosen, records, "float32", controls=uses_context and has_control(run, chosen)
    )
    own = len(chosen)  # In the ensemble, the control's networks and phase 1's follow the run's own.
    scores = []
    attention: dict[int, Attention] = {}
    for part in ensemble.in_parts(run.config.scoring_context, uses_context, check):
        means = {name: each[:own].mean(axis=0) for name, each in part.probabilities.items()}
        if len(ensemble.networks) > own:
            _, means["no_context"], means["phase_1"] = (
                part.probabilities["score"].reshape(3, own, -1).mean(axis=1)
            )
        scores.append(pd.DataFrame(means, part.rows))
        attention.update(zip(part.rows, map(Attention, part.siblings, part.attention), strict=True))
    return pd.concat(scores), attention
