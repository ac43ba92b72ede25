"""Collects the scores of a run's seeds and of their controls, out of fold or on external test records."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ciffnet.evaluation import controls, score_files
from ciffnet.evaluation.score_files import in_fixed_order
from ciffnet.runs.folder import Run
from ciffnet.runs.results import baseline_predictions, control_predictions
from tfrecords_tools.records import Records

Scores = dict[str, np.ndarray]  # by the name of a model, control or baseline, with a row for each seed


class Attention(NamedTuple):
    """The siblings that one lesion was scored with, and the weight that each got."""

    siblings: np.ndarray  # their rows in the records, or a negative number for an empty slot
    weights: np.ndarray  # all NaN if the fusion layer gives none


class ExternalScores(NamedTuple):
    """A run's scores on records that it was not trained on. `inference.external_validation` makes them."""

    records: Records
    rows: pd.DataFrame  # as `score_files` describes them, with the controls' scores in further columns
    attention: dict[int, Attention]  # by the lesion's row in the records
    overlap: int  # how many images were left out because the run trained on their patients
    notes: list[str]
    image_quality: dict[str, Any] | None  # None if there are no images, or the run has no profile of them


def out_of_fold(runs: Sequence[Run], chosen: Mapping[int, int]) -> tuple[list[pd.DataFrame], Scores]:
    """Read the runs' stored scores. Return each run's rows, all in one order, and the scores by name."""
    phase, uses_context = max(chosen.values()), runs[0].uses_context(chosen)
    each = _in_one_order([score_files.from_run(run, phase) for run in runs])
    found = [_stored_scores(run, phase, rows, uses_context) for run, rows in zip(runs, each, strict=True)]
    return each, _stack_seeds(found)


def on_test_records(externals: Sequence[ExternalScores]) -> tuple[list[pd.DataFrame], Scores]:
    """As `out_of_fold`, for the runs' scores on test records."""
    each = _in_one_order([one.rows for one in externals])
    found = [_model_and_controls(rows, rows.get("no_context")) | _controls_in(rows) for rows in each]
    return each, _stack_seeds(found)


def _stack_seeds(found: Sequence[Mapping[str, np.ndarray]]) -> Scores:
    """Keep the controls that every seed has. A baseline does not depend on the seed, so one run will do."""
    scores = {}
    for name in dict.fromkeys(name for own in found for name in own):
        seeds = [own[name] for own in found if name in own]
        is_baseline = name not in controls.NAMES
        if is_baseline or len(seeds) == len(found):
            scores[name] = np.array(seeds)
    return scores


def _in_one_order(frames: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    first = in_fixed_order(frames[0])
    ordered = [frame.set_index("image_name").loc[first["image_name"]].reset_index() for frame in frames]
    return [frame.assign(patient_id=first["patient_id"], group=first["group"]) for frame in ordered]


def _stored_scores(run: Run, phase: int, rows: pd.DataFrame, uses_context: bool) -> dict[str, np.ndarray]:
    """The model's scores, and those of each control and baseline that the run holds for all the rows."""
    no_context = _scores_for(rows, control_predictions(run, phase)) if uses_context else None
    found: dict[str, np.ndarray | None] = dict(_model_and_controls(rows, no_context))
    if phase != run.phases[0]:
        found["phase_1"] = _scores_for(rows, run.predictions(run.phases[0]))
    found |= _controls_in(rows)
    for name, predictions in baseline_predictions(run).items():
        found[name] = _scores_for(rows, predictions)
    return {name: scores for name, scores in found.items() if scores is not None}


def _scores_for(rows: pd.DataFrame, predictions: pd.DataFrame) -> np.ndarray | None:
    """Stored predictions in the order of `rows`, or None unless they cover them all."""
    if not len(predictions) or not rows["image_name"].isin(predictions["image_name"]).all():
        return None
    return predictions.set_index("image_name")["target"][rows["image_name"]].to_numpy()


def _model_and_controls(rows: pd.DataFrame, no_context: np.ndarray | None) -> dict[str, np.ndarray]:
    scores = {"model": rows["score"].to_numpy()}
    if no_context is not None:
        scores["no_context"] = np.asarray(no_context)
        scores |= controls.plus_metadata(rows, scores["model"], scores["no_context"])
    scores["count_only"] = -rows["count"].to_numpy()
    return scores


def _controls_in(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """The scores of phase 1, and with the context masked or another patient's, where the rows have them."""
    return {name: rows[name].to_numpy() for name in ("phase_1", "masked", "swapped") if name in rows}


def by_context_size(each: Sequence[pd.DataFrame], context: int) -> dict[int, np.ndarray]:
    """The seeds' scores by the most siblings that a lesion was given, from 0 to the run's `context`."""
    fewer = {int(name.removeprefix("context_")): name for name in each[0] if name.startswith("context_")}
    columns = {0: "masked", **fewer, context: "score"}
    return {size: np.array([rows[name] for rows in each]) for size, name in columns.items()}
