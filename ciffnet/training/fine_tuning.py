"""`train --fine-tune`: the settings and the weights that a new run takes from an earlier one."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.config import Config
from ciffnet.models.backbones import freeze_statistics
from ciffnet.models.network import Network, is_backbone, layers_of
from ciffnet.runs import weights
from ciffnet.runs.folder import Run, Start
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import write_json
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.records import Records

# Adam's first steps move every weight by the whole learning rate, however well it fits.
_HIGHEST_LEARNING_RATE = 1e-4
# These settings suited the parent's own data, and go back to their defaults.
_NOT_INHERITED = ("extra_weights", "monitor", "warmup_epochs", "cache_dir")


def starting_config(parent: Run) -> Config:
    """Return the settings that a run starts from when it fine-tunes `parent`."""
    rates = [min(rate, _HIGHEST_LEARNING_RATE) for rate in parent.config.learning_rates]
    return parent.config.updated(Config().model_dump(include=set(_NOT_INHERITED)) | {"learning_rates": rates})


def choose_starts(run: Run, parent: Run, records: Records, folds: Sequence[int]) -> dict[int, Start]:
    """Choose, for each fold yet to begin, a model of `parent` that saw none of its held-out patients."""
    overlap, trained, starts = TrainingOverlap(parent, records), parent.trained(), {}
    warn(*overlap.gaps)
    for fold in folds:
        held_out = records.rows["fold"].to_numpy() == fold
        # The folds that have trained furthest come first, and among them the one with this fold's number.
        order = sorted(trained, key=lambda k: (-trained[k], (k - fold) % len(parent.folds)))
        overlaps = {k: [how for rows, how in overlap.by([k]) if rows[held_out].any()] for k in order}
        if all(overlaps.values()):
            known = records.rows[np.any([rows for rows, _ in overlap.by(trained)], axis=0)]
            patients = listing(known["patient_id"].str.removeprefix(NO_PATIENT).unique(), most=50)
            raise InputError(
                f"--fine-tune: each model of {parent.path} has seen some of the patients that fold {fold} of "
                f"{records.path} holds out, so its AUC would be too high. {overlaps[order[0]][0]} Leave the "
                f"patients that it knows out of the table, or give them the folds in "
                f"{parent.path / 'images.csv'}. They are: {patients}. {' '.join(overlap.details)}".strip()
            )
        theirs = next(k for k in order if not overlaps[k])
        start = Start(**parent.describe({theirs: trained[theirs]})[0])
        has_begun = run.start(fold).exists() and any(run.fold(fold).glob("phase*"))
        if not has_begun:
            starts[fold] = start
        elif weights.digest(run.starting_weights(fold)) != weights.digest(
            parent.weights_after(start.fold, start.phase)
        ):
            raise InputError(
                f"{run.path} started from other weights than those of {parent.path}. Leave --fine-tune "
                "out to go on with it, or choose a new --run."
            )
    return starts


def store_starts(run: Run, parent: Run, starts: Mapping[int, Start]) -> None:
    """Copy each fold's starting weights into the run, which then no longer needs its parent."""
    for fold, start in starts.items():
        logger.info(f"Fold {fold} starts from phase {start.phase} of fold {start.fold} of {parent.path}.")
        write_json(run.start(fold).with_suffix(".json"), start.model_dump())
        weights.save(run.start(fold), parent.weights_after(start.fold, start.phase))


def inherit(network: Network, run: Run, fold: int, trained_earlier: Collection[str]) -> bool:
    """Give the parent's weights to the layers that are new in this phase, and return whether it had any."""
    layers, arrays = network.layers, run.starting_weights(fold)
    variables = weights.named(layers)
    stored = weights.stored_layers(variables, arrays)
    inherited = [name for name in layers if name in stored and name not in trained_earlier]
    parents = weights.matched(weights.of_layers(variables, stored), arrays, run.start(fold))
    for name, variable in weights.of_layers(variables, inherited).items():
        value = parents[name]
        if name.startswith("context_") and weights.layer_of(name) not in layers_of(network.head):
            # The earlier phases have adapted the primary's extractor to the new records. The context's has
            # waited meanwhile, so it is given the same change.
            primary = name.removeprefix("context_")
            value = value + (variables[primary].numpy() - parents[primary])
        variable.assign(value)
    for name in filter(is_backbone, stored):
        freeze_statistics(layers[name])  # New statistics would shift the features under all that follows.
    return bool(inherited)
