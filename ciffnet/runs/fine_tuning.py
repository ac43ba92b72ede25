"""`train --fine-tune`: the settings and the weights that a new run takes from an earlier one."""

from collections.abc import Sequence

import numpy as np

from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.config import Config
from ciffnet.runs import weights
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.records import Records

_HIGHEST_RATE = 1e-4  # Adam's first steps move every weight by the whole rate, however well it fits.
_OF_ITS_OWN_DATA = ("extra_weights", "withhold", "warmup_epochs", "cache_dir")


def starting_config(parent: Run) -> Config:
    rates = [min(rate, _HIGHEST_RATE) for rate in parent.config.learning_rates]
    return parent.config.updated(
        Config().model_dump(include=set(_OF_ITS_OWN_DATA)) | {"learning_rates": rates}
    )


def choose_starts(
    run: Run, parent: Run, records: Records, folds: Sequence[int]
) -> dict[int, tuple[int, int]]:
    """For each fold yet to begin, a fold and phase of `parent` that saw none of its held-out patients."""
    seen, trained, starts = TrainingOverlap(parent, records), parent.trained(), {}
    for gap in seen.gaps:
        warn(gap)
    for fold in folds:
        held_out = records.rows["fold"].to_numpy() == fold
        # The folds that have trained furthest come first, and among them the one with this fold's number.
        order = sorted(trained, key=lambda k: (-trained[k], (k - fold) % len(parent.folds)))
        faults = {k: [how for rows, how in seen.by([k]) if rows[held_out].any()] for k in order}
        if all(faults.values()):
            known = records.rows[np.any([rows for rows, _ in seen.by(trained)], axis=0)]
            patients = listing(known["patient_id"].str.removeprefix(NO_PATIENT).unique(), most=50)
            raise InputError(
                f"--fine-tune: each model of {parent.path} has seen some of the patients that fold {fold} of "
                f"{records.path} holds out, so its AUC would be too high. {faults[order[0]][0]} Leave the "
                f"patients that it knows out of the table, or give them the folds in "
                f"{parent.path / 'images.csv'}. They are: {patients}. {' '.join(seen.details)}".strip()
            )
        start = next((k, trained[k]) for k in order if not faults[k])
        has_begun = run.start(fold).exists() and any(run.fold(fold).glob("phase*"))
        if not has_begun:
            starts[fold] = start
        elif weights.digest(weights.load(run.start(fold))) != weights.digest(_weights_of(parent, *start)):
            raise InputError(
                f"{run.path} started from other weights than those of {parent.path}. Leave --fine-tune "
                "out to go on with it, or choose a new --run."
            )
    return starts


def store_starts(run: Run, parent: Run, starts: dict[int, tuple[int, int]]) -> None:
    for fold, (theirs, phase) in starts.items():
        logger.info(f"Fold {fold} starts from phase {phase} of fold {theirs} of {parent.path}.")
        weights.save(run.start(fold), _weights_of(parent, theirs, phase))


def _weights_of(run: Run, fold: int, phases: int) -> weights.Arrays:
    """Each part as the last phase that trained it left it."""
    arrays: dict[str, np.ndarray] = {}
    for phase in range(1, phases + 1):
        later = run.phase_weights(fold, phase)
        replaced = set(map(weights.group_of, later))
        kept = {name: array for name, array in arrays.items() if weights.group_of(name) not in replaced}
        arrays = kept | later
    return arrays
