"""Model inputs by row number: images or vectors from records, or arrays from a cache."""

from collections.abc import Sequence

from ciffnet.config import Config
from ciffnet.data.sources.arrays import Arrays, Resident
from ciffnet.data.sources.base import Loaded, Source, StoredSource
from ciffnet.data.sources.images import Images, WithMasks
from ciffnet.data.sources.table import TableOnly
from ciffnet.data.sources.vectors import Vectors
from tfrecords_tools.input_columns import InputColumn
from tfrecords_tools.records import Records

__all__ = ["Arrays", "Images", "Loaded", "Resident", "Source", "StoredSource", "Vectors", "WithMasks"]

# What records can hold. The first that `reads` a record set is its source.
REGISTRY: list[type[StoredSource]] = [Vectors, Images, TableOnly]


def source_of(records: Records) -> type[StoredSource]:
    return next(source for source in REGISTRY if source.reads(records))


def stored_inputs(
    sets: Sequence[Records], config: Config, columns: Sequence[InputColumn] = ()
) -> StoredSource:
    return source_of(sets[0])(sets, config, columns)
