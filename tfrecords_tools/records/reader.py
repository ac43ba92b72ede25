"""Reading a prepared record set, image by image and without TensorFlow."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import ValidationError

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import file_sha256, read_span, read_versioned
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.images import pixels
from tfrecords_tools.links import signatures
from tfrecords_tools.links.groups import HASHES, sharing
from tfrecords_tools.links.overlap import ID_COLUMNS, Identities
from tfrecords_tools.records import kept_file, schema
from tfrecords_tools.tables.cells import as_numbers, measurements, require_numbers
from tfrecords_tools.tables.columns import column_key
from tfrecords_tools.tables.output import from_csv


class Records:
    """A folder that `prepare` wrote.

    Attributes:
        manifest: Its size, geometry, positive class, counts and checksums.
        rows: One row per image, sorted by patient and name so that the table's order changes nothing.
            `row` is the place in the table; `patient`, `lesion` and `group` number what belongs together.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.called = str(path)  # in messages about its cells
        self.manifest = self._read_manifest()
        rows = self._read_index()
        self._shards = [] if self.manifest.is_table_only else rows["shard"].unique()
        for name in self._shards:
            self._check_shard_size(name)
        self.rows: pd.DataFrame = rows.assign(patient=pd.factorize(rows["patient_id"])[0])
        self._hash = "features_hash" if self.manifest.features else "jpeg_hash"
        self._spans = list(rows[["shard", "offset", "length", self._hash]].itertuples(index=False))
        self._masks = rows[["shard", "mask_offset", "mask_length", "mask_hash"]].to_numpy()
        self._stored_columns = np.arange(self.manifest.features)  # where each of `vectors`' columns lies
        self._typed: dict[str, pd.Series] = {}

    def _read_manifest(self) -> schema.Manifest:
        content = read_versioned(self.path / schema.MANIFEST, "records", schema.FORMAT_VERSION)
        try:
            return schema.Manifest(**content)
        except ValidationError as error:
            raise self._damaged(schema.MANIFEST, f"has a bad {error.errors()[0]['loc'][0]}") from None

    def _read_index(self) -> pd.DataFrame:
        index = self._checked(schema.INDEX, self.manifest.index_sha256)
        rows = from_csv(index, schema.INDEX_TEXTS).rename_axis("row").reset_index()
        absent = {name: blank for name, blank in schema.LATER_COLUMNS.items() if name not in rows}
        rows = rows.assign(**absent).sort_values(["patient_id", "image_name"], ignore_index=True)
        if self.manifest.format_version < 4:  # Their runs rest on the links that those versions knew.
            rows["lesion"] = sharing([rows[name] for name in ("lesion_id", *HASHES)])
            rows["group"] = sharing(
                [rows[name] for name in ("patient_id", "lesion", "copy_hash") if name in rows]
            )
        # Images that `prepare` left out may have left gaps in the numbers.
        return rows.assign(**{name: pd.factorize(rows[name])[0] for name in ("lesion", "group")})

    def _check_shard_size(self, name: str) -> None:
        shard = self.path / name
        expected = self.manifest.shards.get(name)
        is_plain_name = shard.name == name  # A name with folders could lead out of the record set.
        if not (expected and is_plain_name and shard.is_file()):
            raise self._damaged(name, "is missing")
        if shard.stat().st_size != expected.bytes:
            raise self._damaged(name, f"has {shard.stat().st_size} bytes, not {expected.bytes}")

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labelled(self) -> bool:
        return bool(self.manifest.label_source)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for record sets with the same images, patients, labels and folds, wherever they lie."""
        content = self.rows[["image_name", "patient_id", "fold", "target", "lesion", self._hash]]
        return schema.content_hash(content.to_csv(index=False, lineterminator="\n").encode())

    @cached_property
    def details_fingerprint(self) -> str:
        """A digest of the columns that only some models read, which `fingerprint` leaves out."""
        content = self.rows[["sex", "age", "site", "diagnosis", "mask_hash"]]
        return schema.content_hash(content.to_csv(index=False, lineterminator="\n").encode())

    @cached_property
    def kept(self) -> pd.DataFrame:
        """The text of the columns that `--keep` stored, row for row with `rows`."""
        return self.kept_columns(self.manifest.kept)

    def kept_columns(self, wanted: Sequence[str]) -> pd.DataFrame:
        """Some columns of `kept`. The text of them all can take a gigabyte, so this holds on to none."""
        manifest = self.manifest
        return kept_file.read(self.path, manifest.kept, manifest.kept_sha256, self.rows["image_name"], wanted)

    def typed(self, kinds: Mapping[str, Literal["numbers", "words"] | None]) -> pd.DataFrame:
        """Kept columns as floats, or as categorical text. With None, a column's own cells decide which.

        These forms are small, so each is read once.
        """
        unread = [name for name, kind in kinds.items() if not _is_of_kind(self._typed.get(name), kind)]
        cells, where = self.kept_columns(unread), self.called
        for name in unread:
            numbers = None
            if kinds[name] != "words":
                numbers = (require_numbers if kinds[name] else as_numbers)(cells[name], where, cells)
            self._typed[name] = cells[name].astype("category") if numbers is None else numbers
        return pd.DataFrame({name: self._typed[name] for name in kinds}, self.rows.index)

    def jpeg(self, position: int) -> bytes:
        """The JPEG of `rows.iloc[position]`, checked against its checksum."""
        if not self.manifest.size:
            held = "features" if self.manifest.features else "only a table's columns"
            raise InputError(f"{self.path} holds {held}, and this needs images.")
        return self._read(position, *self._spans[position])

    def mask(self, position: int) -> bytes:
        """A PNG that is 255 in the lesion, or no bytes if the image has no mask."""
        shard, offset, length, expected = self._masks[position]
        return self._read(position, shard, offset, length, expected) if expected else b""

    @cached_property
    def vectors(self) -> np.ndarray:
        """The features of all `rows`."""
        vectors = np.empty((len(self), self.manifest.features), np.float32)
        for position, vector in enumerate(vectors):
            stored = np.frombuffer(self._read(position, *self._spans[position]), schema.FEATURE_TYPE)
            vector[:] = stored[self._stored_columns]
        return vectors

    def identities(self, columns: Sequence[str] = ()) -> Identities:
        """Gather the ids and content by which these images can be recognised.

        Args:
            columns: In records of a table alone, the keys of the kept columns to compare. By default all.

        Returns:
            Row for row with `rows`, their ids, and their signatures, features or measurements.
        """
        rows, manifest = self.rows[list(ID_COLUMNS)], self.manifest
        if manifest.size:
            return Identities(rows, self._signatures)
        if manifest.features:
            return Identities(rows, numbers=pd.DataFrame(self.vectors, copy=False).rename(columns=str))
        wanted = [name for name in manifest.kept if not columns or column_key(name) in columns]
        return Identities(rows, numbers=measurements(self.kept_columns(wanted), manifest.kept_roles))

    @cached_property
    def _signatures(self) -> np.ndarray:
        if self.manifest.signatures_sha256:
            return np.asarray(np.load(self._checked(schema.SIGNATURES, self.manifest.signatures_sha256)))
        parts = []  # Before version 4, records stored none.
        with progress("Looking for copies", len(self)) as advance:
            for rows in np.array_split(range(len(self)), len(self) // 256 + 1):
                squares = (pixels.square(self.jpeg(row), 2 * signatures.SIDE, "squash") for row in rows)
                parts.append(signatures.describe(np.array(list(map(signatures.thumbnail, squares)))))
                advance(len(rows))
        return np.concatenate(parts)

    @property
    def is_reordered(self) -> bool:
        """Whether `vectors` has other columns than those that are stored, in their order."""
        return bool((self._stored_columns != np.arange(len(self._stored_columns))).any())

    def with_features(self, names: Sequence[str], called: str = "") -> "Records":
        """These records as a run with features of those `names` takes them. Messages say `called`.

        Where both have names, the vectors are those columns in that order. Otherwise they stay as they are,
        and are known by the run's names, if any.
        """
        own = self.manifest.feature_names
        if own == list(names):
            return self
        columns = self._stored_columns
        if own and names:
            places = pd.Index(map(column_key, own)).get_indexer(list(map(column_key, names)))
            if (places < 0).any():
                raise InputError(
                    f"{called or self.path} lacks these features of the run: "
                    f"{listing(np.array(names)[places < 0])}. It has {listing(own)}. Give its columns the "
                    "names that they had in training."
                )
            columns = columns[places]
        view = copy.copy(self)
        vars(view).pop("vectors", None)
        view._stored_columns = columns
        view.manifest = self.manifest.model_copy(
            update={"feature_names": list(names), "features": len(columns)}
        )
        return view

    def _read(self, position: int, shard: str, offset: int, length: int, expected: str) -> bytes:
        data = read_span(self.path / shard, offset, length)
        if schema.content_hash(data) != expected:
            raise self._damaged(shard, f"fails its checksum at {self.rows['image_name'].iloc[position]}")
        return data

    def verify(self) -> None:
        """Check every shard in full, so that damage shows before long work starts."""
        for name in self._shards:
            self._checked(name, self.manifest.shards[name].sha256)
        if self.manifest.signatures_sha256:
            self._checked(schema.SIGNATURES, self.manifest.signatures_sha256)
        if self.manifest.kept:
            kept_file.verify(self.path, self.manifest.kept_sha256)

    def _checked(self, name: str, sha256: str) -> Path:
        if not (self.path / name).is_file():
            raise self._damaged(name, "is missing")
        if file_sha256(self.path / name) != sha256:
            raise self._damaged(name, "fails its checksum")
        return self.path / name

    def in_table_order(self) -> np.ndarray:
        """The positions in `rows`, in the order of the user's table."""
        return np.argsort(self.rows["row"].to_numpy())

    def _damaged(self, name: str, fault: str) -> InputError:
        return InputError(
            f"The records in {self.path} are damaged: {name} {fault}. Copy or prepare them again."
        )


def _is_of_kind(cells: pd.Series | None, kind: str | None) -> bool:
    return cells is not None and kind in (None, "numbers" if cells.dtype.kind == "f" else "words")
