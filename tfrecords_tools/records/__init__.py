"""Record sets: their format, and how they are built, written and read."""

from tfrecords_tools.records.reader import Records

__all__ = ["Records"]
