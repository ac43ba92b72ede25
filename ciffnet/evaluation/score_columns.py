"""Finds the column of a file that holds the scores. docs/inputs.md gives the rules."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.labels import Positive
from tfrecords_tools.tables.cells import MISSING, numbers
from tfrecords_tools.tables.columns import column_flag, column_key, heading
from tfrecords_tools.tables.files import TableSource

_SCORE_NAMES = ("prediction", "probability", "score", "pred", "target")
_SCORE_WORD = r"(p|y|class|oof|logits?|scores?|prob[a-z]*|pred[a-z]*)"
# The words that may name the positive class. Where there are two patterns, a match of the first is preferred.
_CLASS_WORDS = {
    "melanoma": ("mel|melanoma", "malignant|pos|positive"),
    "malignant": ("malignant|pos|positive",),
}
_OTHER_CLASS = re.compile(
    r"(^|_)(no[nt]|non?mel[a-z]*|benign|neg|negative|nv|nevus|(class|prob[a-z]*|p)_?0)(_|$)"
)
_LABEL_NAME = re.compile(r"(^|_)(targets?|labels?|true|truth|gt|actual)(_|$)|^(y|benign_malignant)$")
_PREDICTED_CLASS_NAME = re.compile(r"(^|_)pred[a-z]*(_|$)")
_YES = ("true", "yes", "malignant", "melanoma", "mel")
_NO = ("false", "no", "benign")
_LEAST_AGREEMENT = 0.9
_MOST_CLASSES = 20


def choose(
    source: TableSource, cells: pd.DataFrame, labels: np.ndarray, positive: Positive, asked: str | None
) -> list[str]:
    """Return the columns whose sum is the score: those that the user `asked` for, or else the obvious one.

    Unless a column was asked for, `cells` must lack those that describe the image, such as patient and fold.
    """
    values = {name: numbers(cells[name]).to_numpy() for name in cells}
    copies = [name for name in cells if _repeats_labels(name, values[name], labels)]
    if asked is None:
        return [_recognise(source, cells, values, copies, positive)]
    parts = [asked] if heading(cells, column_key(asked)) else asked.split("+")
    names = [heading(cells, column_key(part)) for part in parts]
    if not all(names):
        raise InputError(f"--column score={asked}: {source} has no such column among {listing(cells, 30)}.")
    if len(set(names)) < len(names):
        raise InputError(f"--column score={asked} names a column twice. Name each once.")
    if _repeats_labels(asked, np.sum([values[name] for name in names], axis=0), labels):
        raise InputError(f"--column score={asked}: {source} has the labels there. Name a column of scores.")
    return names


def _recognise(
    source: TableSource,
    cells: pd.DataFrame,
    values: dict[str, np.ndarray],
    copies: Collection[str],
    positive: Positive,
) -> str:
    """The one column that holds the score. `copies` are the columns that repeat the table's labels."""
    others = [name for name in cells if name not in copies]
    numeric = [name for name in others if np.isfinite(values[name]).any()]
    graded = [name for name in numeric if not _holds_classes(name, values[name])]
    of_class = _named_after_class(graded, positive)
    if not graded:
        found = _predicted_class_columns(others)
    elif named := of_class + [name for name in graded if column_key(name) in _SCORE_NAMES]:
        all_equal = all(np.array_equal(values[name], values[named[0]]) for name in named)
        found = named[:1] if all_equal else named
    elif len(graded) == 1 and (len(others) == 1 or not _is_whole(values[graded[0]])):
        found = graded  # Beside other columns, whole numbers may as well be row numbers or codes.
    else:
        found = []
    if len(found) == 1 and not _OTHER_CLASS.search(column_key(found[0])):
        if not of_class:
            _require_agreement_with_classes(source, cells[others], found[0])
        return found[0]
    if copies and not numeric:
        raise InputError(
            f"{source} has no column of scores: {listing(copies)} holds the table's labels. Give a file that "
            "has the model's scores."
        )
    raise InputError(
        f"{source} needs one column of scores for the class {positive}, and has "
        f"{listing(graded or others, 30) or 'none'}. Name it with --column score=NAME, or add up classes "
        "with --column score=NAME+NAME."
    )


def _named_after_class(names: list[str], positive: Positive) -> list[str]:
    """The names, such as `mel` or `P(malignant)`, that say that they score the positive class."""
    for words in _CLASS_WORDS[positive]:
        pattern = rf"({_SCORE_WORD}_)*({words})(_{_SCORE_WORD})*"
        if found := [name for name in names if re.fullmatch(pattern, "_".join(_words(name)))]:
            return found
    return []


def _predicted_class_columns(names: list[str]) -> list[str]:
    """The columns that may hold predicted classes, which serve as scores if the file has nothing finer."""
    if named := [name for name in names if column_key(name) in set(_SCORE_NAMES) - {"target"}]:
        return named
    # Beside other columns `target` may be a label, but alone it is a submission's score.
    if len(names) == 1 and (column_key(names[0]) == "target" or not _is_label_name(names[0])):
        return names
    return []


def label_column(source: TableSource, cells: pd.DataFrame) -> str | None:
    """Return the heading under which a file of scores has its own labels as yes or no, if it has one."""
    stated = {name: _yes_or_no(cells[name]) for name in filter(_is_label_name, cells)}
    found = [name for name, values in stated.items() if 2 * values.isin([0, 1]).sum() > values.count()]
    if any(not stated[name].equals(stated[found[0]]) for name in found):
        raise InputError(
            f"In {source}, these columns may hold the labels, and they differ: {listing(found)}. Name the "
            "right one with --column target=NAME."
        )
    if list(map(column_key, found)) == ["target"]:  # In a submission, this heading means a prediction.
        is_positive = (stated[found[0]] == 1).to_numpy()
        for name in with_scores(cells):
            if _agreement(is_positive, numbers(cells[name]).to_numpy()) == 1:
                raise InputError(
                    f"Column {found[0]} of {source} only cuts {name} at a threshold, so it may hold "
                    "predicted classes. Give the labels as --table or, if these are they, say "
                    f"{column_flag('target', found[0])}."
                )
    return next(iter(found), None)


def with_scores(cells: pd.DataFrame) -> list[str]:
    """Return the headings of the columns that have fractions, and so hold no labels."""
    return [name for name in cells if not _is_whole(numbers(cells[name]).to_numpy())]


def require_same_labels(
    source: TableSource, cells: pd.DataFrame, labels: np.ndarray, scores: np.ndarray
) -> None:
    """Refuse a column of labels that contradicts the table. `cells` is indexed by the images' names."""
    for name in filter(_is_label_name, cells):
        stated = _yes_or_no(cells[name])
        if not (stated.isin([0, 1]) | cells[name].str.lower().isin(MISSING)).all():
            continue
        clash = (stated.notna() & (stated != labels)).to_numpy()
        # A column that only cuts the scores at a threshold holds predicted classes, whatever its name.
        if clash.any() and _agreement((stated == 1).to_numpy(), scores) != 1:
            raise InputError(
                f"Column {name} of {source} contradicts the table's label for {listing(cells.index[clash])}. "
                "Check --table and --positive, or remove that column if it does not hold these labels."
            )


def _require_agreement_with_classes(source: TableSource, cells: pd.DataFrame, chosen: str) -> None:
    """Beside a predicted class, a probability may be that of whichever class was predicted."""
    cells = cells[np.isfinite(numbers(cells[chosen]))]  # The other rows are refused later, by name.
    scores = numbers(cells[chosen]).to_numpy()
    for name in cells:
        if name == chosen or not _is_prediction_name(name):
            continue
        classes = _yes_or_no(cells[name])
        if not _holds_classes(name, classes.to_numpy()):
            continue
        if _agreement((classes == 1).to_numpy(), scores) < _LEAST_AGREEMENT:
            raise InputError(
                f"Column {chosen} of {source} is not higher where {name} says positive, so it may be the "
                f"confidence in either class. If it is the positive's score, say "
                f"{column_flag('score', chosen)}."
            )


def _agreement(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """The share of pairs in which the image that is marked positive has the higher score, or NaN."""
    yes = scores[is_positive]
    no = np.sort(scores[~is_positive])
    if not (len(yes) and len(no)):
        return np.nan
    return float(np.searchsorted(no, yes).mean() / len(no))


def _yes_or_no(cells: pd.Series) -> pd.Series:
    words = dict.fromkeys(_YES, "1") | dict.fromkeys(_NO, "0")
    return numbers(cells.map(lambda cell: words.get(cell.lower(), cell)))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _is_label_name(name: str) -> bool:
    return bool(_LABEL_NAME.search(column_key(name))) and not _is_prediction_name(name)


def _is_prediction_name(name: str) -> bool:
    return bool(_PREDICTED_CLASS_NAME.search(column_key(name)))


def _is_whole(values: np.ndarray) -> bool:
    return bool((values[np.isfinite(values)] % 1 == 0).all())


def _holds_classes(name: str, values: np.ndarray) -> bool:
    """Whether these are codes of true or predicted classes, as opposed to a scale."""
    most = _MOST_CLASSES if _is_label_name(name) or _is_prediction_name(name) else 2
    return _is_whole(values) and len(np.unique(values[np.isfinite(values)])) <= most


def _repeats_labels(name: str, values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether one class code marks all the positives and no negative, wherever the column is filled."""
    filled = np.isfinite(values)
    positive_codes = set(values[filled & (labels == 1)])
    negative_codes = set(values[filled & (labels == 0)])
    if len(positive_codes) != 1 or not negative_codes:
        return False
    return _holds_classes(name, values) and positive_codes.isdisjoint(negative_codes)
