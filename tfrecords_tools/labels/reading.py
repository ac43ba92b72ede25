"""Each row's label, from all of a table's columns of labels. docs/inputs.md states the rules.

What a column says of its rows is a frame of *answers*, each 0, 1 or NaN:

- `melanoma` and `malignant`: what it states on each question.
- `fallback`: the label of a borderline lesion, which counts only if no column states one.

The answers of a column of diagnoses also have each row's `word`, and the `code` of its class.
"""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import logger, silenced, warn
from tfrecords_tools.labels import UNLABELLED, Positive, WordCount
from tfrecords_tools.labels.columns import (
    INDETERMINATE,
    NO_LABEL,
    LabelColumns,
    find_label_columns,
    names_cancers,
)
from tfrecords_tools.labels.diagnoses import BY_CODE, Vocabulary, word_key
from tfrecords_tools.tables.columns import column_flag

Answers = Mapping[str, pd.DataFrame]  # by the name of the column
_QUESTIONS = ["melanoma", "malignant"]
_OTHER = {"melanoma": "malignant", "malignant": "melanoma"}
_MOST_WORDS = 40


class Labels(NamedTuple):
    values: np.ndarray  # 1, 0 or UNLABELLED
    source: str = ""  # the columns that decided
    headings: Sequence[str] = ()  # all the columns that were read
    diagnoses: pd.DataFrame | None = None  # each row's `word`, and its class's `code` if it is known
    remarks: Sequence[str] = ()  # for the summary


def read_labels(
    cells: pd.DataFrame, positive: Positive, chosen: Mapping[str, str], vocabulary: Vocabulary
) -> Labels:
    """Label each row, or refuse the table. A row is UNLABELLED only if all its cells of labels are blank.

    Args:
        cells: The columns that may hold labels, indexed by image name.
        positive: What counts as positive.
        chosen: The headings that the user gave for the roles `target` and `diagnosis`.
        vocabulary: The known diagnoses.

    Returns:
        The labels.
    """
    columns = find_label_columns(cells, vocabulary, chosen.get("target"), chosen.get("diagnosis"))
    decides_alone = "target" in chosen and not columns.diagnoses
    diagnoses = {
        name: _of_diagnoses(words, positive, vocabulary) for name, words in columns.diagnoses.items()
    }
    yes_or_no = {}
    for name, (values, question) in columns.yes_or_no.items():
        question = positive if decides_alone else question or _question_shown(values, diagnoses) or positive
        unsure = cells[name].str.lower().isin(INDETERMINATE) if name in cells else values.isna()
        yes_or_no[name] = _of_yes_or_no(values, question, unsure)
    # Melanoma is best told by a diagnosis, and malignancy by a column of yes or no.
    answers = diagnoses | yes_or_no if positive == "melanoma" else yes_or_no | diagnoses
    _refuse_conflicts(answers, columns, positive)
    _warn_of_unused_words(columns, vocabulary)
    labels, used = _decide([(positive, answers), ("fallback", yes_or_no | diagnoses)], cells.index)

    named = _diagnosis_of_each(diagnoses, cells.index)
    undiagnosed = named["word"] == ""
    unread: dict[str, pd.DataFrame] = {}
    if "diagnosis" not in chosen and (undiagnosed | labels.isna()).any():
        others = sorted(cells.columns.difference(columns.headings))
        unread = {
            name: _of_diagnoses(cells[name], positive, vocabulary)
            for name in others
            if names_cancers(cells[name], vocabulary)
        }
    hints = [_about_unread(unread)] if unread else []
    if not used and undiagnosed.all() and not any(one[_QUESTIONS].count().any() for one in answers.values()):
        return Labels(np.full(len(cells), UNLABELLED), headings=columns.headings, remarks=hints)
    _refuse_undecided(labels, cells[columns.headings], named, answers, hints, positive)

    if decides_alone:
        unread = _passed_over(cells.drop(columns=columns.headings), positive, vocabulary) | unread
    if decider := next((name for name in used if name in yes_or_no), None):
        asks = columns.yes_or_no[decider].question
        if asks != positive:
            _require_right_question(labels[undiagnosed].dropna(), decider, unread, cells, positive)
        if decides_alone:
            _warn_of_disagreement(labels.dropna(), decider, asks, unread, positive)
    remarks = _about_other_cancers(labels, yes_or_no, named, positive) + (hints if labels.hasnans else [])
    values = labels.fillna(UNLABELLED).to_numpy(int)
    return Labels(values, ", then ".join(used), columns.headings, named if diagnoses else None, remarks)


def count_words(diagnoses: pd.DataFrame, labels: pd.Series) -> list[WordCount]:
    """Count the labels that each diagnosis got.

    Args:
        diagnoses: Each row's `word` and `code`.
        labels: Each row's label.

    Returns:
        A count for each word. The rarest of very many words are counted by class.
    """
    common = diagnoses["word"].isin(diagnoses["word"].value_counts().index[:_MOST_WORDS])
    words = diagnoses["word"].where(common, "(rarer words)").replace("", "(none)")
    counts = Counter(zip(diagnoses["code"].tolist(), words.tolist(), labels.tolist(), strict=True))
    order = [*BY_CODE, ""]
    pairs = sorted({key[:2] for key in counts}, key=lambda pair: (order.index(pair[0]), pair[1]))
    return [
        WordCount(word, code, *(counts[code, word, y] for y in (0, 1, UNLABELLED))) for code, word in pairs
    ]


# What each column says


def _of_diagnoses(words: pd.Series, positive: Positive, vocabulary: Vocabulary) -> pd.DataFrame:
    found = {word: vocabulary.identify(word) for word in words.unique()}
    codes = words.map({word: one.code if one else "" for word, one in found.items()})
    melanoma, malignant, borderline = (
        codes.map({code: np.float64(getattr(one, field)) for code, one in BY_CODE.items()}).astype(float)
        for field in ("melanoma", "malignant", "borderline")
    )
    return pd.DataFrame(
        {
            "melanoma": melanoma,
            "malignant": malignant.mask(borderline == 1),
            "fallback": malignant.where((borderline == 1) & (positive == "malignant")),
            "word": words,
            "code": codes,
        }
    )


def _of_yes_or_no(values: pd.Series, question: str, unsure: pd.Series) -> pd.DataFrame:
    """It half answers the other question too: a melanoma is malignant, and a benign lesion is no melanoma."""
    firm = values.mask(unsure)
    return pd.DataFrame(
        {
            "melanoma": firm if question == "melanoma" else firm.where(firm == 0),
            "malignant": firm if question == "malignant" else firm.where(firm == 1),
            "fallback": values.where(unsure),
        }
    )


def _question_shown(values: pd.Series, diagnoses: Answers) -> str | None:
    """The question that a column such as `target` answers, by what it says of cancers besides melanoma."""
    others = [one[one["melanoma"] == 0] for one in diagnoses.values()]
    if any((values[rows.index[rows["malignant"] != 0]] == 1).any() for rows in others):
        return "malignant"
    if any((values[rows.index[rows["malignant"] == 1]] == 0).any() for rows in others):
        return "melanoma"
    return None


def _decide(steps: Sequence[tuple[str, Answers]], index: pd.Index) -> tuple[pd.Series, list[str]]:
    """Give each row the first answer that it has, or NaN. Also return the columns that gave any."""
    labels, used = pd.Series(np.nan, index=index), []
    for key, answers in steps:
        for name, own in answers.items():
            if (labels.isna() & own[key].notna()).any():
                used.append(name)
                labels = labels.fillna(own[key])
    return labels, list(dict.fromkeys(used))


def _diagnosis_of_each(diagnoses: Answers, index: pd.Index) -> pd.DataFrame:
    """Each row's first known diagnosis, or else its first unknown one."""
    named = pd.DataFrame({"word": "", "code": ""}, index=index)
    for part in ("code", "word"):
        for own in diagnoses.values():
            named = named.mask((named["word"] == "") & (own[part] != ""), own[["word", "code"]], axis=0)
    return named


# Refusals. Only the user can choose among columns, so no hint does.


def _refuse_conflicts(answers: Answers, columns: LabelColumns, positive: Positive) -> None:
    """Refuse columns that contradict each other on a label, and log any other contradiction."""
    # These may answer either question, so their contradictions count even where they seem to change nothing.
    either = [name for name, one in columns.yes_or_no.items() if not one.question]
    for (first, yes), (second, no) in permutations(answers.items(), 2):
        clash = ((yes[_QUESTIONS] == 1) & (no[_QUESTIONS] == 0)).any(axis=1)
        on_label = clash & (yes[positive] != no[positive])
        for name in {first, second}.difference(either):
            on_label &= answers[name][positive].notna()
        rows = no[on_label if on_label.any() else clash]
        if rows.empty:
            continue
        said, denied = (
            ("melanoma", "another cancer") if (rows["malignant"] == 1).all() else ("cancer", "benign")
        )
        conflict = f"Column {first} names a {said} where {second} says {denied}: {listing(rows.index)}."
        if on_label.any():
            raise InputError(
                f"The labels disagree. {conflict} Correct them, or let the confirmed column decide with "
                "--column target=NAME."
            )
        logger.info(f"{conflict} That changes no label under --positive {positive}.")


def _refuse_undecided(
    labels: pd.Series,
    cells: pd.DataFrame,
    named: pd.DataFrame,
    answers: Answers,
    hints: Sequence[str],
    positive: Positive,
) -> None:
    """Refuse the rows that have no label although they are not blank. `cells` has the columns of labels."""
    if not labels.hasnans:
        return
    unlabelled = cells[labels.isna()]
    rows = unlabelled.index[~unlabelled.apply(lambda column: column.str.lower().isin(NO_LABEL)).all(axis=1)]
    other, hint = _OTHER[positive], "".join(f" {one}" for one in hints)
    if len(worded := named.loc[rows].query("word != ''")):
        counts, is_unknown = worded["word"].value_counts(), worded["code"] == ""
        words = listing((f"{word!r} ({counted(count, 'row')})" for word, count in counts.items()), 20)
        fault = "are not known" if is_unknown.all() else f"do not say '{positive} or not'"
        raise InputError(
            f"These diagnoses {fault}, and no other column decides their rows: {words}. Map each, as in "
            f"--diagnosis {shlex.quote(f'{counts.index[0]}=KNOWN')}, where KNOWN is one of "
            f"{listing(BY_CODE, 20)}. If another column says '{positive} or not', name it with --column "
            f"target=NAME.{'' if is_unknown.any() else f' Or use --positive {other}.'}{hint}"
        )
    for name, own in answers.items():
        if len(found := own[other][rows].dropna()):
            last_resort = (
                " Or add a table of diagnoses. Only if every cancer here is a melanoma, take the column at "
                f"its word with {column_flag('target', name)}."
            )
            raise InputError(
                f"Column {name} says '{other} or not', which does not tell melanoma from other cancers for "
                f"{listing(found.index)}. Use --positive {other}.{hint or last_resort}"
            )
    if len(rows):
        found = listing(
            f"{name} has {listing(map(repr, filter(None, cells.loc[name])))}" for name in rows[:11]
        )
        raise InputError(
            f"In {listing(cells)}, these cells could mean either a negative or no label: {found}. Label the "
            "negatives, and leave the others blank."
        )
    if (labels.dropna() == 1).all():
        raise InputError(
            f"In {listing(cells)}, every row is positive or blank, and a blank means that a lesion has no "
            f"label. If these are negatives, label them so: {listing(unlabelled.index)}.{hint}"
        )


def _about_unread(unread: Answers) -> str:
    return (
        f"These columns hold diagnoses, but are not read: {listing(unread)}. If one has the confirmed "
        "diagnosis, name it with --column diagnosis=NAME."
    )


def _require_right_question(
    labels: pd.Series, decider: str, unread: Answers, cells: pd.DataFrame, positive: Positive
) -> None:
    """Refuse labels that agree with an unread column on melanomas, but misplace most of its other cancers.

    Such a column may be a referral or a model's guess, so it never gives a label. But it can show that "any
    cancer" is being taken for "melanoma", or the reverse.
    """
    for name, own in unread.items():
        own = own.loc[labels.index]
        of_melanomas = labels[own["melanoma"] == 1]
        wrong = labels[(own["melanoma"] == 0) & (own["malignant"] == 1)] != int(positive == "malignant")
        if wrong.mean() > 0.5 and (of_melanomas.empty or of_melanomas.mean() > 0.5):
            hint = "Name the column of confirmed diagnoses with --column diagnosis=NAME"
            raise InputError(
                f"Column {decider} says '{_OTHER[positive]} or not', and --positive is {positive}: it is "
                f"{'positive' if positive == 'melanoma' else 'negative'} for {counted(wrong.sum(), 'row')} "
                f"where column {name} names a cancer other than melanoma: {listing(wrong.index[wrong])}. "
                f"{hint if name in cells else 'Leave out --column target'}, or use --positive "
                f"{_OTHER[positive]}."
            )


# Warnings and remarks


def _passed_over(cells: pd.DataFrame, positive: Positive, vocabulary: Vocabulary) -> dict[str, pd.DataFrame]:
    """The answers of the diagnoses and one-hot classes that `--column target` keeps from being read."""
    found = {}
    with suppress(InputError), silenced():  # A target may be chosen just because the others cannot be read.
        columns = find_label_columns(cells, vocabulary)
        found = {
            name: _of_diagnoses(words, positive, vocabulary) for name, words in columns.diagnoses.items()
        }
        for name, (values, question) in columns.yes_or_no.items():
            if question:
                found[name] = _of_yes_or_no(values, question, values.isna())
    return found


def _warn_of_disagreement(
    labels: pd.Series, target: str, asks: str | None, unread: Answers, positive: Positive
) -> None:
    """A chosen column is taken at its word, but never in silence against its heading or another column."""
    positives = counted(int(labels.sum()), "positive")
    if asks == _OTHER[positive]:
        warn(
            f"column {target} says '{asks} or not', but is read as '{positive} or not', with {positives}. "
            f"That is right only if every cancer here is a melanoma. Otherwise use --positive {asks}."
        )
    for name, own in unread.items():
        if len(rows := labels.index[own[positive][labels.index] == 1 - labels]):
            warn(
                f"column {target} decides, and gives {positives}. Column {name} says otherwise for "
                f"{counted(len(rows), 'row')}: {listing(rows)}."
            )


def _warn_of_unused_words(columns: LabelColumns, vocabulary: Vocabulary) -> None:
    if not vocabulary.own:
        return
    words = list(columns.headings)  # One-hot columns use a word by having it as their heading.
    for cells in columns.diagnoses.values():
        for cell in cells.unique():
            words += [cell, *cell.split(":")]
    present = set(map(word_key, words))
    if unused := [word for word in vocabulary.typed if word_key(word) not in present]:
        warn(f"--diagnosis changes nothing for {listing(unused)}, which no row has.")


def _about_other_cancers(
    labels: pd.Series, yes_or_no: Answers, named: pd.DataFrame, positive: Positive
) -> list[str]:
    """A remark on the cancers that a column marks, but that are negative since they are no melanomas."""
    for name, own in yes_or_no.items() if positive == "melanoma" else ():
        if (rows := (own["malignant"] == 1) & (labels == 0)).any():
            counts = named["code"][rows].replace("", "no diagnosis").value_counts().sort_index()
            return [
                f"Column {name} is positive for {counted(rows.sum(), 'row')} with no melanoma "
                f"({listing(f'{code} {count:,}' for code, count in counts.items())}). Such rows are negative "
                "here, and positive with --positive malignant."
            ]
    return []
