"""Finding a table's columns of labels: diagnoses, one-hot classes, and columns of yes or no."""

import re
from typing import NamedTuple

import pandas as pd

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools.labels.diagnoses import BY_CODE, KNOWN, Vocabulary, word_key
from tfrecords_tools.tables.cells import BLANK, MISSING, numbers
from tfrecords_tools.tables.columns import LABEL_HEADINGS, column_key, heading, headings

_EITHER, _DIAGNOSES = LABEL_HEADINGS["either"], LABEL_HEADINGS["diagnosis"]
_YES_OR_NO = (*_EITHER, *LABEL_HEADINGS["malignant"], *LABEL_HEADINGS["melanoma"])
_QUESTION_IN_HEADING = {
    "melanoma": re.compile(r"(is_|has_)?(mel|melanoma)"),
    "malignant": re.compile(r"(is_|has_)?(malignant|malignancy|cancer|cancerous)|diagnosis_1|iddx_1"),
}
NO_LABEL = BLANK | {"unknown", "unk", "no biopsy", "not biopsied", "not excised", "unlabelled", "unlabeled"}
INDETERMINATE = ("indeterminate", "indeterminate/benign", "indeterminate/malignant")
_SAYS_NOTHING = NO_LABEL | MISSING
_BINARY_WORDS = {
    **dict.fromkeys(["true", "yes", "y", "positive", "malignant", "melanoma", "mel"], 1.0),
    **dict.fromkeys(["false", "no", "n", "negative", "benign", *INDETERMINATE], 0.0),
}
_MOST_WORDS = 300  # Only so many of a column's commonest words are looked up, to see if they are diagnoses.


class YesOrNo(NamedTuple):
    values: pd.Series  # 0, 1 or NaN
    question: str | None  # "melanoma" or "malignant", if the heading says which


class LabelColumns(NamedTuple):
    """The columns of each kind, by name and in order of precedence.

    Attributes:
        diagnoses: Their words, with blanks where they have none. One-hot classes count as one such column.
        yes_or_no: The others.
        headings: All the table's headings that these were read from.
    """

    diagnoses: dict[str, pd.Series]
    yes_or_no: dict[str, YesOrNo]
    headings: list[str]


def is_label_column(name: str, vocabulary: Vocabulary) -> bool:
    key = column_key(name)
    return key in (*_YES_OR_NO, *_DIAGNOSES) or vocabulary.exactly(key) is not None


def as_binary(cells: pd.Series) -> pd.Series:
    """0 or 1 for each cell that says so, in figures or words, and NaN for any other."""
    distinct = pd.Series(cells.unique(), dtype=str)
    values = distinct.str.lower().map(_BINARY_WORDS).astype(float).fillna(numbers(distinct))
    return cells.map(dict(zip(distinct, values.where(values.isin([0, 1])), strict=True))).astype(float)


def find_label_columns(
    cells: pd.DataFrame, vocabulary: Vocabulary, target: str | None = None, diagnosis: str | None = None
) -> LabelColumns:
    """Find the columns of labels by their headings.

    Args:
        cells: The table, without the columns that have another role.
        vocabulary: The known diagnoses.
        target: The heading that the user gave for this role. Without `diagnosis`, no other column is read.
        diagnosis: The heading that the user gave for this role. No other column of diagnoses is read.

    Returns:
        The columns.
    """
    binary = [target] if target else _yes_or_no_headings(cells, diagnosis)
    if diagnosis:
        worded = [diagnosis]
    else:
        worded = [] if target else headings(cells, _DIAGNOSES)
        worded += [name for name in binary if _holds_diagnoses(cells[name], vocabulary)]
    found = LabelColumns({name: _words(cells[name], vocabulary) for name in worded}, {}, worded)
    for name in binary:
        if name not in found.diagnoses and not _numbers_the_diagnoses(cells[name], found.diagnoses):
            _require_positive_ones(cells[name], vocabulary)
            found.yes_or_no[name] = YesOrNo(_binary(cells[name]), _question_in(name))
            found.headings.append(name)
    if not (target or diagnosis):
        found = _with_one_hot(found, cells.drop(columns=[*binary, *worded]), vocabulary)
    if not found.headings:
        for name in headings(cells, LABEL_HEADINGS["last_resort"]):
            if any(map(vocabulary.identify, cells[name].unique())):
                found.diagnoses[name] = _words(cells[name], vocabulary)
                found.headings.append(name)
    return found


def names_cancers(cells: pd.Series, vocabulary: Vocabulary) -> bool:
    """Whether a good part of the filled cells are known diagnoses, of which one is a kind of cancer."""
    if numbers(cells.head(100)).notna().all():
        return False
    counts = cells.value_counts()
    counts = counts[~counts.index.str.lower().isin(_SAYS_NOTHING)]
    found = {word: one for word in counts.index[:_MOST_WORDS] if (one := vocabulary.identify(word))}
    has_a_cancer = any(one.malignant and one.melanoma is not None for one in found.values())
    return has_a_cancer and bool(4 * counts[list(found)].sum() >= counts.sum())


def _question_in(name: str) -> str | None:
    return next(
        (key for key, words in _QUESTION_IN_HEADING.items() if words.fullmatch(column_key(name))), None
    )


def _yes_or_no_headings(cells: pd.DataFrame, diagnosis: str | None) -> list[str]:
    names = [name for name in headings(cells, _YES_OR_NO) if name != diagnosis]
    if heading(cells, *_EITHER, *_DIAGNOSES):
        # Beside a label, a column such as `malignant` may hold a model's scores.
        may_be_scores = headings(names, ("malignant", "is_malignant", "is_melanoma"))
        return [name for name in names if name not in may_be_scores or _is_mostly_binary(cells[name])]
    return names


def _require_positive_ones(cells: pd.Series, vocabulary: Vocabulary) -> None:
    """In a column of ticks such as `is_benign`, a 1 marks a negative."""
    named = vocabulary.exactly(column_key(str(cells.name)).removeprefix("is_"))
    if not named or named.melanoma is not False or named.malignant:
        return
    if not cells.str.lower().isin(["benign", "malignant", "melanoma", "mel"]).any():
        raise InputError(
            f"By its name, column {cells.name} marks negatives, so it would reverse the labels. "
            "Name a column that marks the positives, or rename this one if it does."
        )


def _numbers_the_diagnoses(cells: pd.Series, diagnoses: dict[str, pd.Series]) -> bool:
    """Whether a column has a number for each diagnosis, and so is not one of yes or no."""
    values = numbers(cells).dropna()
    if values.isin([0, 1]).all() or not (values % 1 == 0).all():
        return False
    for name, words in diagnoses.items():
        named = words[words != ""].str.lower()
        if len(named) and (values.groupby(named).nunique() == 1).all():
            logger.info(
                f"Column {cells.name} numbers the classes of column {name}, so it is not read as the label."
            )
            return True
    return False


def _holds_diagnoses(cells: pd.Series, vocabulary: Vocabulary) -> bool:
    if vocabulary.own and any(word_key(cell) in vocabulary.own for cell in cells.unique()):
        return True
    return any(map(vocabulary.identify, cells[as_binary(cells).isna()].unique()))


def _words(cells: pd.Series, vocabulary: Vocabulary) -> pd.Series:
    return cells.mask(cells.str.lower().isin(_SAYS_NOTHING - set(vocabulary.own)), "")


def _binary(cells: pd.Series) -> pd.Series:
    values = as_binary(cells)
    bad = values.isna() & ~cells.str.lower().isin(_SAYS_NOTHING)
    if bad.any():
        found = listing(f"{name} has {cell!r}" for name, cell in cells[bad].items())
        raise InputError(
            f"Column {cells.name} needs 0 or 1, true or false, benign or malignant, or a blank for no label, "
            f"but {found}. Correct them, name another column with --column target=NAME, or map words with "
            "--diagnosis WORD=KNOWN."
        )
    return values


def _ticks(cells: pd.Series) -> pd.Series:
    """PH2 ticks a class with an X."""
    return cells.mask(cells.isin(["x", "X"]), "1")


def _is_mostly_binary(cells: pd.Series) -> bool:
    filled = cells[~cells.str.lower().isin(_SAYS_NOTHING)]
    return bool(as_binary(_ticks(filled)).notna().mean() > 0.5)


def _with_one_hot(found: LabelColumns, cells: pd.DataFrame, vocabulary: Vocabulary) -> LabelColumns:
    """Read the 0/1 columns that are named after diagnoses as one column, whose words are their names."""
    known = {name: vocabulary.exactly(column_key(name)) for name in cells}
    classes = {name: one for name, one in known.items() if one and one.melanoma is not None}
    alone = not found.headings
    always = headings(classes, ("mel", "melanoma")) if alone else []
    names = [name for name in classes if name in always or _is_mostly_binary(cells[name])]
    names.sort(key=lambda name: KNOWN.index(classes[name]))  # Of two ticks in a row, the graver counts.
    melanomas = [name for name in names if classes[name] == BY_CODE["MEL"]]
    if not melanomas and not (alone and len(names) > 1):
        return found
    ticks = pd.DataFrame({name: _binary(_ticks(cells[name])) for name in names})
    words = ticks.fillna(0).idxmax(axis=1).where((ticks == 1).any(axis=1), "")
    if set(map(column_key, names)) == {"melanoma", "seborrheic_keratosis"}:
        words = words.mask((ticks == 0).all(axis=1), "nevus")  # ISIC 2017 leaves its third class unwritten.
    for name in cells.columns.drop(names) if (words == "").any() else ():
        # A column that is 1 only in rows that have no class yet is a class whose name we do not know.
        if _is_mostly_binary(cells[name].head(1000)):
            ticked = as_binary(_ticks(cells[name])) == 1
            if ticked.any() and (words[ticked] == "").all():
                words = words.mask(ticked, name)
                names.append(name)
    diagnoses = {} if names == melanomas else {"+".join(names): words}
    is_melanoma = (
        {"+".join(melanomas): YesOrNo(ticks[melanomas].max(axis=1), "melanoma")} if melanomas else {}
    )
    return LabelColumns(diagnoses | found.diagnoses, is_melanoma | found.yes_or_no, found.headings + names)
