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

from ciffnet_support.atomic import read_versioned
from ciffnet_support.errors import InputError, listing
from tfrecords_tools import folds, kept_file, schema
from tfrecords_tools.delimited import column_key, from_csv
from tfrecords_tools.kept import as_numbers, require_numbers
from tfrecords_tools.sources import read_span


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
        self.rows: pd.DataFrame = rows.assign(
            patient=pd.factorize(rows["patient_id"])[0],
            lesion=folds.linked(rows, folds.SAME_LESION),
            group=folds.split_groups(rows),
        )
        self.rows["family"] = self.rows["group"]  # the name under which release 0.1 gave this column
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
        index = self.path / schema.INDEX
        if not index.is_file() or schema.file_sha256(index) != self.manifest.index_sha256:
            raise self._damaged(schema.INDEX, "is missing or fails its checksum")
        rows = from_csv(index, schema.INDEX_TEXTS).rename_axis("row").reset_index()
        absent = {name: blank for name, blank in schema.LATER_COLUMNS.items() if name not in rows}
        return rows.assign(**absent).sort_values(["patient_id", "image_name"], ignore_index=True)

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
            if schema.file_sha256(self.path / name) != self.manifest.shards[name].sha256:
                raise self._damaged(name, "fails its checksum")
        if self.manifest.kept:
            kept_file.verify(self.path, self.manifest.kept_sha256)

    def in_table_order(self) -> np.ndarray:
        """The positions in `rows`, in the order of the user's table."""
        return np.argsort(self.rows["row"].to_numpy())

    def _damaged(self, name: str, fault: str) -> InputError:
        return InputError(
            f"The records in {self.path} are damaged: {name} {fault}. Copy or prepare them again."
        )


def _is_of_kind(cells: pd.Series | None, kind: str | None) -> bool:
    return cells is not None and kind in (None, "numbers" if cells.dtype.kind == "f" else "words")
