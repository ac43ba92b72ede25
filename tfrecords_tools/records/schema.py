"""The format of a record set, which docs/reference.md describes."""

import hashlib
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from tfrecords_tools._support.errors import counted
from tfrecords_tools.images.pixels import Geometry
from tfrecords_tools.labels import Positive, WordCount
from tfrecords_tools.records.flow import Step
from tfrecords_tools.tables.columns import column_key

FORMAT_VERSION = 4
MANIFEST = "manifest.json"
INDEX = "index.csv"
SIGNATURES = "signatures.npy"
FEATURE_TYPE = np.dtype("<f4")
INDEX_COLUMNS = (
    "image_name", "patient_id", "fold", "target", "diagnosis", "lesion_id", "sex", "age", "site",
    "source_hash", "jpeg_hash", "features_hash", "lesion", "group", "shard", "offset", "length",
    "mask_hash", "mask_offset", "mask_length", "original_side",
)  # fmt: skip
_NUMBER_ENDINGS = "fold", "target", "age", "offset", "length", "side", "lesion", "group"
INDEX_TEXTS = (*(name for name in INDEX_COLUMNS if not name.endswith(_NUMBER_ENDINGS)), "copy_hash")
NO_MASK = {"mask_hash": "", "mask_offset": 0, "mask_length": 0}
# What an older index is read as, where it lacks these columns.
LATER_COLUMNS = {"diagnosis": "", "features_hash": "", "original_side": 0, **NO_MASK}
MARKED_DUPLICATE = "a duplicate, by the table's tfrecord = -1"  # a reason in the manifest's `skipped`


class Shard(BaseModel):
    bytes: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    size: int  # 0 where the records hold no images
    features: int = 0  # the length of each vector, or 0 where they hold none
    feature_names: list[str] = []  # in the vectors' order, if their file named them
    geometry: Geometry
    positive: Positive
    label_source: str
    folds: int
    seed: int
    images: int
    patients: int
    positives: int
    unlabelled: int = 0
    masks: int = 0
    skipped: dict[str, str]
    request: str  # a digest of what `prepare` was given, by which it knows that it is done
    index_sha256: str
    shards: dict[str, Shard]
    signatures_sha256: str = ""  # Records of images have that file since version 4.
    kept: list[str] = []  # the headings of the columns in kept.csv, if there is one
    kept_sha256: str = ""
    kept_roles: dict[str, str] = {}  # of the kept columns that are also read as patients, labels and so on
    # These describe the inputs, and change nothing in how the records are read. Early records lack them.
    name_column: str = "image_name"
    diagnoses: list[WordCount] = []
    unnamed_files: int = 0
    headings: dict[str, str] = {}  # what the table calls age, sex and site
    remarks: list[str] = []  # what the summary says of the table
    unused_columns: list[str] = []
    flow: list[Step] = []
    tables: dict[str, str] = {}  # the SHA-256 of each table, by its file's name

    @property
    def is_table_only(self) -> bool:
        """Whether the records have kept columns in the place of images or features, and so no shards."""
        return not (self.size or self.features)


def what_records_hold(size: int, features: int) -> str:
    return "images" if size else counted(features, "feature") if features else "only a table's columns"


def order_by_name(feature_names: Sequence[str]) -> tuple[int, ...]:
    """The columns in the order in which a model works on them, so that their file's order changes nothing."""
    return tuple(sorted(range(len(feature_names)), key=lambda column: column_key(feature_names[column])))


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def shard_name(fold: int, number: int) -> str:
    return f"fold{fold}-{number:04}.tfrec"
