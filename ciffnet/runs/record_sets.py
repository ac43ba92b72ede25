"""What a run remembers of a record set, and the check that other records are compatible with it."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from ciffnet.data import input_columns
from ciffnet.data.input_columns import InputColumn
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.images.pixels import Geometry
from tfrecords_tools.labels import Positive
from tfrecords_tools.records import Records
from tfrecords_tools.records.flow import Step
from tfrecords_tools.records.migrations import require_sound_folds
from tfrecords_tools.records.schema import what_records_hold
from tfrecords_tools.tables.columns import column_key


class RecordsInfo(BaseModel):
    """What a run knows of a record set, so that it can score and export without it."""

    places: list[str]  # relative to the run, and absolute: either folder may move
    fingerprint: str
    size: int
    geometry: Geometry
    positive: Positive
    folds: int
    images: int | None = None
    features: int = 0
    feature_names: list[str] = []  # in the order in which the run takes them
    details_fingerprint: str = ""
    inputs_fingerprint: str = ""  # of the columns that the run takes, if any
    kept: list[str] = []  # the headings of the kept columns, of which a run on these records has a copy
    kept_sha256: str = ""
    # These tell where the records came from. No comparison of runs looks at them.
    format_version: int = 0  # Runs have stored it since version 4.
    index_sha256: str = ""
    tables: dict[str, str] = {}
    flow: list[Step] = []

    @classmethod
    def of(cls, records: Records, run: Path, inputs: Sequence[InputColumn] = ()) -> "RecordsInfo":
        copied = records.manifest.model_dump(include=set(cls.model_fields))
        return cls(
            places=_places(records.path, run),
            fingerprint=records.fingerprint,
            details_fingerprint=records.details_fingerprint,
            inputs_fingerprint=input_columns.fingerprint(records, inputs),
            **copied,
        )

    def moved(self, origin: Path, run: Path) -> "RecordsInfo":
        """Describe the same records for the run in `run`, given that this describes them for `origin`."""
        place = next((origin / one for one in self.places if (origin / one).is_dir()), Path(self.places[-1]))
        return self.model_copy(update={"places": _places(place, run)})

    def conformed(self, other: Records, called: str = "") -> Records:
        """Return other records as a run on these takes them, with their features in its order.

        Images that were cropped or labelled by another rule, and other features, are refused.
        """
        called, theirs = called or str(other.path), other.manifest
        by_name = self.feature_names and theirs.feature_names
        held = [what_records_hold(one.size, one.features) for one in (theirs, self)]
        if held[0] != held[1] and not by_name:
            raise InputError(f"The run's records hold {held[1]}, but {called} has {held[0]}.")
        self._check_rules(other)
        ordered = other.with_features(self.feature_names, called)
        if by_name and theirs.features > self.features:
            taken = set(map(column_key, self.feature_names))
            spare = listing(name for name in theirs.feature_names if column_key(name) not in taken)
            warn(f"the run has no use for these features of {called}: {spare}.")
        elif self.feature_names and not by_name:
            logger.info(
                f"{called} does not name its features, so they are taken as {listing(self.feature_names)}."
            )
        elif theirs.feature_names and not by_name:
            logger.info(
                f"The run does not know its features' names, so those of {called} are taken in their order: "
                f"{listing(theirs.feature_names)}."
            )
        return ordered

    def _check_rules(self, other: Records) -> None:
        for key in ("geometry", "positive") if other.labelled else ("geometry",):
            ours, theirs = getattr(self, key), getattr(other.manifest, key)
            if ours != theirs:
                raise InputError(
                    f"{other.path} was prepared with --{key} {theirs}, and the run's records with "
                    f"--{key} {ours}. Prepare them alike."
                )


def labelled_records(main: Records, extras: Sequence[Path]) -> tuple[Records, list[Records]]:
    """Open the `--extra` records, and refuse any set that a new run could not train on."""
    more = [Records(extra) for extra in extras]
    for one in (main, *more):
        if not one.labelled:
            raise InputError(f"{one.path} has no labels to train on. Its table needs a target column.")
    require_sound_folds(main)
    known = RecordsInfo.of(main, main.path)
    more = [known.conformed(one) for one in more]
    if (
        not known.feature_names
        and len({tuple(Records(one).manifest.feature_names) for one in extras} - {()}) > 1
    ):
        raise InputError(
            f"{main.path} does not name its features, and those of --extra differ in their names or order. "
            "Prepare it from a file with names."
        )
    if len({one.fingerprint for one in more}) < len(more):
        raise InputError("Two of --extra are the same records. Give each once, with --set extra_weights=...")
    return main, more


def _places(records: Path, run: Path) -> list[str]:
    place = records.resolve()
    try:
        return [os.path.relpath(place, run.resolve()), str(place)]
    except ValueError:  # On Windows, no relative path leads from one drive to another.
        return [str(place)] * 2
