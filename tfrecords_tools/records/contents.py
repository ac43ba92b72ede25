"""What a record set holds for each row of its table: an image with any mask, a feature vector, or nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from tfrecords_tools import features
from tfrecords_tools.images import masks, sources, staging
from tfrecords_tools.images.pixels import Geometry
from tfrecords_tools.images.sources import ImageFile
from tfrecords_tools.links.overlap import Identities
from tfrecords_tools.records import schema
from tfrecords_tools.tables.cells import measurements
from tfrecords_tools.tables.table import Table


@dataclass(frozen=True)
class ImageContent:
    files: Sequence[ImageFile]
    size: int
    geometry: Geometry
    mask_files: Sequence[ImageFile] | None = None
    flag: ClassVar[str] = "--images"

    def settings(self) -> dict[str, Any]:
        """The manifest's fields that describe this content."""
        return {"size": self.size, "geometry": self.geometry}

    def find(self, names: Sequence[str]) -> list[ImageFile | None]:
        """The file of each name, or None."""
        return sources.match(names, self.files)

    def find_masks(self, rows: pd.DataFrame) -> list[ImageFile | None] | None:
        """The mask of each row's `file`, or None if no masks were given."""
        if self.mask_files is None:
            return None
        return masks.match(rows["image_name"].tolist(), rows["file"].tolist(), self.mask_files)

    def stage(self, rows: pd.DataFrame, work: Path) -> pd.DataFrame:
        """Resize each row's `file` and `mask` into the folder `work`, and add where they lie."""
        staged = staging.stage(rows["file"].tolist(), self.size, self.geometry, work)
        rows = _with_places(rows, staged, "jpeg_hash")
        if self.mask_files is not None:
            self._stage_masks(rows, work)
        return rows

    def identities(self, rows: pd.DataFrame, work: Path) -> Identities:
        """What copies are found by, for all the rows that `stage` gave and that have no fault."""
        readable = rows["source_hash"] != ""  # A row whose mask has a fault has a signature too.
        found = staging.signatures_of(rows["piece"][readable], work)
        return Identities(rows[rows["fault"] == ""], found[rows["fault"][readable] == ""])

    def _stage_masks(self, rows: pd.DataFrame, work: Path) -> None:
        """Fill in the masks of the images that could be read. A mask's fault becomes its row's."""
        masked = rows[rows["mask"].notna() & (rows["fault"] == "")]
        if masked.empty:
            return
        staged = masks.stage(masked["mask"].tolist(), masked["file"].tolist(), self.size, self.geometry, work)
        rows.loc[masked.index, "mask_piece"] = [one.piece for one in staged]
        rows.loc[masked.index, "mask_offset"] = [one.offset for one in staged]
        rows.loc[masked.index, "mask_length"] = [one.length for one in staged]
        rows.loc[masked.index, "mask_hash"] = [one.stored_hash for one in staged]
        rows.loc[masked.index, "fault"] = [one.fault for one in staged]


@dataclass(frozen=True)
class FeatureContent:
    files: Sequence[ImageFile]
    dimensions: int
    names: Sequence[str] = ()
    flag: ClassVar[str] = "--features"

    def settings(self) -> dict[str, Any]:
        """The manifest's fields that describe this content. It always has a size and a geometry."""
        settings = {"size": 0, "geometry": "crop", "features": self.dimensions}
        return settings | {"feature_names": list(self.names)} if self.names else settings

    def find(self, names: Sequence[str]) -> list[ImageFile | None]:
        return features.match(names, self.files)

    def find_masks(self, rows: pd.DataFrame) -> list[ImageFile | None] | None:
        return None

    def stage(self, rows: pd.DataFrame, work: Path) -> pd.DataFrame:
        """Check and copy each row's `file` into the folder `work`, and add where it lies."""
        check = partial(features.checked, names=self.names)
        staged = staging.stage_with(check, (), rows["file"].tolist(), work, "Checking")
        return _with_places(rows, staged, "features_hash")

    def identities(self, rows: pd.DataFrame, work: Path) -> Identities:
        sound = rows[rows["fault"] == ""]
        vectors = np.array([np.frombuffer(file.read(), schema.FEATURE_TYPE) for file in sound["file"]])
        return Identities(sound, numbers=pd.DataFrame(vectors, copy=False))


@dataclass(frozen=True)
class NoContent:
    """For records of a table alone. Every row has the same empty file, and nothing is staged."""

    table: Table
    files: Sequence[ImageFile] = ()
    flag: ClassVar[str] = "--table"

    def settings(self) -> dict[str, Any]:
        return {"size": 0, "geometry": "crop"}

    def find(self, names: Sequence[str]) -> list[ImageFile | None]:
        return [ImageFile(PurePosixPath(), 0, 0, bytes)] * len(names)

    def find_masks(self, rows: pd.DataFrame) -> list[ImageFile | None] | None:
        return None

    def stage(self, rows: pd.DataFrame, work: Path) -> pd.DataFrame:
        return _with_places(rows, [staging.Staged("", 0, 0, "", "", "")] * len(rows), "jpeg_hash")

    def identities(self, rows: pd.DataFrame, work: Path) -> Identities:
        return Identities(rows, numbers=measurements(self.table.kept, self.table.kept_roles).loc[rows.index])


Content = ImageContent | FeatureContent | NoContent


def _with_places(rows: pd.DataFrame, staged: Sequence[staging.Staged], hash_column: str) -> pd.DataFrame:
    """Add the fields of `staged`, with its hash as `hash_column`. The other hash and the masks are blank."""
    rows = rows.join(pd.DataFrame(staged, index=rows.index, columns=staging.Staged._fields))
    rows = rows.assign(jpeg_hash="", features_hash="", mask_piece="", **schema.NO_MASK)
    rows[hash_column] = rows.pop("stored_hash")
    return rows
