"""Kept columns as a model's inputs, under the setting `inputs`. Whatever is unknown is all zeros."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pydantic import BaseModel

from tfrecords_tools._support.errors import listing
from tfrecords_tools.records import Records, schema
from tfrecords_tools.tables.cells import as_words, word_key
from tfrecords_tools.tables.columns import column_key, heading


class InputColumn(BaseModel):
    """A column of numbers or, if it has `classes`, of words. `name` is its heading in training."""

    name: str
    classes: list[str] = []


def columns_of(records: Records, keys: Sequence[str]) -> list[InputColumn]:
    """How a new model takes the kept columns of these keys: as what their cells show them to be."""
    found = records.typed({heading(records.manifest.kept, key): None for key in keys})
    return [
        InputColumn(name=name, classes=[] if cells.dtype.kind == "f" else _classes(cells))
        for name, cells in found.items()
    ]


def _classes(cells: pd.Series) -> list[str]:
    return sorted(set(as_words(cells.astype(str))) - {""}, key=word_key)


def in_words(columns: Sequence[InputColumn]) -> str:
    """How each column is taken, for a user to check."""
    numbers = [one.name for one in columns if not one.classes]
    clauses = [f"{listing(numbers, 60)} as numbers"] if numbers else []
    clauses += [
        f"{one.name} as classes ({listing(map(repr, one.classes))})" for one in columns if one.classes
    ]
    return "; ".join(clauses)


def lacking(records: Records, columns: Sequence[InputColumn]) -> list[str]:
    return [one.name for one in columns if not heading(records.manifest.kept, column_key(one.name))]


def cells_of(records: Records, columns: Sequence[InputColumn]) -> pd.DataFrame:
    """Those of the columns that the records have, under the model's names, as `Records.typed` gives them."""
    present = {
        theirs: one for one in columns if (theirs := heading(records.manifest.kept, column_key(one.name)))
    }
    found = records.typed({theirs: "words" if one.classes else "numbers" for theirs, one in present.items()})
    return found.set_axis([one.name for one in present.values()], axis=1)


def class_numbers(cells: pd.Series, column: InputColumn) -> np.ndarray:
    """Each cell's place among the column's classes, or -1. `cells` are categorical."""
    known = pd.Index(map(word_key, column.classes))
    return np.asarray(known.get_indexer(cells.cat.categories.map(word_key))[cells.cat.codes])


def field_of(columns: Sequence[InputColumn]) -> np.ndarray:
    """For each of `encode`'s inputs, the place of the column that it belongs to.

    A tick for each class comes first, then whether each number is known, and last the numbers themselves.
    """
    ticks = [place for place, one in enumerate(columns) for _ in one.classes]
    numbers = [place for place, one in enumerate(columns) if not one.classes]
    return np.array([*ticks, *numbers, *numbers], int)


def encode(records: Records, columns: Sequence[InputColumn]) -> np.ndarray:
    """A row of inputs for each image. Numbers keep their units, since each fold scales them its own way."""
    fields, cells = field_of(columns), cells_of(records, columns)
    inputs = np.zeros((len(records), len(fields)), np.float32)
    for place, column in enumerate(columns):
        if column.name not in cells:
            continue
        own = np.flatnonzero(fields == place)
        if column.classes:
            inputs[:, own] = class_numbers(cells[column.name], column)[:, None] == np.arange(len(own))
        else:
            values = cells[column.name].to_numpy(np.float32)
            # Siblings follow a checksum of these bytes, so -0 becomes 0 too.
            inputs[:, own] = np.column_stack([~np.isnan(values), np.nan_to_num(values) + 0])
    return inputs


def fingerprint(records: Records, columns: Sequence[InputColumn]) -> str:
    """Equal where a model would be given the same. It is blank for a model without such inputs."""
    return schema.content_hash(encode(records, columns).tobytes()) if columns else ""
