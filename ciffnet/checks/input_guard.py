"""The kept columns that no model may take: labels, what is known only after a biopsy, ids and free text."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ciffnet.data.input_columns import InputColumn, cells_of, class_numbers
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.labels import UNLABELLED, leaks
from tfrecords_tools.records import Records
from tfrecords_tools.tables.columns import column_key, heading

_FORBIDDEN_ROLES = {
    "image_name": "names the images",
    "patient_id": "names the patients",
    "lesion_id": "names the lesions",
    "fold": "gives the folds",
    "label": "holds labels",
}
# As the ISIC archive and HAM10000 call them.
_FROM_PATHOLOGY = re.compile(
    r"iddx(_\w+)?|mel_(thick_mm|mitotic_index|ulcer|class|type)|nevus_type|breslow\w*|dx_type"
    r"|diagnosis_confirm_type|concomitant_biopsy"
)
_NAME_OF_AN_ID = re.compile(r"(.*_)?(id|no|nr|number|index|mrn)")
_MOST_CLASSES = 50
_FEWEST_IDS = 10
_EXPECTED_REPEATS = 10  # Whole measurements would repeat so often, so numbers that never do are serial.
_NEARLY_ALL = 0.98
_BY_CHANCE = 1e-3
_HINT = "Name only the others, with --set inputs=COLUMN,COLUMN."


def refuse_by_name(records: Records, keys: Sequence[str]) -> None:
    """What the headings alone show. It comes first, since such a column's cells may well be unreadable."""
    faults = []
    for name in (heading(records.manifest.kept, key) for key in keys):
        if fault := _FORBIDDEN_ROLES.get(records.manifest.kept_roles.get(name, "")):
            faults.append(f"{name} {fault}")
        elif _FROM_PATHOLOGY.fullmatch(column_key(name)):
            faults.append(f"{name} is known only after the diagnosis")
    _refuse(records, faults)


def refuse_ids(records: Records, columns: Sequence[InputColumn]) -> None:
    """Columns in which a model could learn nothing but single rows."""
    cells = cells_of(records, columns)
    faults = {one.name: _why_useless(cells[one.name], one) for one in columns}
    _refuse(records, [f"{name} {fault}" for name, fault in faults.items() if fault])


def _why_useless(cells: pd.Series, column: InputColumn) -> str:
    if cells.isna().all():
        return "has no values"
    if not column.classes:
        return "has another whole number in each row, as an id has" if _is_serial(cells.dropna()) else ""
    classes = len(column.classes)
    if classes > _MOST_CLASSES or _FEWEST_IDS <= classes == (class_numbers(cells, column) >= 0).sum():
        return f"has {counted(classes, 'different text')}, as ids, dates and free text have"
    return ""


def _is_serial(values: pd.Series) -> bool:
    if len(values) < _FEWEST_IDS or (values % 1 != 0).any() or not values.is_unique:
        return False
    repeats = len(values) ** 2 / 2 / (values.max() - values.min())
    return bool(repeats > _EXPECTED_REPEATS or _NAME_OF_AN_ID.fullmatch(column_key(str(values.name))))


def examine(records: Records, columns: Sequence[InputColumn]) -> list[str]:
    """Refuse the columns that give the labels away, and return warnings of those that come close."""
    labelled = records.rows["target"] != UNLABELLED
    cells, labels = cells_of(records, columns)[labelled], records.rows["target"][labelled].to_numpy()
    present = [one for one in columns if one.name in cells]
    if not present:
        return []
    values, known = zip(*(_as_numbers(cells[one.name], one) for one in present), strict=True)
    by_value, by_blank = (leaks.examine(np.array(part).T, labels) for part in (values, known))
    faults, warnings = [], []
    for n, name in enumerate(one.name for one in present):
        if n in by_blank.labels or _marks_one_class(known[n], labels == 1, len(present)):
            faults.append(f"{name} gives the labels away by its blanks")
        elif n in by_value.labels:
            faults.append(f"{name} gives the labels away by its values")
        elif leaks.is_named_as_a_label(name, values[n]):
            faults.append(f"{name} is named as a label")
        elif n in by_value.suspects:
            warnings.append(f"column {name} alone has an AUC of {by_value.suspects[n]:.3f}")
        elif _marks_one_class(known[n], labels == 0, len(present), share=1):
            warnings.append(f"column {name} is filled in, or blank, for negatives only")
    _refuse(records, faults)
    return [
        f"in {records.path}, {warning}. If it was filled in with knowledge of the labels, leave it "
        "out of the setting inputs."
        for warning in warnings
    ]


def _as_numbers(cells: pd.Series, column: InputColumn) -> tuple[np.ndarray, np.ndarray]:
    """The values, with the unknown ones below all others, and 1 where they are known."""
    if column.classes:
        numbers = class_numbers(cells, column)
        return numbers.astype(np.float32), (numbers >= 0).astype(np.float32)
    lowest = np.floor(np.nan_to_num(cells.min()))
    return cells.fillna(lowest - 1).to_numpy(np.float32), cells.notna().to_numpy(np.float32)


def _marks_one_class(known: np.ndarray, of_class: np.ndarray, tries: int, share: float = _NEARLY_ALL) -> bool:
    """Whether the filled rows, or the blank ones, are of one class, as a tumour's thickness is for some."""
    for rows in of_class[known == 1], of_class[known == 0]:
        by_chance = tries * of_class.mean() ** rows.sum()
        if len(rows) and rows.mean() >= share > of_class.mean() and by_chance < _BY_CHANCE:
            return True
    return False


def _refuse(records: Records, faults: Sequence[str]) -> None:
    if faults:
        raise InputError(
            f"These columns of {records.path} cannot be inputs: {listing(faults, 30, '; ')}. {_HINT}"
        )
