"""Which rows are positive, given all that a table's columns of labels say.

Each column becomes a reading: a frame of 0, 1 or NaN under these names, which decide in this order.

- `melanoma` and `malignant`: what the column states. No two columns may contradict each other.
- `usual`: the label of a borderline diagnosis.
- `assumed`: a verdict on the other question. It decides only a row with no diagnosis, and warns.

The reading of a column of diagnoses also has each row's `word`, and the `code` of its class.
"""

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
_QUESTIONS = ["melanoma", "malignant"]
_Readings = Mapping[str, pd.DataFrame]  # by the name of the column that was read


class Labels(NamedTuple):
    values: np.ndarray
    source: str  # the columns that decided, for the summary
    diagnoses: pd.DataFrame | None = None  # each row's `word`, and its class's `code` if it is known


class WordCount(NamedTuple):
    word: str
    code: str
    negative: int
    positive: int


class _Meaning(NamedTuple):
    """How a column of verdicts is to be read."""

    question: str  # `melanoma` or `malignant`
    assumable: bool  # whether it may stand in for a verdict on the other question


def read_labels(
    table: pd.DataFrame,
    positive: Positive,
    chosen: Mapping[str, str],
    vocabulary: Vocabulary,
    origins: Mapping[str, object],
) -> Labels:
    """Label each row 0 or 1, or all rows UNLABELLED. `table` is indexed by image name.

    `chosen` has the columns that the user named for the roles `target` and `diagnosis`, and `origins` gives
    the file that each column came from.
    """
    columns = find_label_columns(table, vocabulary, chosen.get("target"), chosen.get("diagnosis"))
    diagnoses = {name: _diagnosis(words, positive, vocabulary) for name, words in columns.diagnoses.items()}
    verdicts = {}
    for name, values in (columns.melanoma_flags | columns.verdicts).items():
        if name in columns.melanoma_flags:
            meaning = _Meaning("melanoma", assumable=bool(columns.one_hot))
        elif chosen.get("target") or name in EITHER_VERDICTS:
            shown = _shown_by_diagnoses(values, diagnoses) or _shown_by_verdicts(name, columns, origins)
            meaning = _Meaning(shown or positive, assumable=True)
        else:
            meaning = _Meaning("malignant", assumable=name in ARCHIVE_VERDICTS)
        unsure = table[name].str.lower().isin(INDETERMINATE) if name in table else values.isna()
        verdicts[name] = _verdict(values, unsure, meaning)

    readings = _by_precedence(diagnoses, verdicts, positive)
    _check_agreement(readings, positive)
    _check_words_are_used(columns, vocabulary)
    named = _name_rows(diagnoses, table.index)
    undiagnosed = named["word"] == ""
    labels, used = _decide(diagnoses, verdicts, undiagnosed, positive)
    stated = any(reading[_QUESTIONS].notna().any(axis=None) for reading in readings.values())
    if not used and not stated and undiagnosed.all():
        return unlabelled(len(table))
    if labels.isna().any():
        raise _undecided(labels.isna(), named, readings, positive)
    return Labels(labels.to_numpy(int), ", then ".join(used), named if diagnoses else None)


def unlabelled(count: int) -> Labels:
    return Labels(np.full(count, UNLABELLED), "")


def _by_precedence(diagnoses: _Readings, verdicts: _Readings, positive: Positive) -> _Readings:
    """Melanoma is best told by a diagnosis, and malignancy by a verdict."""
    return {**diagnoses, **verdicts} if positive == "melanoma" else {**verdicts, **diagnoses}


def _decide(
    diagnoses: _Readings, verdicts: _Readings, undiagnosed: pd.Series, positive: Positive
) -> tuple[pd.Series, list[str]]:
    """Each row's label, or NaN if nothing decides it, and the columns that decided any."""
    verdicts_first = {**verdicts, **diagnoses}
    steps = {
        positive: _by_precedence(diagnoses, verdicts, positive),
        "usual": verdicts_first,
        "assumed": verdicts_first,
    }
    labels = pd.Series(np.nan, index=undiagnosed.index)
    used = []
    for step, readings in steps.items():
        for name, reading in readings.items():
            decides = labels.isna() & reading[step].notna()
            if step == "assumed":
                decides &= undiagnosed
                _warn_of_assumption(name, labels.index[decides], positive)
            if decides.any():
                used.append(name)
                labels = labels.mask(decides, reading[step])
    return labels, list(dict.fromkeys(used))


def _warn_of_assumption(column: str, images: pd.Index, positive: Positive) -> None:
    if len(images):
        taken = "positive as melanoma" if positive == "melanoma" else "negative as benign"
        note(
            f"Warning: with no diagnosis, column {column} is read with {taken}, though it may be "
            f"another cancer, in {counted(len(images), 'row')}: {listing(images)}."
        )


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

    def fact(name: str) -> pd.Series:
        """A field of each row's class as 0 or 1, or NaN if the class is unknown or does not settle it."""
        return codes.map({code: np.float64(getattr(one, name)) for code, one in BY_CODE.items()}).astype(
            float
        )

    borderline = fact("borderline") == 1
    reading = _reading(
        words.index,
        melanoma=fact("melanoma"),
        malignant=fact("malignant").mask(borderline),
        usual=fact("malignant").where(borderline) if positive == "malignant" else None,
    )
    return reading.assign(word=words, code=codes)


def _verdict(values: pd.Series, unsure: pd.Series, meaning: _Meaning) -> pd.DataFrame:
    firm = values.mask(unsure)
    # A verdict half answers the other question: a melanoma is malignant, and a benign lesion is no melanoma.
    return _reading(
        values.index,
        melanoma=firm if meaning.question == "melanoma" else firm.where(firm == 0),
        malignant=firm if meaning.question == "malignant" else firm.where(firm == 1),
        usual=values.where(unsure),
        assumed=firm if meaning.assumable else None,
    )


def _shown_by_diagnoses(values: pd.Series, diagnoses: _Readings) -> str | None:
    """The question that a verdict such as `target` answers, by what it says of cancers besides melanoma."""
    not_melanomas = [reading[reading["melanoma"] == 0] for reading in diagnoses.values()]
    for rows in not_melanomas:
        maybe_cancers = rows.index[rows["malignant"] != 0]
        if (values[maybe_cancers] == 1).any():
            return "malignant"
    for rows in not_melanomas:
        cancers = rows.index[rows["malignant"] == 1]
        if (values[cancers] == 0).any():
            return "melanoma"
    return None


def _shown_by_verdicts(name: str, columns: LabelColumns, origins: Mapping[str, object]) -> str | None:
    """The question that a verdict answers, where one file has one on melanoma and a wider one beside it."""
    verdicts = columns.melanoma_flags | columns.verdicts
    for narrow, wide in permutations(verdicts, 2):
        possible = narrow in (*columns.melanoma_flags, "target") and wide in columns.verdicts
        if possible and name in (narrow, wide) and origins.get(narrow) == origins.get(wide):
            differ = (verdicts[narrow] == 0) & (verdicts[wide] == 1)
            if differ.any():
                question = "melanoma" if name == narrow else "malignant"
                note(
                    f"Warning: column {name} is read as '{question} or not', since {narrow} is negative "
                    f"where {wide} is positive: {listing(differ.index[differ])}."
                )
                return question
    return None


def _check_agreement(readings: _Readings, positive: Positive) -> None:
    for (first, yes), (second, no) in permutations(readings.items(), 2):
        clash = ((yes[_QUESTIONS] == 1) & (no[_QUESTIONS] == 0)).any(axis=1)
        clash &= yes[positive] != no[positive]  # A dispute that cannot change the label does no harm.
        if clash.any():
            if (no["malignant"][clash] == 1).all():
                dispute = f"a melanoma where {second} says another cancer"
            else:
                dispute = f"a cancer where {second} says benign"
            raise InputError(
                f"The labels disagree. Column {first} names {dispute}: {listing(yes.index[clash])}. Correct "
                "them, or let one column decide with --column target=NAME."
            )


def _check_words_are_used(columns: LabelColumns, vocabulary: Vocabulary) -> None:
    if not vocabulary.own:
        return
    # One-hot columns use a word by having it as their name. Their names are stored joined by `+`.
    words = "+".join([columns.one_hot, *columns.melanoma_flags]).split("+")
    for cells in columns.diagnoses.values():
        for cell in cells.unique():
            words += [cell, *cell.split(":")]
    present = set(map(word_key, words))
    if unused := [word for word in vocabulary.own if word not in present]:
        note(f"Warning: --diagnosis changes nothing for {listing(unused)}, which no row has.")


def _name_rows(diagnoses: _Readings, index: pd.Index) -> pd.DataFrame:
    """Each row's first known diagnosis, or else its first unknown one."""
    named = pd.DataFrame({"word": "", "code": ""}, index=index)
    for part in ("code", "word"):
        for reading in diagnoses.values():
            takes = (named["word"] == "") & (reading[part] != "")
            named = named.mask(takes, reading[["word", "code"]], axis=0)
    return named


def _undecided(
    open_rows: pd.Series, named: pd.DataFrame, readings: _Readings, positive: Positive
) -> InputError:
    """The error that best explains why `open_rows` have no label."""
    worded = named[open_rows & (named["word"] != "")]
    if len(worded):
        return _unhelpful_diagnoses(worded, readings, positive)
    other = _other_question(positive)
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


def _unhelpful_diagnoses(worded: pd.DataFrame, readings: _Readings, positive: Positive) -> InputError:
    columns = listing(name for name, reading in readings.items() if "word" in reading)
    counts = worded["word"].value_counts()
    words = listing((f"{word!r} ({counted(count, 'row')})" for word, count in counts.items()), 20)
    unknown = worded["code"] == ""
    fault = "are not known" if unknown.all() else f"do not say '{positive} or not'"
    example = shlex.quote(f"{counts.index[0]}=KNOWN")
    last_cure = "" if unknown.any() else f", or use --positive {_other_question(positive)}"
    return InputError(
        f"These diagnoses in column {columns} {fault}, and no other column decides their rows: {words}. "
        f"Map each, as in --diagnosis {example}, where KNOWN is one of {listing(BY_CODE, 20)}. Or name a "
        f"0/1 column with --column target=NAME{last_cure}."
    )


def _other_question(positive: Positive) -> str:
    return "malignant" if positive == "melanoma" else "melanoma"
