"""Tables that are given in Python, and the names of the items in arrays, lists and series."""

from typing import Any, NamedTuple

import pandas as pd

from tfrecords_tools._support.errors import InputError


def has_names(index: pd.Index) -> bool:
    """Whether an index says more than where its rows once stood."""
    return any(index.names) or not pd.api.types.is_numeric_dtype(index)


def as_text(column: pd.Series) -> pd.Series:
    """Each value as stripped text, with "" for a missing one."""
    return column.astype(str).where(column.notna(), "").str.strip()


def as_cells(table: Any, called: str, keep_numbers: bool = False) -> pd.DataFrame:
    """Give a frame the form in which files are read.

    Args:
        table: A frame, or a series of labels. An index that has a name or holds text becomes a column.
        called: What messages call it.
        keep_numbers: Whether numeric columns stay numbers.

    Returns:
        Its cells as text, with the rows numbered from 1.
    """
    if isinstance(table, pd.Series):
        table = table.to_frame(table.name or "target")
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"`{called}` needs a file or a data frame. Give it as a pandas.DataFrame.")
    if any(table.index.names):
        table = table.reset_index([name for name in table.index.names if name and name not in table])
    elif has_names(table.index) and not isinstance(table.index, pd.MultiIndex):
        table = table.reset_index(names="index" if "image_name" in table else "image_name")
    table = table.set_axis(range(1, len(table) + 1))
    named = [(str(name).strip(), column) for name, column in table.items() if str(name).strip()]
    columns = [
        (column if keep_numbers and column.dtype.kind in "fiu" else as_text(column)).rename(name)
        for name, column in named
    ]
    return pd.concat(columns, axis=1) if columns else table[[]]


class RowNames(NamedTuple):
    """Says which image each item of an array, a list or a series stands for.

    Attributes:
        in_table: All the table's names in its order, under its own row numbers. It is None without a table.
    """

    in_table: pd.Series | None = None

    def by_position(self, argument: str, count: int) -> list[str]:
        """Return the table's names in its order or, without a table, numbers."""
        if self.in_table is None:
            return [str(number).zfill(len(str(count - 1))) for number in range(count)]
        if len(self.in_table) != count:
            raise InputError(f"`{argument}` has {count:,} rows, and the table {len(self.in_table):,}.")
        return list(self.in_table)

    def of_index(self, argument: str, index: pd.Index, follows_row_numbers: bool = True) -> list[str]:
        """Return the names in a series' index. One of row numbers must show that it has the table's order."""
        if isinstance(index, pd.MultiIndex):
            raise InputError(f"`{argument}` has an index of several levels. Keep only the images' names.")
        own, table = [str(label) for label in index], self.in_table
        if has_names(index) or (table is not None and set(own) <= set(table)):
            return own
        rows = pd.RangeIndex(len(index)) if table is None else table.index
        in_order = index.equals(rows) or (index.is_monotonic_increasing and rows.is_monotonic_increasing)
        if not (follows_row_numbers and in_order):
            raise InputError(
                f"`{argument}` has no column of image names, and its index holds only row numbers. Index it "
                "by name or, if it is in the table's order, give its .to_numpy()."
            )
        return self.by_position(argument, len(index))
