"""Finding a table's columns of labels: verdicts, diagnoses and one-hot classes.

A verdict is a column of yes or no, on melanoma or on any malignancy.
"""

from typing import NamedTuple

import pandas as pd

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools.delimited import MISSING, column_key, heading, headings, numbers
from tfrecords_tools.diagnoses import BY_CODE, KNOWN, Vocabulary, word_key

# Each is in order of precedence. `target` and `benign_malignant` mean melanoma in some published tables,
# and any malignancy in others.
EITHER_VERDICTS = ("target", "benign_malignant")
ARCHIVE_VERDICTS = ("diagnosis_1", "iddx_1")  # These mean any malignancy.
_NAMED_VERDICTS = ("malignant", "is_malignant", "is_melanoma")
VERDICTS = (*EITHER_VERDICTS, *ARCHIVE_VERDICTS, *_NAMED_VERDICTS)
DIAGNOSES = (
    *(f"{tree}_{level}" for level in (3, 2, 4, 5, "full") for tree in ("diagnosis", "iddx")),
    *("dx", "diagnosis", "diagnostic"),
)
_LAST_RESORTS = ("label", "class")  # These are read only if they hold diagnoses, and nothing else does.
NO_DIAGNOSIS = MISSING | {"unknown", "unk", "no biopsy", "not biopsied"}
INDETERMINATE = ("indeterminate", "indeterminate/benign", "indeterminate/malignant")
_BINARY_WORDS = {
    **dict.fromkeys(["true", "yes", "y", "positive", "malignant", "melanoma", "mel"], 1.0),
    **dict.fromkeys(["false", "no", "n", "negative", "benign", *INDETERMINATE], 0.0),
}


class LabelColumns(NamedTuple):
    """Each is a mapping from a column's name to its rows, in order of precedence."""

    diagnoses: dict[str, pd.Series]  # words, blank where there is none
    verdicts: dict[str, pd.Series]  # 0, 1 or NaN
    melanoma_flags: dict[str, pd.Series]  # verdicts whose name says that they mean melanoma
    one_hot: str  # the entry of `diagnoses` that stands for the one-hot columns, if there are any

    def is_empty(self) -> bool:
        return not (self.diagnoses or self.verdicts or self.melanoma_flags)


def is_label_column(name: str, vocabulary: Vocabulary) -> bool:
    key = column_key(name)
    return key in (*VERDICTS, *DIAGNOSES) or vocabulary.exactly(key) is not None


def as_binary(cells: pd.Series) -> pd.Series:
    """0 or 1 for each cell that says so, in figures or words, and NaN for any other."""
    distinct = pd.Series(cells.unique(), dtype=str)
    values = distinct.str.lower().map(_BINARY_WORDS).astype(float).fillna(numbers(distinct))
    return cells.map(dict(zip(distinct, values.where(values.isin([0, 1])), strict=True))).astype(float)


def find_label_columns(
    table: pd.DataFrame, vocabulary: Vocabulary, target: str | None, diagnosis: str | None
) -> LabelColumns:
    """A chosen `target` is the only verdict, and a chosen `diagnosis` the only one of its kind.

    A `target` that is chosen alone is read alone.
    """
    if target and not diagnosis:
        if _holds_diagnoses(table[target], vocabulary):
            return LabelColumns({target: _words(table[target], vocabulary)}, {}, {}, "")
        _require_positive_ones(table[target], vocabulary)
        return LabelColumns({}, {target: _binary(table[target])}, {}, "")

    verdicts = [target] if target else _verdict_names(table, diagnosis)
    if diagnosis:
        worded = [diagnosis]
    else:
        worded = headings(table, DIAGNOSES)
        worded += [name for name in verdicts if _holds_diagnoses(table[name], vocabulary)]
    diagnoses = {name: _words(table[name], vocabulary) for name in worded}
    flags = [name for name in verdicts if name not in worded and not _numbers_classes(table[name], diagnoses)]
    found = LabelColumns(diagnoses, {name: _binary(table[name]) for name in flags}, {}, "")
    if name := heading(found.verdicts, "is_melanoma"):
        found.melanoma_flags[name] = found.verdicts.pop(name)
    if not diagnosis:
        found = _with_one_hot(found, table.drop(columns=[*verdicts, *worded]), vocabulary)
    if found.is_empty():
        for name in headings(table, _LAST_RESORTS):
            if any(map(vocabulary.identify, table[name].unique())):
                found.diagnoses[name] = _words(table[name], vocabulary)
    return found


def _require_positive_ones(cells: pd.Series, vocabulary: Vocabulary) -> None:
    """In a column of ticks such as `is_benign`, a 1 marks a negative."""
    named = vocabulary.exactly(column_key(str(cells.name)).removeprefix("is_"))
    says_the_class = cells.str.lower().isin(["benign", "malignant", "melanoma", "mel"]).any()
    if named and named.melanoma is False and not named.malignant and not says_the_class:
        raise InputError(
            f"By its name, column {cells.name} marks negatives, so it would reverse the labels. "
            "Name a column that marks the positives, or rename this one if it does."
        )


def _verdict_names(table: pd.DataFrame, diagnosis: str | None) -> list[str]:
    names = [name for name in headings(table, VERDICTS) if name != diagnosis]
    if heading(table, *EITHER_VERDICTS, *DIAGNOSES):
        # Beside a label, a column such as `malignant` may hold a model's scores.
        return [name for name in names if column_key(name) not in _NAMED_VERDICTS or _is_flag(table[name])]
    return names


def _numbers_classes(cells: pd.Series, diagnoses: dict[str, pd.Series]) -> bool:
    """Whether a column has a number for each diagnosis, and so is no verdict. If so, that is noted."""
    values = numbers(cells)
    if values.isin([0, 1]).all() or not (values % 1 == 0).all():
        return False
    for name, words in diagnoses.items():
        named = words != ""
        if named.any() and (values[named].groupby(words[named].str.lower()).nunique() == 1).all():
            logger.info(
                f"Column {cells.name} numbers the classes of column {name}, so it is not read as the label."
            )
            return True
    return False


def _holds_diagnoses(cells: pd.Series, vocabulary: Vocabulary) -> bool:
    if vocabulary.own and any(word_key(cell) in vocabulary.own for cell in cells.unique()):
        return True
    not_binary = cells[as_binary(cells).isna()]
    return any(map(vocabulary.identify, not_binary.unique()))


def _words(cells: pd.Series, vocabulary: Vocabulary) -> pd.Series:
    return cells.mask(cells.str.lower().isin(NO_DIAGNOSIS - set(vocabulary.own)), "")


def _binary(cells: pd.Series) -> pd.Series:
    values = as_binary(cells)
    bad = values.isna() & ~cells.str.lower().isin(MISSING)
    if bad.any():
        found = listing(f"{name} has {cell!r}" for name, cell in cells[bad].items())
        raise InputError(
            f"Column {cells.name} needs 0 or 1, true or false, or benign or malignant, but {found}. Correct "
            "them, name another column with --column target=NAME, or map words with --diagnosis WORD=KNOWN."
        )
    return values


def _ticks(cells: pd.Series) -> pd.Series:
    """PH2 ticks a class with an X."""
    return cells.mask(cells.isin(["x", "X"]), "1")


def _is_flag(cells: pd.Series) -> bool:
    """Whether most of the filled cells say yes or no."""
    filled = cells[~cells.str.lower().isin(MISSING)]
    return bool(as_binary(_ticks(filled)).notna().mean() > 0.5)


def _with_one_hot(found: LabelColumns, table: pd.DataFrame, vocabulary: Vocabulary) -> LabelColumns:
    """Read the 0/1 columns that are named after diagnoses as one column, whose words are their names."""
    classes = {}
    for name in table:
        named = vocabulary.exactly(column_key(name))
        if named and named.melanoma is not None:
            classes[name] = named
    alone = found.is_empty()
    always = headings(classes, ("mel", "melanoma")) if alone else []
    names = [name for name in classes if name in always or _is_flag(table[name])]
    names.sort(key=lambda name: KNOWN.index(classes[name]))  # Of two ticks in a row, the graver counts.
    melanomas = [name for name in names if classes[name] == BY_CODE["MEL"]]
    if not melanomas and not (alone and len(names) > 1):
        return found
    flags = pd.DataFrame({name: _binary(_ticks(table[name])) for name in names})
    if melanomas:
        found.melanoma_flags["+".join(melanomas)] = flags[melanomas].max(axis=1)
    words = flags.fillna(0).idxmax(axis=1).where((flags == 1).any(axis=1), "")
    if set(map(column_key, names)) == {"melanoma", "seborrheic_keratosis"}:
        words = words.mask((flags == 0).all(axis=1), "nevus")  # ISIC 2017 leaves its third class unwritten.
    words, unknown = _with_unknown_classes(words, table.drop(columns=names))
    if names == melanomas and not unknown:
        return found
    one_hot = "+".join([*names, *unknown])
    return found._replace(diagnoses={one_hot: words, **found.diagnoses}, one_hot=one_hot)


def _with_unknown_classes(words: pd.Series, others: pd.DataFrame) -> tuple[pd.Series, list[str]]:
    """Fill blank `words` from the classes whose names we do not know, and return those names too.

    A column is such a class if it is 1 only in rows that have no class yet.
    """
    names: list[str] = []
    if (words != "").all():
        return words, names
    for name in others:
        if _is_flag(others[name].head(1000)):
            ticked = as_binary(_ticks(others[name])) == 1
            if ticked.any() and (words[ticked] == "").all():
                words = words.mask(ticked, name)
                names.append(name)
    return words, names
