"""`evaluate --test`: a run's scores on other labelled records, less what it has seen in training."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.runs.folder import Run, describe_choice
from ciffnet.runs.results import has_control
from ciffnet.runs.seen import Seen
from ciffnet.runtime import engines
from ciffnet_support.errors import InputError, counted
from ciffnet_support.terminal import note
from tfrecords_tools.metadata import warn_of_unknown
from tfrecords_tools.records import Records

Attended = dict[int, tuple[np.ndarray, np.ndarray]]  # by row: its siblings' rows, and their attention


class External(NamedTuple):
    records: Records
    rows: pd.DataFrame  # as `score_files.from_run` gives them, with `no_context` if the run has a control
    attended: Attended
    left_out: int
    notes: list[str]


def score_external(run: Run, chosen: Mapping[int, int], records: Records) -> External:
    if not records.labelled:
        raise InputError(
            f"--test {records.path} has no labels. Prepare it from a table that has, or use predict."
        )
    run.description.records.check_compatible(records)
    check = Seen(run, records)
    found, group = check.by(chosen), records.rows["group"].to_numpy()
    seen = np.isin(group, [one for rows, _ in found for one in group[rows]])
    how = " ".join(sentence for _, sentence in found)
    if seen.all():
        raise InputError(
            f"{run.path} trained on all the patients of --test {records.path}. {how} Leave --test out, "
            "for the run's out-of-fold figures."
        )
    notes = [f"The scores are the mean of {describe_choice(chosen)}.", *check.gaps]
    if seen.any():
        notes.append(f"Left out {counted(int(seen.sum()), 'image')} of patients that the run knows. {how}")
    if records.manifest.size != run.description.records.size:
        notes.append(
            f"These records are {records.manifest.size} px, and the run's {run.description.records.size}."
        )
    if run.config.metadata:
        warn_of_unknown(records.rows, f"the records {records.path}")
    note(f"Scoring {counted(len(records), 'image')} with {describe_choice(chosen)}.")
    engines.start()
    from ciffnet.runtime.ensemble import load_ensemble

    uses_context, own = run.uses_context(chosen), len(chosen)
    ensemble = load_ensemble(run, chosen, records, "auto", control=uses_context and has_control(run, chosen))
    scores = []
    attended: Attended = {}
    for part in ensemble.in_parts(run.config.context, uses_context):
        means = {name: each[:own].mean(axis=0) for name, each in part.probabilities.items()}
        if len(ensemble.networks) > own:
            means["no_context"] = part.probabilities["score"][own:].mean(axis=0)
        scores.append(pd.DataFrame(means, part.rows))
        attended |= dict(zip(part.rows, zip(part.siblings, part.attention, strict=True), strict=True))
    rows = records.rows[["image_name", "patient_id", "sex", "age", "site"]].join(pd.concat(scores))
    rows = rows.assign(
        label=records.rows["target"], count=rows.groupby("patient_id")["score"].transform("size")
    )
    return External(records, rows[~seen].reset_index(drop=True), attended, int(seen.sum()), notes)
