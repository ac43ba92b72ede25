"""What `predict` scores, and what the user should know about it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ciffnet.data import leakage
from ciffnet.runs.folder import RecordsNote, Run, describe_choice
from ciffnet_support.errors import InputError, counted
from ciffnet_support.paths import PathLike
from ciffnet_support.terminal import note
from tfrecords_tools.metadata import warn_of_unknown
from tfrecords_tools.preparation import prepare_for_scoring
from tfrecords_tools.records import Records


@contextmanager
def open_inputs(
    run: Run,
    records: PathLike | None,
    images: PathLike | None,
    features: PathLike | None,
    tables: Sequence[Path],
    columns: Mapping[str, str],
) -> Iterator[Records]:
    """The given records, or temporary ones that hold the images just as the run's own records would."""
    known = run.description.records
    if records:
        known.check_compatible(inputs := Records(records))
        yield inputs
    elif bool(known.features) != bool(features):
        raise InputError(
            f"{run.path} scores {'--features' if known.features else '--images'}, or --records of those."
        )
    else:
        with TemporaryDirectory() as scratch:
            place = Path(scratch, "records")
            inputs = prepare_for_scoring(images, features, tables, place, known.size, known.geometry, columns)
            known.check_compatible(inputs, "--features")
            yield inputs


def remark(run: Run, inputs: Records, chosen: Mapping[int, int]) -> None:
    known, manifest = run.description.records, inputs.manifest
    scored = f"{counted(manifest.images, 'image')} of {counted(manifest.patients, 'patient')}"
    note(f"Scoring {scored} with {describe_choice(chosen)}.")
    if manifest.size != known.size:
        note(f"Warning: these records are {manifest.size} px, and the run trained on {known.size} px ones.")
    warn_of_leakage(run, inputs, chosen)
    if run.config.metadata:
        warn_of_unknown(inputs.rows, "the images to score")
    if manifest.skipped:
        note(f"Warning: `prepare` skipped {counted(len(manifest.skipped), 'image')}, which will have no row.")
    if run.uses_context(chosen) and manifest.patients == manifest.images > 1:
        note("Warning: no patient has two images (does the table have patient ids?), so none has context.")


def warn_of_leakage(run: Run, inputs: Records, chosen: Mapping[int, int]) -> None:
    """Say how many of `inputs` the chosen folds' models saw in training, and how that is known."""
    known, seen = run.description, np.ones(len(run.images), bool)
    if len(chosen) == 1 and run.config.monitor != "fold":  # One model alone never saw its own fold.
        seen = ~run.images["fold"].isin(list(chosen)).to_numpy()
    if inputs.fingerprint == known.records.fingerprint:
        overlap = leakage.with_itself(inputs)
    elif records := _still_there(run, known.records):
        overlap = leakage.between(records, inputs)
    else:
        overlap = leakage.by_ids(run.images, inputs.rows)
        note(
            f"Warning: the run's records are no longer in {known.records.places[-1]}, so only names and "
            "patient ids are checked against its training images. A renamed copy would not be noticed."
        )
    _warn(overlap, np.flatnonzero(seen), inputs, "its records")
    for noted in known.extras:
        if extra := _still_there(run, noted):
            _warn(leakage.between(extra, inputs), np.arange(len(extra)), inputs, "its --extra")
        else:
            note(
                f"Warning: the run's --extra records are no longer in {noted.places[-1]}, so these images "
                "are not checked against them."
            )


def _still_there(run: Run, known: RecordsNote) -> Records | None:
    """Scoring does not need a run's own records, so their loss or damage must not stop it."""
    try:
        records = run.find(known)
        records.verify()
    except (InputError, OSError):
        return None
    return records


def _warn(overlap: leakage.Overlap, seen: np.ndarray, inputs: Records, where: str) -> None:
    reasons = overlap.reasons(seen)
    if count := int((reasons != "").sum()):
        which = "these images" if count == len(inputs) else f"{count:,} of these {len(inputs):,} images"
        warning = (
            f"Warning: the run trained on {which}, or on their lesions or patients. They were seen in "
            f"training, in {where}: {leakage.tally(reasons)}. Judge it by `evaluate`, not by these scores."
        )
        note(" ".join([warning, *overlap.caveats]))
