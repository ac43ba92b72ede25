"""The run folder. docs/formats.md describes it; no other module knows its paths."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ValidationError

from ciffnet import __version__
from ciffnet.config import Config
from ciffnet_support.atomic import read_versioned, write_json, write_text
from ciffnet_support.errors import InputError, listing
from tfrecords_tools.delimited import from_csv, to_csv
from tfrecords_tools.labels import Positive
from tfrecords_tools.pixels import Geometry
from tfrecords_tools.records import Records

FORMAT_VERSION = 2
DESCRIPTION = "run.json"
_CONTROL = "no-context"
# In a phase's folder:
WEIGHTS = "weights.npz"
HISTORY = "history.csv"
CURVES = "curves.png"
PREDICTIONS = "predictions.csv"
ATTENTION = "attention.npz"
SUMMARY = "summary.json"


class RecordsNote(BaseModel):
    """What a run knows of a record set, so that it can score and export without it."""

    places: list[str]  # relative to the run, and absolute: either folder may move
    fingerprint: str
    size: int
    geometry: Geometry
    positive: Positive
    folds: int

    @classmethod
    def of(cls, records: Records, run: Path) -> "RecordsNote":
        place = records.path.resolve()
        kept = records.manifest.model_dump(include={"size", "geometry", "positive", "folds"})
        try:
            relative = os.path.relpath(place, run.resolve())
        except ValueError:  # On Windows, no relative path leads from one drive to another.
            relative = str(place)
        return cls(places=[relative, str(place)], fingerprint=records.fingerprint, **kept)

    def check_compatible(self, other: Records) -> None:
        """Refuse images that were cut, or labelled, by another rule."""
        for key in ("geometry", "positive") if other.labelled else ("geometry",):
            ours, theirs = getattr(self, key), getattr(other.manifest, key)
            if ours != theirs:
                raise InputError(
                    f"{other.path} was prepared with --{key} {theirs}, and the run's records with "
                    f"--{key} {ours}. Prepare them alike."
                )


class Description(BaseModel):
    format_version: int = FORMAT_VERSION
    ciffnet_version: str = __version__
    config: Config
    records: RecordsNote
    extra: RecordsNote | None = None
    init_from: str | None = None
    changes: list[dict[str, Any]] = []


class Run:
    """A folder that `train` wrote. Opening it runs no code from it and imports no TensorFlow."""

    def __init__(self, path: str | os.PathLike[str], description: Description | None = None) -> None:
        self.path = Path(path)
        try:
            self.description = description or Description(
                **read_versioned(self.path / DESCRIPTION, "run", FORMAT_VERSION)
            )
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"{self.path / DESCRIPTION} is damaged: it has a bad {where}.") from None
        self.config = self.description.config
        self.folds = range(self.description.records.folds)
        self.phases = range(1, len(self.config.epochs) + 1)
        self.backbone_spec = self.path / "backbone.json"
        self.backbone_weights = self.path / "backbone.npz"
        self.control = self.path / _CONTROL
        self.baselines = self.path / "baselines"
        owner = self.path.parent if self.path.name == _CONTROL else self.path  # a control shares its run's
        self.cache = Path(self.config.cache_dir) if self.config.cache_dir else owner / "cache"

    def save(self, records: Records) -> None:
        columns = ["image_name", "patient_id", "fold", "target", "sex", "age", "site"]
        write_text(self.path / "images.csv", to_csv(records.rows[columns]))
        write_json(self.path / DESCRIPTION, self.description.model_dump())

    @cached_property
    def images(self) -> pd.DataFrame:
        """The records' labels, folds and metadata, in the order of `Records.rows`."""
        return from_csv(self.path / "images.csv", ["image_name", "patient_id", "sex", "site"])

    def find(
        self, note: RecordsNote, given: str | os.PathLike[str] | None = None, flag: str = "--records"
    ) -> Records:
        """Open the records that `note` describes, at the `given` place or where they were last seen."""
        places = [Path(given)] if given else [self.path / place for place in note.places]
        for place in places:
            if given or place.is_dir():
                records = Records(place)
                if records.fingerprint == note.fingerprint:
                    return records
                if given:
                    raise InputError(
                        f"{flag} {place} has other images, labels or folds than {note.places[-1]}, on which "
                        f"{self.path} was trained. Use those records, or start a new --run."
                    )
        raise InputError(f"The records of {self.path} are no longer in {note.places[-1]}. Give {flag}.")

    def fold(self, fold: int) -> Path:
        return self.path / f"fold{fold}"

    def phase(self, fold: int, phase: int) -> Path:
        return self.fold(fold) / f"phase{phase}"

    def checkpoint(self, fold: int, phase: int) -> Path:
        return self.fold(fold) / f"phase{phase}-checkpoint.npz"

    def split(self, fold: int) -> Path:
        return self.fold(fold) / "split.csv"

    def summary(self, fold: int, phase: int) -> dict[str, Any] | None:
        """What a finished phase recorded, or None if it has not finished."""
        path = self.phase(fold, phase) / SUMMARY
        try:
            return json.loads(path.read_bytes()) if path.exists() else None
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def last_phase(self, fold: int) -> int:
        """The last finished phase, or 0."""
        return max((phase for phase in self.phases if self.summary(fold, phase)), default=0)

    def trained(self, fold: int | str = "all", phase: int | None = None) -> dict[int, int]:
        """The phase to use of each chosen fold: `phase`, or else its last."""
        if phase is not None and phase not in self.phases:
            raise InputError(f"--phase must be one of {listing(self.phases)}, not {phase}.")
        last = {k: self.last_phase(k) for k in self.folds}
        chosen = {k: phase or last[k] for k in choose(fold, self.folds, "--fold") if last[k] >= (phase or 1)}
        if not chosen:
            have = listing(f"fold {k} up to phase {n}" for k, n in last.items() if n) or "nothing yet"
            raise InputError(f"{self.path} has not trained fold {fold} to phase {phase or 1}. It has {have}.")
        return chosen

    def uses_context(self, chosen: Mapping[int, int]) -> bool:
        """Whether any of the phases that `trained` chose judges a lesion beside its siblings."""
        return any("masked" in from_csv(self.phase(k, n) / PREDICTIONS) for k, n in chosen.items())

    def history(self, fold: int, phase: int) -> pd.DataFrame:
        return pd.read_csv(self.phase(fold, phase) / HISTORY, float_precision="round_trip")

    def predictions(self, phase: int) -> pd.DataFrame:
        """The out-of-fold predictions of the folds that have finished `phase`. `target` is the score."""
        done = [from_csv(self.phase(k, phase) / PREDICTIONS) for k in self.folds if self.summary(k, phase)]
        return pd.concat(done, ignore_index=True) if done else pd.DataFrame()

    def set_aside(self, fold: int, first_phase: int) -> None:
        """Move a phase that is being replaced, and the later ones that rest on it, out of the way."""
        stale = [self.phase(fold, first_phase)]
        for later in self.phases[first_phase:]:
            stale += [self.phase(fold, later), self.checkpoint(fold, later)]
        shelf = self.fold(fold) / "superseded" / str(len(list(self.fold(fold).glob("superseded/*"))))
        for path in reversed(stale):
            if path.exists():
                shelf.mkdir(parents=True, exist_ok=True)
                path.rename(shelf / path.name)


def lock_path(run: Path, name: str) -> Path:
    return run / ".locks" / name


def has_results(run: Path) -> bool:
    return any(run.glob("fold*/phase*")) or (run / "baselines").exists()


def choose(value: int | str, among: range | tuple[int, ...], flag: str) -> list[int]:
    """Read a flag that is a number or `all`."""
    text = str(value).strip().lower()
    if text == "all":
        return list(among)
    if not text.isdecimal() or int(text) not in among:
        raise InputError(f"{flag} must be {listing(among)} or all, not {value}.")
    return [int(text)]


def out_of_fold(rows: pd.DataFrame, **scores: Any) -> pd.DataFrame:
    """Predictions in the run's format: a submission with the patient, fold and label beside it."""
    known = {"patient_id": rows["patient_id"], "fold": rows["fold"], "label": rows["target"]}
    return pd.DataFrame({"image_name": rows["image_name"], "target": scores.pop("target"), **known, **scores})


def describe_choice(chosen: Mapping[int, int]) -> str:
    """`Run.trained`'s answer in words, such as "phase 3 of folds 0, 1"."""
    by_phase = {phase: [k for k in chosen if chosen[k] == phase] for phase in chosen.values()}
    return " and ".join(f"phase {n} of fold{'s' * (len(ks) > 1)} {listing(ks)}" for n, ks in by_phase.items())
