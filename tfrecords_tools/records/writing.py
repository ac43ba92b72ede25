"""Writing staged rows as a record set: its shards, its index and its manifest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import file_sha256, read_span, write_json, write_text
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.records import example, kept_file, schema
from tfrecords_tools.tables.output import to_csv

_SHARD_BYTES = 128 << 20


class Patient(NamedTuple):
    """What one Example holds. Each list has an entry for each of the patient's images."""

    rows: Sequence[Any]  # named tuples with the index's columns
    contents: Sequence[bytes]  # JPEGs or feature vectors
    masks: Sequence[bytes]  # PNGs, or no bytes where an image has no mask


def write_record_set(
    rows: pd.DataFrame,
    kept: pd.DataFrame,
    signatures: np.ndarray | None,
    work: Path,
    out: Path,
    description: Mapping[str, object],
) -> None:
    """Write `rows`, which are sorted by patient and staged in `work`, to the new folder `out`.

    `kept` has the further columns to store, by the index of `rows`. Images have `signatures`, in the order of
    `rows`. `description` has the manifest's fields that cannot be counted from the rows.
    """
    out.mkdir()
    has_content = rows["length"] > 0  # Records of a table alone have none, and so no shards.
    rows = rows.assign(shard=_shard_names(rows) if has_content.any() else "")
    shards = {}
    with progress("Writing", len(rows)) as advance:
        for name, part in rows[has_content].groupby("shard"):
            path = out / name
            # Until now, the offsets were places in the work folder's pieces.
            offsets, mask_offsets = _write_shard(path, _patients(part, work))
            rows.loc[part.index, "offset"] = offsets
            rows.loc[part.index, "mask_offset"] = mask_offsets
            shards[name] = schema.Shard(bytes=path.stat().st_size, sha256=file_sha256(path))
            advance(len(part))
    in_table_order = rows.sort_index()
    write_text(out / schema.INDEX, to_csv(in_table_order[list(schema.INDEX_COLUMNS)]))
    contents = {
        "folds": rows["fold"].nunique(),
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": int((rows["target"] == 1).sum()),
        "unlabelled": int((rows["target"] == UNLABELLED).sum()),
        "masks": int((rows["mask_hash"] != "").sum()),
        "index_sha256": file_sha256(out / schema.INDEX),
        "shards": shards,
    }
    if signatures is not None:
        np.save(out / schema.SIGNATURES, signatures)
        contents["signatures_sha256"] = file_sha256(out / schema.SIGNATURES)
    if len(kept.columns):
        checksum = kept_file.write(out, rows["image_name"], kept.loc[rows.index])
        contents |= {"kept": list(kept), "kept_sha256": checksum}
    manifest = schema.Manifest.model_validate({**description, **contents})
    write_json(out / schema.MANIFEST, manifest.model_dump())


def _shard_names(rows: pd.DataFrame) -> list[str]:
    """Cut each fold into shards. A patient goes whole into the shard in which their first image falls."""
    start_in_fold = rows.groupby("fold")["length"].cumsum() - rows["length"]
    start_of_patient = start_in_fold.groupby(rows["patient_id"]).transform("first")
    return list(map(schema.shard_name, rows["fold"], start_of_patient // _SHARD_BYTES))


def _patients(rows: pd.DataFrame, work: Path) -> Iterator[Patient]:
    """Read back the staged bytes, one patient at a time."""

    def read(piece: str, offset: int, length: int) -> bytes:
        return read_span(work / piece, offset, length) if piece else b""

    for _, group in groupby(rows.itertuples(), attrgetter("patient_id")):
        own = list(group)
        yield Patient(
            rows=own,
            contents=[read(row.piece, row.offset, row.length) for row in own],
            masks=[read(row.mask_piece, row.mask_offset, row.mask_length) for row in own],
        )


def _write_shard(path: Path, patients: Iterable[Patient]) -> tuple[list[int], list[int]]:
    """Write an Example for each patient. Return the offsets in the file of all contents, and of all masks."""
    offsets: list[int] = []
    mask_offsets: list[int] = []
    with path.open("wb") as shard:
        for patient in patients:
            payload = _example(patient)
            start = shard.tell() + example.RECORD_HEAD
            places = _find_in_turn([*patient.contents, *patient.masks], payload, start)
            offsets += places[: len(patient.contents)]
            mask_offsets += places[len(patient.contents) :]
            shard.writelines(example.framed(payload))
    return offsets, mask_offsets


def _find_in_turn(files: Sequence[bytes], payload: bytes, start: int) -> list[int]:
    """The offset of each file, in a shard where `payload` begins at `start`. An empty file gets 0."""
    offsets = []
    cursor = 0
    for file in files:
        cursor = payload.index(file, cursor)
        offsets.append(start + cursor if file else 0)
        cursor += len(file)
    return offsets


def _example(patient: Patient) -> bytes:
    rows = patient.rows
    patient_id = rows[0].patient_id
    if sum(map(len, patient.contents)) > limits.PATIENT_BYTES:
        raise InputError(f"Patient {patient_id!r} has over 2 GB of resized images. Use a smaller --size.")
    features: dict[str, tuple[str, Iterable[Any]]] = {"patient_id": ("bytes_list", [patient_id.encode()])}
    features["features" if rows[0].features_hash else "image"] = "bytes_list", patient.contents
    if any(patient.masks):
        features["mask"] = "bytes_list", patient.masks
    features["target"] = "int64_list", [row.target for row in rows]
    features["age"] = "float_list", [row.age for row in rows]
    for name in "image_name", "diagnosis", "lesion_id", "sex", "site":
        features[name] = "bytes_list", [getattr(row, name).encode() for row in rows]
    return example.serialise(features)
