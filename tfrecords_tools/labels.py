"""Which rows are positive, across the label columns of the ISIC sets."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ciffnet_support.errors import InputError, listing
from tfrecords_tools.delimited import MISSING, numbers

Positive = Literal["melanoma", "malignant"]
UNLABELLED = -1

# In order of precedence. The first group says "malignant or not", the second names a diagnosis.
_VERDICTS = ("target", "benign_malignant", "diagnosis_1", "iddx_1")
_DIAGNOSES = ("diagnosis_3", "iddx_3", "diagnosis_2", "iddx_2", "dx", "diagnosis")
_ONE_HOT = ("mel", "bcc", "scc")
COLUMNS = (*_VERDICTS, *_DIAGNOSES, *_ONE_HOT)

_WORDS = {
    **dict.fromkeys(["true", "yes", "malignant", "melanoma", "mel"], 1.0),
    **dict.fromkeys(["false", "no", "benign", "indeterminate"], 0.0),
    **dict.fromkeys(["indeterminate/benign", "indeterminate/malignant"], 0.0),
}
_MELANOMA = r"(?<!non-)(?<!non )(?<!non)(?<!not )melanoma|^mel$|lentigo maligna"
_MALIGNANT = _MELANOMA + r"|carcinoma|sarcoma|^malignant|^bcc$|^scc$|^akiec$"


class Labels(NamedTuple):
    values: np.ndarray
    source: str  # the columns that decided, for the summary


def read_labels(table: pd.DataFrame, positive: Positive, chosen: str | None = None) -> Labels:
    """Label each row 0 or 1, or all rows UNLABELLED. `table` is indexed by image name.

    A `chosen` column is taken at its word. Otherwise a diagnosis decides what is melanoma, because
    `target` means any malignancy in some sets, and `target` decides the rows that have no diagnosis.
    """
    if chosen:
        opinions = {chosen: _binary(table[chosen])}
    else:
        verdicts = {name: _binary(table[name]) for name in _VERDICTS if name in table}
        diagnoses = _diagnoses(table, positive)
        opinions = diagnoses | verdicts if positive == "melanoma" else verdicts | diagnoses
        if verdicts:
            _check_agreement(next(iter(verdicts.items())), diagnoses)
            if positive == "melanoma" and len(opinions) > 1:
                opinions = _without_later_verdicts(opinions, list(verdicts))
    labels = pd.Series(np.nan, index=table.index)
    used = []
    for name, opinion in opinions.items():
        if (labels.isna() & opinion.notna()).any():
            used.append(name)
            labels = labels.fillna(opinion)
    if not used:
        return Labels(np.full(len(table), UNLABELLED), "")
    if labels.isna().any():
        raise InputError(
            f"{labels.isna().sum()} rows have no label in {listing(opinions)}: "
            f"{listing(table.index[labels.isna()])}. Label them, or move them to a table of their own."
        )
    return Labels(labels.to_numpy(int), ", then ".join(used))


def _without_later_verdicts(opinions: dict[str, pd.Series], verdicts: list[str]) -> dict[str, pd.Series]:
    """A gap in `target` is a fault to report, and not one to fill from `benign_malignant`."""
    filled = [name for name in verdicts if opinions[name].notna().any()]
    return {name: opinion for name, opinion in opinions.items() if name not in filled[1:]}


def _binary(cells: pd.Series) -> pd.Series:
    text = cells.str.lower()
    values = text.map(_WORDS).astype(float).fillna(numbers(text))
    bad = ~values.isin([0, 1]) & ~text.isin(MISSING)
    if bad.any():
        found = listing(f"{name} has {cell!r}" for name, cell in cells[bad].items())
        raise InputError(
            f"Column {cells.name} needs 0 or 1, true or false, or benign or malignant, but {found}."
        )
    return values


def _diagnoses(table: pd.DataFrame, positive: Positive) -> dict[str, pd.Series]:
    opinions = {}
    if "mel" in table:
        hot = [name for name in (_ONE_HOT if positive == "malignant" else ["mel"]) if name in table]
        opinions["+".join(hot)] = pd.concat([_binary(table[name]) for name in hot], axis=1).max(axis=1)
    for name in _DIAGNOSES:
        if name in table:
            text = table[name].str.lower()
            if numbers(text).notna().any():
                raise InputError(
                    f"Column {name} holds numbers, not diagnoses. Name the 0/1 label with "
                    "--column target=NAME."
                )
            found = text.str.contains(_MELANOMA if positive == "melanoma" else _MALIGNANT)
            opinions[name] = found.astype(float).mask(text.isin(MISSING | {"unknown", "unk"}))
    return opinions


def _check_agreement(verdict: tuple[str, pd.Series], diagnoses: dict[str, pd.Series]) -> None:
    name, malignant = verdict
    for column, found in diagnoses.items():
        clash = (found == 1) & (malignant == 0)
        if clash.any():
            raise InputError(
                f"Column {column} names a cancer where {name} says benign: {listing(found.index[clash])}. "
                f"Correct them, or let one column decide with --column target={name}."
            )
