"""The setting `inputs`: which kept columns it means, and how a run takes them."""

from ciffnet.config import Config
from ciffnet.runs.folder import Run
from tfrecords_tools import input_guard
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.delimited import column_key
from tfrecords_tools.input_columns import InputColumn, columns_of
from tfrecords_tools.kept import find_columns
from tfrecords_tools.records import Records


def spelt_out(config: Config, records: Records) -> Config:
    """With the sorted keys of the columns that `inputs` means, so that equal choices are equal settings."""
    where = f"the kept columns of {records.path}"
    try:
        found = find_columns(config.inputs, records.manifest.kept, "inputs =", where)
    except InputError as error:
        raise InputError(f"{error} To store another, repeat `prepare` with --keep COLUMN.") from None
    return config.updated({"inputs": sorted(map(column_key, found))})


def columns_for(config: Config, records: Records, earlier: Run | None) -> list[InputColumn]:
    """A run that goes on from `earlier` weights must take its columns as those did."""
    input_guard.refuse_by_name(records, config.inputs)
    if earlier:
        return earlier.description.inputs
    columns = columns_of(records, config.inputs)
    input_guard.refuse_ids(records, columns)
    return columns
