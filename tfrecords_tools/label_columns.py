"""Finding a table's columns of labels: verdicts, diagnoses and one-hot classes."""

from typing import NamedTuple

import pandas as pd

from ciffnet_support.errors import InputError, listing
from tfrecords_tools.delimited import MISSING, numbers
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
NO_DIAGNOSIS = MISSING | {"unknown", "unk"}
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


def is_label_column(name: str, vocabulary: Vocabulary) -> bool:
    return name in (*VERDICTS, *DIAGNOSES) or vocabulary.exactly(name) is not None


def as_binary(cells: pd.Series) -> pd.Series:
    """0 or 1 for each cell that says so, in figures or words, and NaN for any other."""
    distinct = pd.Series(cells.unique(), dtype=str)
    values = distinct.str.lower().map(_BINARY_WORDS).astype(float).fillna(numbers(distinct))
    return cells.map(dict(zip(distinct, values.where(values.isin([0, 1])), strict=True))).astype(float)


def find_label_columns(
    table: pd.DataFrame, vocabulary: Vocabulary, target: str | None, diagnosis: str | None
) -> LabelColumns:
    """A chosen `target` is read alone, and a chosen `diagnosis` is the only one of its kind."""
    verdicts = [target] if target else [name for name in VERDICTS if name in table and name != diagnosis]
    if not target and any(name in table for name in (*EITHER_VERDICTS, *DIAGNOSES)):
        # Beside a label, a column such as `malignant` may hold a model's probabilities.
        verdicts = [name for name in verdicts if name not in _NAMED_VERDICTS or _is_flag(table[name])]
    worded = [name for name in verdicts if _holds_diagnoses(table[name], vocabulary)]
    if not target:
        worded = [diagnosis] if diagnosis else [name for name in DIAGNOSES if name in table] + worded
    found = LabelColumns(
        {name: _words(table[name], vocabulary) for name in worded},
        {name: _binary(table[name]) for name in verdicts if name not in worded},
        {},
        "",
    )
    if target:
        return found
    if "is_melanoma" in found.verdicts:
        found.melanoma_flags["is_melanoma"] = found.verdicts.pop("is_melanoma")
    if not diagnosis:
        found = _with_one_hot(found, table.drop(columns=[*verdicts, *worded]), vocabulary)
    if not any(found):
        names = [name for name in _LAST_RESORTS if name in table]
        names = [name for name in names if any(map(vocabulary.identify, table[name].unique()))]
        found.diagnoses.update({name: _words(table[name], vocabulary) for name in names})
    return found


def _holds_diagnoses(cells: pd.Series, vocabulary: Vocabulary) -> bool:
    mapped = vocabulary.own and any(word_key(cell) in vocabulary.own for cell in cells.unique())
    return bool(mapped) or any(map(vocabulary.identify, cells[as_binary(cells).isna()].unique()))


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
    filled = cells[~cells.str.lower().isin(MISSING)]
    return bool(as_binary(_ticks(filled)).notna().mean() > 0.5)


def _with_one_hot(found: LabelColumns, table: pd.DataFrame, vocabulary: Vocabulary) -> LabelColumns:
    """Read the 0/1 columns that are named after diagnoses as one column, whose words are their names."""
    classes = {name: one for name in table if (one := vocabulary.exactly(name)) and one.melanoma is not None}
    alone = not any(found)
    names = [name for name in classes if _is_flag(table[name]) or (alone and name in ("mel", "melanoma"))]
    names.sort(key=lambda name: KNOWN.index(classes[name]))  # Of two ticks in a row, the graver counts.
    melanomas = [name for name in names if classes[name] == BY_CODE["MEL"]]
    if not melanomas and not (alone and len(names) > 1):
        return found
    flags = pd.DataFrame({name: _binary(_ticks(table[name])) for name in names})
    if melanomas:
        found.melanoma_flags["+".join(melanomas)] = flags[melanomas].max(axis=1)
    words = flags.fillna(0).idxmax(axis=1).where((flags == 1).any(axis=1), "")
    if set(names) == {"melanoma", "seborrheic_keratosis"}:
        words = words.mask((flags == 0).all(axis=1), "nevus")  # ISIC 2017 leaves its third class unwritten.
    # A column that is 1 only where no known class is, is a class whose name we do not know.
    for name in table.columns.difference(names, sort=False) if (words == "").any() else []:
        if _is_flag(table[name].head(1000)):
            ticked = as_binary(_ticks(table[name])) == 1
            if ticked.any() and (words[ticked] == "").all():
                words, names = words.mask(ticked, name), [*names, name]
    if names == melanomas:
        return found
    return found._replace(diagnoses={"+".join(names): words, **found.diagnoses}, one_hot="+".join(names))
