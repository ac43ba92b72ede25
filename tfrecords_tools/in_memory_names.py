"""Which image each item of an array, a list or a series stands for."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd

from tfrecords_tools._support.errors import InputError
from tfrecords_tools.delimited import column_key
from tfrecords_tools.roles import ALIASES
from tfrecords_tools.table import read_table

# Scores are left out, since they are often sorted or joined, and then numbered afresh.
_FOLLOW_ROW_NUMBERS = ("images", "features")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def has_names(index: pd.Index) -> bool:
    """Whether an index says more than where its rows once stood."""
    return any(index.names) or not pd.api.types.is_numeric_dtype(index)


class RowNames:
    """Names from the table among a function's arguments, whose frames have become files by then."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        table = given.get("table")
        self._table_index = table.index if isinstance(table, pd.DataFrame) else None

    def by_position(self, argument: str, count: int) -> list[str]:
        """The table's names in its order. Images and features that have no table are numbered."""
        found = self._in_table(argument)
        if found is None and argument in ("images", "features"):
            digits = len(str(count - 1))
            return [str(number).zfill(digits) for number in range(count)]
        if found is None:
            raise InputError(f"An array as `{argument}` needs a table, whose rows it follows.")
        if len(found) != count:
            raise InputError(f"`{argument}` has {count:,} rows, and the table {len(found):,}.")
        return found

    def of_index(self, argument: str, index: pd.Index) -> list[str]:
        """The names in a series' index. One of row numbers must show that it has the table's order."""
        if isinstance(index, pd.MultiIndex):
            raise InputError(f"`{argument}` has an index of several levels. Keep only the images' names.")
        own = [str(label) for label in index]
        if has_names(index) or set(own) <= set(self._in_table(argument) or ()):
            return own
        if argument not in _FOLLOW_ROW_NUMBERS or not self._has_tables_order(index):
            raise InputError(
                f"`{argument}` has no column of image names, and its index holds only row numbers. Index it "
                "by name or, if it is in the table's order, give its .to_numpy()."
            )
        return self.by_position(argument, len(index))

    def _has_tables_order(self, index: pd.Index) -> bool:
        table = self._table_index
        if table is None or has_names(table):
            return index.is_monotonic_increasing
        return index.equals(table) or (index.is_monotonic_increasing and table.is_monotonic_increasing)

    def _in_table(self, argument: str) -> list[str] | None:
        table = self._given.get("test_table" if argument == "submission" else "table")
        if not table:
            return None
        columns = self._given.get("columns") or {}
        named = {role: name for role, name in columns.items() if column_key(role) in ALIASES["image_name"]}
        return list(read_table(table, None, named).rows["image_name"])
