"""Holding the labels that a verdict gave against the columns of diagnoses that were not read.

Such a column may be a referral or a model's guess, so it never gives a label. It can show, though, that a
verdict on any malignancy is being taken for one on melanoma, or the reverse.
"""

import re
from contextlib import suppress

import pandas as pd

from tfrecords_tools import readings
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import warn
from tfrecords_tools.delimited import column_key, numbers
from tfrecords_tools.diagnoses import Vocabulary
from tfrecords_tools.label_columns import ARCHIVE_VERDICTS, NO_DIAGNOSIS, find_label_columns
from tfrecords_tools.readings import Meaning, Positive, Readings, other_question

_MOST_WORDS = 300  # of a column are looked up, the commonest first
_ASKS = {
    "melanoma": re.compile(r"(is_|has_)?(mel|melanoma)"),
    "malignant": re.compile(
        rf"(is_|has_)?(malignant|malignancy|cancer|cancerous)|{'|'.join(ARCHIVE_VERDICTS)}"
    ),
}


def question_in_heading(name: str) -> str | None:
    """The question that a verdict answers, if its heading says."""
    return next((question for question, words in _ASKS.items() if words.fullmatch(column_key(name))), None)


def unread_diagnoses(table: pd.DataFrame, vocabulary: Vocabulary, positive: Positive) -> Readings:
    """The columns that hold known diagnoses, whatever their headings."""
    names = sorted(name for name in table if _tells_cancers_apart(table[name], vocabulary))
    return {name: readings.of_diagnoses(table[name], positive, vocabulary) for name in names}


def passed_over(table: pd.DataFrame, vocabulary: Vocabulary, positive: Positive) -> Readings:
    """What the columns would say that a chosen target keeps from being read."""
    with suppress(InputError):  # A target may have been chosen just because the others cannot be read.
        columns = find_label_columns(table, vocabulary, None, None)
        found = {
            name: readings.of_diagnoses(words, positive, vocabulary)
            for name, words in columns.diagnoses.items()
        }
        for name, flags in columns.melanoma_flags.items():
            found[name] = readings.of_verdicts(flags, flags.isna(), Meaning("melanoma"))
        return found
    return {}


def require_same_question(
    labels: pd.Series, verdict: str, opinions: Readings, table: pd.DataFrame, positive: Positive
) -> None:
    """Refuse `labels` that agree with an opinion on melanomas, but misplace most other cancers."""
    if question_in_heading(verdict) == positive:
        return
    for name, opinion in opinions.items():
        opinion = opinion.loc[labels.index]
        of_melanomas = labels[opinion["melanoma"] == 1]
        of_other_cancers = labels[(opinion["melanoma"] == 0) & (opinion["malignant"] == 1)]
        wrong = of_other_cancers != int(positive == "malignant")
        if wrong.mean() > 0.5 and (of_melanomas.empty or of_melanomas.mean() > 0.5):
            other = other_question(positive)
            cure = "Name the column of confirmed diagnoses with --column diagnosis=NAME"
            if name not in table:
                cure = "Leave out --column target"
            raise InputError(
                f"Column {verdict} says '{other} or not', and --positive is {positive}: it is "
                f"{'positive' if positive == 'melanoma' else 'negative'} for {counted(wrong.sum(), 'row')} "
                f"where column {name} names a cancer other than melanoma: {listing(wrong.index[wrong])}. "
                f"{cure}, or use --positive {other}."
            )


def warn_of_chosen_target(labels: pd.Series, target: str, opinions: Readings, positive: Positive) -> None:
    """A chosen column is taken at its word, but never in silence against its heading or another column."""
    other = other_question(positive)
    positives = counted(int(labels.sum()), "positive")
    if question_in_heading(target) == other:
        warn(
            f"column {target} says '{other} or not', but is read as '{positive} or not', with "
            f"{positives}. That is right only if every cancer here is a melanoma. Otherwise use "
            f"--positive {other}."
        )
    for name, opinion in opinions.items():
        differs = opinion[positive].notna() & (opinion[positive] != labels)
        if differs.any():
            warn(
                f"column {target} decides, and gives {positives}. Column {name} says otherwise for "
                f"{counted(differs.sum(), 'row')}: {listing(labels.index[differs])}."
            )


def _tells_cancers_apart(cells: pd.Series, vocabulary: Vocabulary) -> bool:
    """Whether a good part of the filled cells are known diagnoses, of which one names a kind of cancer."""
    if numbers(cells.head(100)).notna().all():
        return False
    counts = cells.value_counts()
    counts = counts[~counts.index.str.lower().isin(NO_DIAGNOSIS)]
    found = {word: one for word in counts.index[:_MOST_WORDS] if (one := vocabulary.identify(word))}
    names_a_cancer = any(one.malignant and one.melanoma is not None for one in found.values())
    return names_a_cancer and bool(4 * counts[list(found)].sum() >= counts.sum())
