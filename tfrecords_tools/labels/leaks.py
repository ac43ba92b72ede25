"""Finding the inputs that hold the label. A model that is given one has an AUC that means nothing."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # It imports each part on first use, and `stats` is slow to import.

from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.tables import metadata
from tfrecords_tools.tables.columns import column_key

_MOST_CLASSES = 50  # A column with more values than this is a measurement.
_ROWS_PER_CLASS = 2
# Sensitivity plus specificity, from which a column is a verdict. That on any malignancy has 1.9 in HAM10000.
# Among many values some fit the labels by chance, and a clinical score may come close.
_AS_A_VERDICT = 1.85
_AS_CLASS_NUMBERS = 1.96
_ALMOST_PERFECT_AUC = 0.98
_BY_CHANCE = 0.05  # that any of the columns fits the labels so well
# Whole names only, since a column such as melanoma_in_family is a fair input.
_NAMES_OF_A_LABEL = re.compile(
    r"(is_|has_|true_|gt_|ground_)?"
    r"(target|label|class|cancer|cancerous|malignant|malignancy|melanoma|benign|diagnosis|dx|truth|outcome"
    r"|verdict|biopsy|biopsied)"
    r"(_id|_idx|_index|_code|_num|_number|_encoded|_label|_class|_result)?"
)


class Findings(NamedTuple):
    """Columns, by their numbers.

    Attributes:
        labels: Those that are the label, or a recoding of it.
        suspects: Any other that separates the classes almost perfectly, with its AUC.
    """

    labels: list[int]
    suspects: dict[int, float]


def examine(inputs: np.ndarray, labels: np.ndarray) -> Findings:
    """`inputs` has a row for each of `labels`, of which the UNLABELLED ones are not looked at."""
    if (labels == UNLABELLED).any():
        inputs, labels = inputs[labels != UNLABELLED], labels[labels != UNLABELLED]
    positive = labels == 1
    found = Findings([], {})
    if positive.all() or not positive.any():
        return found
    few_valued: dict[int, np.ndarray] = {}
    for number, column in enumerate(inputs.T):
        positives, negatives = np.sort(column[positive]), np.sort(column[~positive])
        if _count_values(positives, negatives) <= min(_MOST_CLASSES, len(labels) / _ROWS_PER_CLASS):
            few_valued[number] = column
        auc = _auc(positives, negatives)
        by_chance = _chance_of(auc, len(positives), len(negatives)) * inputs.shape[1]
        if auc >= _ALMOST_PERFECT_AUC and by_chance < _BY_CHANCE:
            found.suspects[number] = auc
    recodings = {n for n, column in few_valued.items() if _is_recoding(column, positive, len(few_valued))}
    recodings |= _one_hot_negatives(few_valued, positive)
    suspects = {number: auc for number, auc in found.suspects.items() if number not in recodings}
    return Findings(sorted(recodings), suspects)


def examine_metadata(
    rows: pd.DataFrame, labels: pd.Series, headings: Mapping[str, str]
) -> tuple[list[str], list[tuple[str, float]]]:
    """Of age, sex and site, under their `headings`: those that hold the labels, and suspects with AUCs."""
    called = [headings.get(name, name) for name in ("age", *metadata.CATEGORIES)]
    columns = [rows["age"].fillna(-1)]
    columns += [
        metadata.category_of(rows[name], name).factorize(sort=True)[0] for name in metadata.CATEGORIES
    ]
    found = examine(np.column_stack(columns), labels.to_numpy())
    return [called[n] for n in found.labels], [(called[n], auc) for n, auc in found.suspects.items()]


def is_named_as_a_label(name: str, column: np.ndarray) -> bool:
    """Whether a column is called like a label and holds classes. One that holds a model's scores is not."""
    values = np.unique(column[~np.isnan(column)])
    holds_classes = len(values) <= _MOST_CLASSES and (values % 1 == 0).all()
    return bool(holds_classes and _NAMES_OF_A_LABEL.fullmatch(column_key(name)))


def _count_values(positives: np.ndarray, negatives: np.ndarray) -> int:
    """Of two sorted arrays together, or any larger number than `_MOST_CLASSES` if there are more."""
    if np.count_nonzero(np.diff(negatives)) > _MOST_CLASSES:
        return _MOST_CLASSES + 1
    return len(np.union1d(positives, negatives))


def _auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """In whichever direction it is higher. `negatives` are sorted."""
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    auc = float(below.mean() / 2 / len(negatives))
    return max(auc, 1 - auc)


def _chance_of(auc: float, positives: int, negatives: int) -> float:
    """That noise reaches such an AUC, by the normal form of the Mann-Whitney test."""
    deviation = np.sqrt((positives + negatives + 1) / (12 * positives * negatives))
    return float(2 * scipy.special.ndtr((0.5 - auc) / deviation))


def _is_recoding(column: np.ndarray, positive: np.ndarray, candidates: int) -> bool:
    """Whether some of its values mark the positives, as a verdict or a number for each diagnosis does."""
    values, kind = np.unique(column, return_inverse=True)
    among_positives = np.bincount(kind[positive], minlength=len(values)) / positive.sum()
    among_negatives = np.bincount(kind[~positive], minlength=len(values)) / (~positive).sum()
    marks = among_positives > among_negatives
    agreement = among_positives[marks].sum() + among_negatives[~marks].sum()
    if agreement < (_AS_A_VERDICT if len(values) == 2 else _AS_CLASS_NUMBERS):
        return False
    marked = marks[kind]
    counts = [[(rows & side).sum() for side in (positive, ~positive)] for rows in (marked, ~marked)]
    # The marking values were chosen to fit, so each choice that could have been made counts as a try.
    chosen = min(marks.sum(), (~marks).sum())
    tries = candidates * float(len(values)) ** chosen
    return bool(scipy.stats.fisher_exact(counts, "greater").pvalue * tries < _BY_CHANCE)


def _one_hot_negatives(columns: dict[int, np.ndarray], positive: np.ndarray) -> set[int]:
    """Columns of 0 and 1 for the other diagnoses: no positive has any, and every negative has just one."""
    ticks = {
        number: column
        for number, column in columns.items()
        if np.isin(column, (0, 1)).all() and column.any() and not column[positive].any()
    }
    if len(ticks) > 1 and (np.sum(list(ticks.values()), axis=0)[~positive] == 1).all():
        return set(ticks)
    return set()
