"""Why a table's labels are refused, and what to do. Only the user can choose among columns."""

import shlex
from collections.abc import Collection, Sequence

import pandas as pd

from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.diagnoses import BY_CODE
from tfrecords_tools.readings import Positive, Readings, other_question


def column_flag(role: str, heading: str) -> str:
    """The flag as it is typed in a shell."""
    return f"--column {shlex.quote(f'{role}={heading}')}"


def unread_diagnoses(unread: Sequence[str]) -> str:
    """Sentences that list the columns of diagnoses that were not read, or nothing if there are none."""
    if not unread:
        return ""
    return (
        f"These columns hold diagnoses, but are not read: {listing(unread)}. If one has the confirmed "
        "diagnosis, name it with --column diagnosis=NAME."
    )


def disagreement(dispute: str, sides: Readings, headings: Collection[str], positive: Positive) -> InputError:
    """`sides` are the two columns. One may decide alone if it answers the question for every row."""
    can_decide = any(
        name in headings and reading[positive].fillna(reading["usual"]).notna().all()
        for name, reading in sides.items()
    )
    cure = ", or let the confirmed one decide with --column target=NAME" if can_decide else ""
    return InputError(f"The labels disagree. {dispute}. Correct them{cure}.")


def undecided(
    open_rows: pd.Series, named: pd.DataFrame, readings: Readings, unread: Sequence[str], positive: Positive
) -> InputError:
    """The error that best explains why `open_rows` have no label. `unread` are columns of diagnoses."""
    worded = named[open_rows & (named["word"] != "")]
    if len(worded):
        return InputError(
            f"{_unhelpful_diagnoses(worded, readings, positive)} {unread_diagnoses(unread)}".strip()
        )
    other = other_question(positive)
    for name, reading in readings.items():
        if reading[other][open_rows].notna().all():
            return InputError(
                f"Column {name} says '{other} or not', which does not tell melanoma from other cancers for "
                f"{listing(named.index[open_rows])}. {_cures_for_other_question(name, unread, other)}"
            )
    return InputError(
        f"Found no label in {listing(readings)}: {listing(named.index[open_rows])} "
        f"({counted(open_rows.sum(), 'row')}). Label them, or move them to a table of their own. "
        f"{unread_diagnoses(unread)}".strip()
    )


def _cures_for_other_question(name: str, unread: Sequence[str], other: str) -> str:
    if unread:
        return f"{unread_diagnoses(unread)} Or use --positive {other}."
    return (
        f"Use --positive {other}, or add a table of diagnoses. Only if every cancer here is a melanoma, take "
        f"the column at its word with {column_flag('target', name)}."
    )


def _unhelpful_diagnoses(worded: pd.DataFrame, readings: Readings, positive: Positive) -> str:
    columns = listing(name for name, reading in readings.items() if "word" in reading)
    counts = worded["word"].value_counts()
    words = listing((f"{word!r} ({counted(count, 'row')})" for word, count in counts.items()), 20)
    unknown = worded["code"] == ""
    fault = "are not known" if unknown.all() else f"do not say '{positive} or not'"
    example = shlex.quote(f"{counts.index[0]}=KNOWN")
    last_cure = "" if unknown.any() else f" Or use --positive {other_question(positive)}."
    return (
        f"These diagnoses in column {columns} {fault}, and no other column decides their rows: {words}. "
        f"Map each, as in --diagnosis {example}, where KNOWN is one of {listing(BY_CODE, 20)}. If another "
        f"column says '{positive} or not', name it with --column target=NAME.{last_cure}"
    )
