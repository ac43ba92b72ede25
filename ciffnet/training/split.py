"""Which rows a fold trains on, watches and reports. It depends on the records alone, not on a run's seed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ciffnet.config import Config
from tfrecords_tools.errors import InputError
from tfrecords_tools.folds import SAME_LESION, balanced_split, linked
from tfrecords_tools.records import Records

INNER_PARTS = 7
FEWEST_INNER_POSITIVES = 20


@dataclass(frozen=True)
class Split:
    """Row numbers. Those of `--extra` follow the records', and appear in `first_phase` alone."""

    first_phase: np.ndarray
    train: np.ndarray
    watch: np.ndarray  # empty where the training loss is watched
    held_out: np.ndarray
    monitor: str
    remarks: tuple[str, ...]


def all_rows(records: Records, extra: Records | None) -> pd.DataFrame:
    return pd.concat([records.rows, extra.rows], ignore_index=True) if extra else records.rows


def make_split(records: Records, extra: Records | None, fold: int, config: Config) -> Split:
    folds, target, family = (records.rows[name].to_numpy() for name in ("fold", "target", "family"))
    held_out, train = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
    if not len(train):
        raise InputError(f"{records.path} has one fold only. Prepare it with --folds 2 or more.")
    seed, monitor, remarks = records.manifest.seed + fold, config.monitor, []
    watch = held_out if monitor == "fold" else train[:0]
    if monitor == "inner":
        # The last part, since the first is dealt the patient with the most melanomas.
        inner = balanced_split(family[train], target[train], INNER_PARTS, seed) == INNER_PARTS - 1
        positives = target[train[inner]].sum()
        if positives >= FEWEST_INNER_POSITIVES:
            watch, train = train[inner], train[~inner]
        else:
            monitor = "train"
            remarks.append(
                f"An inner split would have {positives} positives, fewer than {FEWEST_INNER_POSITIVES}: "
                "training on all training patients for the set epochs, scheduled by the training loss."
            )
    elif monitor == "fold":
        remarks.append("The schedule and the choice of epoch watch the reported fold: its AUC is optimistic.")
    first_phase = train
    if config.withhold:
        first_phase = train[
            balanced_split(family[train], target[train], 20, seed) >= round(20 * config.withhold)
        ]
    if extra:
        group = linked(all_rows(records, extra), ["patient_id", *SAME_LESION])
        usable = ~np.isin(group[len(records) :], group[np.concatenate([held_out, watch])])
        first_phase = np.concatenate([first_phase, len(records) + np.flatnonzero(usable)])
        remarks.append(
            f"--extra adds {usable.sum()} images to phase 1; {(~usable).sum()} are left out for sharing a "
            "patient or a duplicate with the fold or the inner split."
        )
    if len(np.unique(all_rows(records, extra)["target"].to_numpy()[first_phase])) < 2:
        hint = " With withhold = 1, it trains on --extra alone." if config.withhold == 1 else ""
        raise InputError(f"Fold {fold} leaves phase 1 without both positive and negative images.{hint}")
    return Split(first_phase, train, watch, held_out, monitor, tuple(remarks))


def describe(split: Split, records: Records) -> pd.DataFrame:
    """Each patient's part in this fold, for a person to read."""
    use = np.full(len(records), "train, after phase 1", dtype=object)
    use[split.first_phase[split.first_phase < len(records)]] = "train"
    use[split.watch] = "inner"
    use[split.held_out] = "held out"
    return pd.DataFrame({"patient_id": records.rows["patient_id"], "use": use}).drop_duplicates()
