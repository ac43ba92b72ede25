"""The record format. docs/formats.md describes it; no other module knows its names."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ciffnet_support.errors import InputError
from tfrecords_tools import example, limits
from tfrecords_tools.labels import Positive, WordCount
from tfrecords_tools.pixels import Geometry

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
INDEX = "index.csv"
INDEX_COLUMNS = (
    "image_name", "patient_id", "fold", "target", "diagnosis", "lesion_id", "sex", "age", "site",
    "source_hash", "jpeg_hash", "features_hash", "shard", "offset", "length",
    "mask_hash", "mask_offset", "mask_length",
)  # fmt: skip
INDEX_TEXTS = tuple(
    name for name in INDEX_COLUMNS if not name.endswith(("fold", "target", "age", "offset", "length"))
)
NO_MASK = {"mask_hash": "", "mask_offset": 0, "mask_length": 0}
SINCE_VERSION_2 = {"diagnosis": "", "features_hash": "", **NO_MASK}


class Shard(BaseModel):
    bytes: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    size: int  # 0 where the records hold features
    features: int = 0  # the length of each vector, or 0 where they hold images
    geometry: Geometry
    positive: Positive
    label_source: str
    folds: int
    seed: int
    images: int
    patients: int
    positives: int
    masks: int = 0
    skipped: dict[str, str]
    request: str  # a digest of what `prepare` was given, by which it knows that it is done
    index_sha256: str
    shards: dict[str, Shard]
    # These describe the inputs, and change nothing in how the records are read. Early records lack them.
    name_column: str = "image_name"
    diagnoses: list[WordCount] = []
    unnamed_files: int = 0


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def shard_name(fold: int, number: int) -> str:
    return f"fold{fold}-{number:04}.tfrec"


def write_shard(
    path: Path, patients: Iterable[tuple[Sequence[Any], Sequence[bytes], Sequence[bytes]]]
) -> tuple[list[int], list[int]]:
    """Write an Example of each patient's rows, JPEGs or vectors, and masks. Return the offsets of both."""
    offsets: tuple[list[int], list[int]] = [], []
    with path.open("wb") as shard:
        for rows, *contents in patients:
            payload, cursor = _example(rows, *contents), 0
            for found, files in zip(offsets, contents, strict=True):
                for file in files:
                    cursor = payload.index(file, cursor)
                    found.append(shard.tell() + example.RECORD_HEAD + cursor if file else 0)
                    cursor += len(file)
            shard.writelines(example.framed(payload))
    return offsets


def _example(rows: Sequence[Any], jpegs: Sequence[bytes], masks: Sequence[bytes]) -> bytes:
    patient = rows[0].patient_id
    if sum(map(len, jpegs)) > limits.PATIENT_BYTES:
        raise InputError(f"Patient {patient!r} has over 2 GB of resized images. Use a smaller --size.")
    texts = ("image_name", "diagnosis", "lesion_id", "sex", "site")
    return example.serialise(
        patient_id=example.bytes_list([patient.encode()]),
        **{"features" if rows[0].features_hash else "image": example.bytes_list(jpegs)},
        **({"mask": example.bytes_list(masks)} if any(masks) else {}),
        target=example.int64_list(row.target for row in rows),
        age=example.float_list([row.age for row in rows]),
        **{name: example.bytes_list(getattr(row, name).encode() for row in rows) for name in texts},
    )
