"""Which rows a fold trains on, validates on and reports. It does not depend on a run's seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from ciffnet.config import Config
from tfrecords_tools._support.errors import InputError, counted
from tfrecords_tools.folds import balanced_split
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.links import overlap
from tfrecords_tools.records import Records

_INNER_PARTS, _INNER_PARTS_IF_FEW = 7, 5  # The validation split is one of so many parts.
_ENOUGH_POSITIVES = 20
_WITHHELD_PARTS = 20


@dataclass(frozen=True)
class Split:
    """The numbers of a fold's labelled rows. `with_unlabelled_siblings` adds the rest of their patients.

    Phases on single images train on `single_images`, and those that need whole patients on `train`. The rows
    of `--extra` follow the records', and appear in `single_images` alone.
    """

    single_images: np.ndarray
    train: np.ndarray
    validation: np.ndarray  # empty where the training loss is monitored
    held_out: np.ndarray
    monitor: str
    messages: tuple[str, ...]  # Those about `--extra` come last.


def all_rows(records: Records, extras: Sequence[Records]) -> pd.DataFrame:
    """Join the sets' rows, numbered one after another.

    `record_set` is 0 for the records, and counts the extra sets from 1.
    """
    parts, start = [], 0
    for number, one in enumerate([records, *extras]):
        # Each set numbers these from 0, and so below its own length.
        numbers = {name: one.rows[name] + start for name in ("patient", "lesion", "group")}
        parts.append(one.rows.assign(record_set=number, **numbers))
        start += len(one)
    return pd.concat(parts, ignore_index=True)


def with_unlabelled_siblings(rows: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    """Add the lesions that are only context to some rows.

    Args:
        rows: Row numbers.
        table: The rows of all record sets.

    Returns:
        `rows` in their order, followed by their patients' other rows that have no label.
    """
    patient, unlabelled = table["patient"].to_numpy(), np.flatnonzero(table["target"] == UNLABELLED)
    siblings = unlabelled[np.isin(patient[unlabelled], patient[rows])]
    return np.concatenate([rows, siblings[~np.isin(siblings, rows)]])


def make_split(
    records: Records, extras: Sequence[Records], fold: int, config: Config, withheld: float = 0.0
) -> Split:
    """Hold a fold out, set a validation split aside, and add the `--extra` rows that neither is linked to."""
    split = _own_split(records, fold, config, withheld)
    single_images, messages = split.single_images, list(split.messages)
    start = len(records)
    for extra in extras:
        unseen = np.concatenate([split.held_out, np.setdiff1d(split.validation, split.single_images)])
        usable, message = _usable_extra(
            records, extra, with_unlabelled_siblings(unseen, records.rows), config
        )
        single_images = np.concatenate([single_images, start + usable])
        messages.append(f"{extra.path}: {message}" if len(extras) > 1 else message)
        start += len(extra)
    if len(np.unique(all_rows(records, extras)["target"].to_numpy()[single_images])) < 2:
        hint = f" {messages[-1]}" if extras else ""
        raise InputError(f"Fold {fold} leaves phase 1 without both positive and negative images.{hint}")
    return replace(split, single_images=single_images, messages=tuple(messages))


def _own_split(records: Records, fold: int, config: Config, withheld: float) -> Split:
    """Split the records alone, without `--extra`."""
    folds, labels, groups = (records.rows[name].to_numpy() for name in ("fold", "target", "group"))
    if records.manifest.folds == 1:
        raise InputError(f"{records.path} has one fold only. Prepare it with --folds 2 or more.")
    held_out, train = (np.flatnonzero(own & (labels != UNLABELLED)) for own in (folds == fold, folds != fold))
    if not (len(held_out) and len(train)):
        raise InputError(f"A fold of {records.path} has no labelled lesion. Prepare it with fewer --folds.")

    def dealt(rows: np.ndarray, parts: int) -> np.ndarray:
        return balanced_split(groups[rows], labels[rows], parts, records.manifest.seed + fold)

    def last_part(parts: int) -> np.ndarray:
        """Mark the last part's rows, since the first part gets the patient with the most melanomas."""
        return np.asarray(dealt(train, parts) == parts - 1)

    monitor, validation, messages, everyone = config.monitor, train[:0], [], train
    if monitor in ("auto", "inner"):
        inner = last_part(_INNER_PARTS)
        positives = labels[train[inner]].sum()
        is_usable = positives >= _ENOUGH_POSITIVES
        if monitor == "auto" and not is_usable:
            inner = last_part(_INNER_PARTS_IF_FEW)
            positives = labels[train[inner]].sum()
            is_usable = all(len(np.unique(labels[train[own]])) == 2 for own in (inner, ~inner))
        if is_usable:
            validation, train = train[inner], train[~inner]
        elif not config.is_cross_fitted:
            monitor = "train"
            messages.append(
                f"A validation split would have only {counted(positives, 'positive')}, so there is none. "
                "The last epoch is kept, and the learning rate follows the training loss."
            )
    elif monitor == "fold":
        validation = held_out
        messages.append(
            "The schedule and the choice of epoch follow the reported fold: its AUC is optimistic."
        )
    single_images = everyone if config.is_cross_fitted else train
    if withheld:
        single_images = train[dealt(train, _WITHHELD_PARTS) >= round(_WITHHELD_PARTS * withheld)]
    return Split(single_images, train, validation, held_out, monitor, tuple(messages))


def _usable_extra(
    records: Records, extra: Records, unseen: np.ndarray, config: Config
) -> tuple[np.ndarray, str]:
    """The rows of `extra` that have nothing in common with the `unseen` rows of `records`, and a message."""
    links = _links(records, extra, config.inputs)
    reasons = links.reasons(unseen)
    is_labelled = extra.rows["target"].to_numpy() != UNLABELLED
    usable, labelled = np.flatnonzero(is_labelled & (reasons == "")), is_labelled.sum()
    message = f"--extra adds {counted(len(usable), 'image')} to train on"
    if len(usable) < labelled:
        message += (
            f", and leaves out {labelled - len(usable):,} that the fold or the validation split has too: "
            f"{overlap.tally(reasons[is_labelled])}"
        )
    return usable, " ".join([f"{message}.", *links.details])


@lru_cache(maxsize=8)  # Every fold asks.
def _links(records: Records, extra: Records, inputs: tuple[str, ...]) -> overlap.Overlap:
    known = records.identities(inputs).compact()
    return overlap.between(known, extra.identities(inputs), extra.rows["group"].to_numpy())


def describe(split: Split, records: Records) -> pd.DataFrame:
    """List how this fold uses each patient who has a labelled lesion, for a person to read."""
    use = np.full(len(records), "train, after phase 1", dtype=object)
    use[split.validation] = "inner"
    use[split.single_images[split.single_images < len(records)]] = "train"
    use[split.held_out] = "held out"
    uses = pd.DataFrame({"patient_id": records.rows["patient_id"], "use": use})
    return uses[records.rows["target"] != UNLABELLED].drop_duplicates()
