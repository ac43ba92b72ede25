"""Which rows are positive, given all that a table's columns of labels say."""

import shlex
from collections import Counter
from collections.abc import Mapping
from itertools import permutations
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ciffnet_support.errors import InputError, counted, listing
from ciffnet_support.terminal import note
from tfrecords_tools.diagnoses import BY_CODE, Vocabulary, word_key
from tfrecords_tools.label_columns import (
    ARCHIVE_VERDICTS,
    EITHER_VERDICTS,
    INDETERMINATE,
    LabelColumns,
    find_label_columns,
)

Positive = Literal["melanoma", "malignant"]
UNLABELLED = -1
_MOST_WORDS = 40


class Labels(NamedTuple):
    values: np.ndarray
    source: str  # the columns that decided, for the summary
    diagnoses: pd.DataFrame | None = None  # each row's `word`, and its class's `code` if it is known


class WordCount(NamedTuple):
    word: str
    code: str
    negative: int
    positive: int


def read_labels(
    table: pd.DataFrame,
    positive: Positive,
    chosen: str | None = None,
    *,
    diagnosis: str | None = None,
    vocabulary: Vocabulary | None = None,
    origins: Mapping[str, object] | None = None,
) -> Labels:
    """Label each row 0 or 1, or all rows UNLABELLED. `table` is indexed by image name.

    `chosen` and `diagnosis` name columns, and `origins` gives the file that each column came from.

    Each column becomes a reading: a frame of 0, 1 or NaN for these, which decide in this order.

    - `melanoma` and `malignant`: what the column states. No two columns may contradict each other.
    - `usual`: the label of a borderline diagnosis.
    - `assumed`: a verdict on the other question. It decides only a row with no diagnosis, and warns.
    """
    vocabulary = vocabulary or Vocabulary()
    columns = find_label_columns(table, vocabulary, chosen, diagnosis)
    diagnoses = {name: _diagnosis(words, positive, vocabulary) for name, words in columns.diagnoses.items()}
    verdicts = _verdicts(table, columns, diagnoses, positive, bool(chosen), origins or {})
    readings = diagnoses | verdicts if positive == "melanoma" else verdicts | diagnoses
    _check_agreement(readings, positive)
    _check_words_are_used(columns, vocabulary)
    named = _name_rows(diagnoses, table.index)
    labels, used = pd.Series(np.nan, index=table.index), []
    for step in (positive, "usual", "assumed"):
        for name, reading in (readings if step == positive else verdicts | diagnoses).items():
            decides = labels.isna() & reading[step].notna() & ((named["word"] == "") | (step != "assumed"))
            if decides.any():
                used.append(name)
                labels = labels.mask(decides, reading[step])
            if decides.any() and step == "assumed":
                taken = "positive as melanoma" if positive == "melanoma" else "negative as benign"
                note(
                    f"Warning: with no diagnosis, column {name} is read with {taken}, though it may be "
                    f"another cancer, in {counted(decides.sum(), 'row')}: {listing(table.index[decides])}."
                )
    stated = any(one[["melanoma", "malignant"]].notna().any(axis=None) for one in readings.values())
    if not used and not stated and (named["word"] == "").all():
        return Labels(np.full(len(table), UNLABELLED), "")
    if labels.isna().any():
        raise _undecided(labels.isna(), named, readings, positive)
    return Labels(labels.to_numpy(int), ", then ".join(dict.fromkeys(used)), named if diagnoses else None)


def count_words(diagnoses: pd.DataFrame, labels: pd.Series) -> list[WordCount]:
    """How many rows each word gave to each class. The rarest of very many words are counted by class."""
    common = diagnoses["word"].isin(diagnoses["word"].value_counts().index[:_MOST_WORDS])
    words = diagnoses["word"].where(common, "(rarer words)").replace("", "(none)")
    counts = Counter(zip(diagnoses["code"], words, labels, strict=True))
    order = [*BY_CODE, ""]
    pairs = sorted({key[:2] for key in counts}, key=lambda pair: (order.index(pair[0]), pair[1]))
    return [WordCount(word, code, counts[code, word, 0], counts[code, word, 1]) for code, word in pairs]


def _reading(index: pd.Index, **answers: pd.Series | None) -> pd.DataFrame:
    blank = dict.fromkeys(("melanoma", "malignant", "usual", "assumed"), np.nan)
    return pd.DataFrame(blank | {name: one for name, one in answers.items() if one is not None}, index=index)


def _diagnosis(words: pd.Series, positive: Positive, vocabulary: Vocabulary) -> pd.DataFrame:
    found = {word: vocabulary.identify(word) for word in words.unique()}
    codes = words.map({word: one.code if one else "" for word, one in found.items()})
    melanoma, malignant, borderline = (
        codes.map({code: np.float64(getattr(one, fact)) for code, one in BY_CODE.items()}).astype(float)
        for fact in ("melanoma", "malignant", "borderline")
    )
    usual = malignant.where(borderline == 1) if positive == "malignant" else None
    reading = _reading(words.index, melanoma=melanoma, malignant=malignant.mask(borderline == 1), usual=usual)
    return reading.assign(word=words, code=codes)


def _verdicts(
    table: pd.DataFrame,
    columns: LabelColumns,
    diagnoses: Mapping[str, pd.DataFrame],
    positive: Positive,
    chosen: bool,
    origins: Mapping[str, object],
) -> dict[str, pd.DataFrame]:
    """Read each verdict as being about melanoma, or about any malignancy."""
    readings = {}
    for name, values in (columns.melanoma_flags | columns.verdicts).items():
        if name in columns.melanoma_flags:
            meaning, assumable = "melanoma", bool(columns.one_hot)
        elif chosen or name in EITHER_VERDICTS:
            meaning, assumable = _meaning(name, columns, diagnoses, origins) or positive, True
        else:
            meaning, assumable = "malignant", name in ARCHIVE_VERDICTS
        unsure = table[name].str.lower().isin(INDETERMINATE) if name in table else values.isna()
        firm = values.mask(unsure)
        # A melanoma is malignant, and a benign lesion is no melanoma.
        readings[name] = _reading(
            table.index,
            melanoma=firm if meaning == "melanoma" else firm.where(firm == 0),
            malignant=firm if meaning == "malignant" else firm.where(firm == 1),
            usual=values.where(unsure),
            assumed=firm if assumable else None,
        )
    return readings


def _meaning(
    name: str, columns: LabelColumns, diagnoses: Mapping[str, pd.DataFrame], origins: Mapping[str, object]
) -> str | None:
    """What a verdict such as `target` means, as shown by what it says of cancers other than melanoma."""
    values = columns.verdicts[name]
    others = [one[one["melanoma"] == 0] for one in diagnoses.values()]
    if any((values[one.index[one["malignant"] != 0]] == 1).any() for one in others):
        return "malignant"
    if any((values[one.index[one["malignant"] == 1]] == 0).any() for one in others):
        return "melanoma"
    # One file may hold a verdict on melanoma beside a wider one on malignancy.
    verdicts = columns.melanoma_flags | columns.verdicts
    for narrow, wide in permutations(verdicts, 2):
        possible = narrow in (*columns.melanoma_flags, "target") and wide in columns.verdicts
        if possible and name in (narrow, wide) and origins.get(narrow) == origins.get(wide):
            differ = (verdicts[narrow] == 0) & (verdicts[wide] == 1)
            if differ.any():
                meaning = "melanoma" if name == narrow else "malignant"
                note(
                    f"Warning: column {name} is read as '{meaning} or not', since {narrow} is negative where "
                    f"{wide} is positive: {listing(values.index[differ])}."
                )
                return meaning
    return None


def _check_agreement(readings: Mapping[str, pd.DataFrame], positive: Positive) -> None:
    for (first, yes), (second, no) in permutations(readings.items(), 2):
        clash = (yes[["melanoma", "malignant"]] - no[["melanoma", "malignant"]] == 1).any(axis=1)
        clash &= yes[positive] != no[positive]  # A dispute that cannot change the label does no harm.
        if clash.any():
            benign = (no["malignant"][clash] != 1).any()
            raise InputError(
                f"The labels disagree. Column {first} names "
                f"a {'cancer' if benign else 'melanoma'} where {second} says "
                f"{'benign' if benign else 'another cancer'}: {listing(yes.index[clash])}. Correct "
                "them, or let one column decide with --column target=NAME."
            )


def _check_words_are_used(columns: LabelColumns, vocabulary: Vocabulary) -> None:
    if vocabulary.own:
        cells = [cell for words in columns.diagnoses.values() for cell in words.unique()]
        words = [*cells, *(level for cell in cells for level in cell.split(":"))]
        present = set(
            map(word_key, [*words, *"+".join([columns.one_hot, *columns.melanoma_flags]).split("+")])
        )
        if unused := [word for word in vocabulary.own if word not in present]:
            note(f"Warning: --diagnosis changes nothing for {listing(unused)}, which no row has.")


def _name_rows(diagnoses: Mapping[str, pd.DataFrame], index: pd.Index) -> pd.DataFrame:
    """Each row's first known diagnosis, or else its first unknown one."""
    named = pd.DataFrame({"word": "", "code": ""}, index=index)
    for part in ("code", "word"):
        for reading in diagnoses.values():
            takes = (named["word"] == "") & (reading[part] != "")
            named = named.mask(takes, reading[["word", "code"]], axis=0)
    return named


def _undecided(
    open_rows: pd.Series, named: pd.DataFrame, readings: Mapping[str, pd.DataFrame], positive: Positive
) -> InputError:
    other = "malignant" if positive == "melanoma" else "melanoma"
    worded = named[open_rows & (named["word"] != "")]
    if len(worded):
        counts = worded["word"].value_counts()
        words = listing((f"{word!r} ({counted(count, 'row')})" for word, count in counts.items()), 20)
        fault = "are not known" if (worded["code"] == "").all() else f"do not say '{positive} or not'"
        example = shlex.quote(f"{counts.index[0]}=KNOWN")
        return InputError(
            f"These diagnoses in column {listing(name for name, one in readings.items() if 'word' in one)} "
            f"{fault}, and no other column decides their rows: {words}. Map each, as in --diagnosis "
            f"{example}, where KNOWN is one of {listing(BY_CODE, 20)}. Or name a 0/1 column with "
            "--column target=NAME"
            + ("." if (worded["code"] == "").any() else f", or use --positive {other}.")
        )
    for name, reading in readings.items():
        if reading[other][open_rows].notna().all():
            return InputError(
                f"Column {name} says '{other} or not', which does not tell melanoma from other cancers for "
                f"{listing(named.index[open_rows])}. Use --positive {other}, add a table of diagnoses, or "
                f"take the column at its word with --column target={name}."
            )
    return InputError(
        f"Found no label in {listing(readings)}: {listing(named.index[open_rows])} "
        f"({counted(open_rows.sum(), 'row')}). Label them, or move them to a table of their own."
    )
