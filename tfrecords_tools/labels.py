"""Which rows are positive, given the readings of all a table's columns of labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfrecords_tools import label_advice, second_opinions
from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.delimited import headings
from tfrecords_tools.diagnoses import BY_CODE, Vocabulary, word_key
from tfrecords_tools.label_columns import (
    INDETERMINATE,
    LabelColumns,
    find_label_columns,
)
from tfrecords_tools.readings import QUESTIONS, Meaning, Readings, of_diagnoses, of_verdicts
from tfrecords_tools.readings import Positive as Positive

UNLABELLED = -1
_MOST_WORDS = 40


class Labels(NamedTuple):
    values: np.ndarray
    source: str  # the columns that decided, for the summary
    diagnoses: pd.DataFrame | None = None  # each row's `word`, and its class's `code` if it is known
    remarks: Sequence[str] = ()  # for the summary


class WordCount(NamedTuple):
    word: str
    code: str
    negative: int
    positive: int


def read_labels(
    table: pd.DataFrame,
    positive: Positive,
    chosen: Mapping[str, str],
    vocabulary: Vocabulary,
    origins: Mapping[str, object],
) -> Labels:
    """Label each row 0 or 1, or all rows UNLABELLED. `table` is indexed by image name.

    `chosen` has the headings that the user named for the roles `target` and `diagnosis`, and `origins` gives
    the file that each column came from.
    """
    columns = find_label_columns(table, vocabulary, chosen.get("target"), chosen.get("diagnosis"))
    diagnoses = {name: of_diagnoses(words, positive, vocabulary) for name, words in columns.diagnoses.items()}
    verdicts = {}
    inferred = []
    for name, values in (columns.melanoma_flags | columns.verdicts).items():
        meaning = _meaning(name, columns, diagnoses, chosen, origins, positive)
        unsure = table[name].str.lower().isin(INDETERMINATE) if name in table else values.isna()
        verdicts[name] = of_verdicts(values, unsure, meaning)
        if meaning.inferred:
            inferred.append(name)

    readings = _by_precedence(diagnoses, verdicts, positive)
    _check_agreement(readings, inferred, table, positive)
    _check_words_are_used(columns, vocabulary)
    named = _name_rows(diagnoses, table.index)
    undiagnosed = named["word"] == ""
    labels, used = _decide(diagnoses, verdicts, table.index, positive)

    unread: Readings = {}
    others = table.drop(columns=list(readings), errors="ignore")
    if "diagnosis" not in chosen and (undiagnosed | labels.isna()).any():
        unread = second_opinions.unread_diagnoses(others, vocabulary, positive)
    stated = any(reading[QUESTIONS].notna().any(axis=None) for reading in readings.values())
    if not used and not stated and undiagnosed.all():
        advice = [label_advice.unread_diagnoses(list(unread))] if unread else []
        return unlabelled(len(table))._replace(remarks=advice)
    if labels.isna().any():
        raise label_advice.undecided(labels.isna(), named, readings, list(unread), positive)

    decides_alone = "target" in chosen and not diagnoses
    if decides_alone:
        unread = {**second_opinions.passed_over(others, vocabulary, positive), **unread}
    if verdict := next((name for name in used if name in verdicts), None):
        second_opinions.require_same_question(labels[undiagnosed], verdict, unread, table, positive)
    if decides_alone:
        second_opinions.warn_of_chosen_target(labels, chosen["target"], unread, positive)
    remarks = _overruled_verdicts(labels, verdicts, named, positive)
    return Labels(labels.to_numpy(int), ", then ".join(used), named if diagnoses else None, remarks)


def _meaning(
    name: str,
    columns: LabelColumns,
    diagnoses: Readings,
    chosen: Mapping[str, str],
    origins: Mapping[str, object],
    positive: Positive,
) -> Meaning:
    """The question that a verdict answers, by its heading or else by what the other columns show."""
    if name in columns.melanoma_flags:
        return Meaning("melanoma")
    if "target" in chosen and "diagnosis" not in chosen:
        return Meaning(positive)
    if question := second_opinions.question_in_heading(name):
        return Meaning(question)
    shown = _shown_by_diagnoses(columns.verdicts[name], diagnoses) or _shown_by_verdicts(
        name, columns, origins
    )
    return Meaning(shown or positive, inferred=True)


def _overruled_verdicts(
    labels: pd.Series, verdicts: Readings, named: pd.DataFrame, positive: Positive
) -> list[str]:
    """A remark on the cancers that a verdict marks, but that are negative since they are no melanomas."""
    if positive == "malignant":
        return []
    for name, reading in verdicts.items():
        overruled = (reading["malignant"] == 1) & (labels == 0)
        if overruled.any():
            counts = named["code"][overruled].replace("", "no diagnosis").value_counts().sort_index()
            return [
                f"Column {name} is positive for {counted(overruled.sum(), 'row')} with no melanoma "
                f"({listing(f'{code} {count:,}' for code, count in counts.items())}). Such rows are negative "
                "here, and positive with --positive malignant."
            ]
    return []


def unlabelled(count: int) -> Labels:
    return Labels(np.full(count, UNLABELLED), "")


def _by_precedence(diagnoses: Readings, verdicts: Readings, positive: Positive) -> Readings:
    """Melanoma is best told by a diagnosis, and malignancy by a verdict."""
    return {**diagnoses, **verdicts} if positive == "melanoma" else {**verdicts, **diagnoses}


def _decide(
    diagnoses: Readings, verdicts: Readings, index: pd.Index, positive: Positive
) -> tuple[pd.Series, list[str]]:
    """Each row's label, or NaN if nothing decides it, and the columns that decided any."""
    steps = {positive: _by_precedence(diagnoses, verdicts, positive), "usual": {**verdicts, **diagnoses}}
    labels = pd.Series(np.nan, index=index)
    used = []
    for step, readings in steps.items():
        for name, reading in readings.items():
            decides = labels.isna() & reading[step].notna()
            if decides.any():
                used.append(name)
                labels = labels.mask(decides, reading[step])
    return labels, list(dict.fromkeys(used))


def count_words(diagnoses: pd.DataFrame, labels: pd.Series) -> list[WordCount]:
    """How many rows each word gave to each class. The rarest of very many words are counted by class."""
    common = diagnoses["word"].isin(diagnoses["word"].value_counts().index[:_MOST_WORDS])
    words = diagnoses["word"].where(common, "(rarer words)").replace("", "(none)")
    counts = Counter(zip(diagnoses["code"], words, labels, strict=True))
    order = [*BY_CODE, ""]
    pairs = sorted({key[:2] for key in counts}, key=lambda pair: (order.index(pair[0]), pair[1]))
    return [WordCount(word, code, counts[code, word, 0], counts[code, word, 1]) for code, word in pairs]


def _shown_by_diagnoses(values: pd.Series, diagnoses: Readings) -> str | None:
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
        possible = (
            narrow in (*columns.melanoma_flags, *headings(verdicts, ["target"])) and wide in columns.verdicts
        )
        if possible and name in (narrow, wide) and origins.get(narrow) == origins.get(wide):
            differ = (verdicts[narrow] == 0) & (verdicts[wide] == 1)
            if differ.any():
                question = "melanoma" if name == narrow else "malignant"
                warn(
                    f"column {name} is read as '{question} or not', since {narrow} is negative "
                    f"where {wide} is positive: {listing(differ.index[differ])}."
                )
                return question
    return None


def _check_agreement(
    readings: Readings, inferred: Sequence[str], table: pd.DataFrame, positive: Positive
) -> None:
    """Refuse columns that contradict each other on a label, and note any other dispute.

    The `inferred` verdicts may answer either question, so their disputes count even where they seem not to.
    """
    for (first, yes), (second, no) in permutations(readings.items(), 2):
        clash = ((yes[QUESTIONS] == 1) & (no[QUESTIONS] == 0)).any(axis=1)
        on_label = clash & (yes[positive] != no[positive])
        for name, reading in (first, yes), (second, no):
            if name not in inferred:
                on_label &= reading[positive].notna()
        if on_label.any():
            dispute = _dispute(first, second, no[on_label])
            raise label_advice.disagreement(dispute, {first: yes, second: no}, list(table), positive)
        if clash.any():
            logger.info(
                f"{_dispute(first, second, no[clash])}. That changes no label under --positive {positive}."
            )


def _dispute(first: str, second: str, denials: pd.DataFrame) -> str:
    """`denials` are the rows of the `second` column's reading that deny what the `first` says."""
    if (denials["malignant"] == 1).all():
        return f"Column {first} names a melanoma where {second} says another cancer: {listing(denials.index)}"
    return f"Column {first} names a cancer where {second} says benign: {listing(denials.index)}"


def _check_words_are_used(columns: LabelColumns, vocabulary: Vocabulary) -> None:
    if not vocabulary.own:
        return
    # One-hot columns use a word by having it as their name. Their names are stored joined by `+`.
    words = "+".join([columns.one_hot, *columns.melanoma_flags]).split("+")
    for cells in columns.diagnoses.values():
        for cell in cells.unique():
            words += [cell, *cell.split(":")]
    present = set(map(word_key, words))
    if unused := [word for word in vocabulary.typed if word_key(word) not in present]:
        warn(f"--diagnosis changes nothing for {listing(unused)}, which no row has.")


def _name_rows(diagnoses: Readings, index: pd.Index) -> pd.DataFrame:
    """Each row's first known diagnosis, or else its first unknown one."""
    named = pd.DataFrame({"word": "", "code": ""}, index=index)
    for part in ("code", "word"):
        for reading in diagnoses.values():
            takes = (named["word"] == "") & (reading[part] != "")
            named = named.mask(takes, reading[["word", "code"]], axis=0)
    return named
