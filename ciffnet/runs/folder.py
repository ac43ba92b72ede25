"""The run folder. docs/reference.md describes it; no other module knows its paths."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, ValidationError

from ciffnet import __version__
from ciffnet.config import Config
from ciffnet.data.input_columns import InputColumn, cells_of
from ciffnet.data.profile import ColumnProfile, Profile
from ciffnet.runs import migrations, weights
from ciffnet.runs.record_sets import RecordsInfo
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, atomic_write, read_versioned, write_json, write_text
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.records import Records, kept_file
from tfrecords_tools.records.schema import content_hash
from tfrecords_tools.tables.output import from_csv, to_csv

FORMAT_VERSION = 4
DESCRIPTION = "run.json"
_CONTROL = "no-context"
_PROFILE = "profile.json"
# In a phase's folder:
WEIGHTS = "weights.npz"
HISTORY = "history.csv"
CURVES = "curves.png"
PREDICTIONS = "predictions.csv"
ATTENTION = "attention.npz"
CROSS_FITTED = "cross-fitted.npz"
IMAGE_PROFILE = "pictures.npz"
SUMMARY = "summary.json"


class Description(BaseModel):
    format_version: int = FORMAT_VERSION
    ciffnet_version: str = __version__
    config: Config
    records: RecordsInfo
    extras: list[RecordsInfo] = []
    inputs: list[InputColumn] = []  # how the columns of the setting `inputs` are encoded
    init_from: str | None = None
    fine_tunes: str | None = None
    ancestors: list[RecordsInfo] = []  # what the runs that it fine-tunes were trained on
    changes: list[dict[str, Any]] = []
    withheld: float = 0.0  # the share of patients that a run of format 3 or earlier keeps from phase 1


class Start(BaseModel):
    """The model of another run that a fold was fine-tuned from."""

    fold: int
    phase: int
    weights_digest: str


class Run:
    """A folder that `train` wrote. Opening it runs no code from it and imports no engine."""

    def __init__(self, path: str | os.PathLike[str], description: Description | None = None) -> None:
        self.path = Path(path)
        try:
            self.description = description or Description(
                **migrations.description(read_versioned(self.path / DESCRIPTION, "run", FORMAT_VERSION))
            )
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"{self.path / DESCRIPTION} is damaged: it has a bad {where}.") from None
        self.config = self.description.config
        self.folds = range(self.description.records.folds)
        self.phases = range(1, len(self.config.epochs) + 1)
        self.backbone_spec = self.path / "backbone.json"
        self.backbone_weights = self.path / "backbone.npz"
        self.calibration = self.path / "calibration.json"
        self.oof = self.path / "oof.csv"
        self.control = self.path / _CONTROL
        self.tensorboard = self.path / "tensorboard"
        self.baselines = self.path / "baselines"
        owner = self.path.parent if self.path.name == _CONTROL else self.path  # a control shares its run's
        self.cache = Path(self.config.cache_dir) if self.config.cache_dir else owner / "cache"
        self._links = owner / "links"

    def save(self, records: Records) -> None:
        """Write the run's description, with all that it needs to know of its records when they are gone."""
        columns = ["image_name", "patient_id", "fold", "target", "sex", "age", "site", "group"]
        write_text(self.path / "images.csv", to_csv(records.rows[columns]))
        if records.manifest.kept:
            with atomic_write(self.path / kept_file.NAME) as draft:
                shutil.copyfile(kept_file.verify(records.path, records.manifest.kept_sha256), draft)
        write_json(self.path / _PROFILE, profile_of(records, self.description.inputs).model_dump())
        write_json(self.path / DESCRIPTION, self.description.model_dump())

    @cached_property
    def profile(self) -> Profile | None:
        """What its records were like, if its version stored that."""
        path = self.path / _PROFILE
        if not migrations.has_profile(self.description.format_version):
            return None
        try:
            return Profile.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            raise _damaged(path, "it is missing or was cut short") from None

    @cached_property
    def images(self) -> pd.DataFrame:
        """The records' labels, folds and metadata, in the order of `Records.rows`."""
        path = self.path / "images.csv"
        rows = _read_whole(path, ["image_name", "patient_id", "sex", "site"])
        if not (len(rows) == self.description.records.images or migrations.has_all_patients(self, rows)):
            raise _damaged(path, "it lacks some of the run's images")
        return rows if "group" in rows else migrations.with_group_column(self, rows)

    @cached_property
    def kept(self) -> pd.DataFrame:
        """The text of the records' kept columns, row for row with `images`."""
        return self.kept_columns(self.description.records.kept)

    def kept_columns(self, wanted: Sequence[str]) -> pd.DataFrame:
        """Some columns of `kept`, without the time and memory that the others take."""
        known = self.description.records
        return kept_file.read(self.path, known.kept, known.kept_sha256, self.images["image_name"], wanted)

    def find(
        self, known: RecordsInfo, given: str | os.PathLike[str] | None = None, flag: str = "--records"
    ) -> Records:
        """Open the records that `known` describes, at the `given` place or where they were last seen."""
        places = [Path(given)] if given else [self.path / place for place in known.places]
        for place in places:
            if given or place.is_dir():
                records = Records(place)
                if records.fingerprint == known.fingerprint:
                    return records.with_features(known.feature_names)
                if given:
                    raise InputError(
                        f"{flag} {place} has other images, labels or folds than {known.places[-1]}, on which "
                        f"{self.path} was trained. Use those records, or start a new --run."
                    )
        raise InputError(f"The records of {self.path} are no longer in {known.places[-1]}. Give {flag}.")

    def identities(self, known: RecordsInfo) -> Path:
        """The file by which the run recognises the images of one of its record sets."""
        named_by = known.fingerprint, known.inputs_fingerprint, known.feature_names
        return self._links / f"{content_hash(repr(named_by).encode())}.npz"

    def fold(self, fold: int) -> Path:
        return self.path / f"fold{fold}"

    def phase(self, fold: int, phase: int) -> Path:
        return self.fold(fold) / f"phase{phase}"

    def checkpoint(self, fold: int, phase: int) -> Path:
        return self.fold(fold) / f"phase{phase}-checkpoint.npz"

    def start(self, fold: int) -> Path:
        """The file of `starting_weights`."""
        return self.fold(fold) / "start.npz"

    def split(self, fold: int) -> Path:
        return self.fold(fold) / "split.csv"

    def uses_of_patients(self, fold: int) -> pd.Series:
        """By each patient's id, whether the fold trained on them, validated on them or held them out."""
        return _read_whole(self.split(fold)).set_index("patient_id")["use"]

    def summary(self, fold: int, phase: int) -> dict[str, Any] | None:
        """What a finished phase recorded, or None if it has not finished."""
        path = self.phase(fold, phase) / SUMMARY
        try:
            return migrations.summary(json.loads(path.read_bytes()), path.parent) if path.exists() else None
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def phase_weights(self, fold: int, phase: int) -> weights.Arrays:
        """What a finished phase trained. A file that is not the one that its summary describes is refused."""
        path = self.phase(fold, phase) / WEIGHTS
        arrays = weights.load(path)
        if weights.digest(arrays) != (self.summary(fold, phase) or {}).get("weights_digest"):
            raise _damaged(path, f"it has other weights than the {SUMMARY} beside it describes")
        return migrations.with_current_names(arrays, self.config.architecture)

    def weights_after(self, fold: int, last_phase: int) -> weights.Arrays:
        """Each layer's weights, as the last of the phases up to this one that trained it left them."""
        arrays: weights.Arrays = {}
        for phase in range(1, last_phase + 1):
            later = self.phase_weights(fold, phase)
            replaced = set(map(weights.layer_of, later))
            arrays = {
                key: one for key, one in arrays.items() if weights.layer_of(key) not in replaced
            } | later
        return arrays

    def starting_weights(self, fold: int) -> weights.Arrays:
        """In a run that fine-tunes another, the weights that a fold took from it."""
        return migrations.with_current_names(weights.load(self.start(fold)), self.config.architecture)

    def started_from(self, fold: int) -> Start:
        """In a run that fine-tunes another, which of that run's models a fold took."""
        path = self.start(fold).with_suffix(".json")
        if not path.exists():
            return Start(**migrations.start_of(self, existing(Path(self.description.fine_tunes or "")), fold))
        try:
            return Start.model_validate_json(path.read_bytes())
        except ValidationError:
            raise _damaged(path, "it was cut short") from None

    def scores(self, fold: int, phase: int) -> bool:
        """Whether a phase has finished with a model that scores lesions, which a segmenter alone does not."""
        return bool((summary := self.summary(fold, phase)) and summary.get("scores", True))

    def has_scores(self) -> bool:
        return any(self.scores(fold, self.last_phase(fold)) for fold in self.folds)

    def last_phase(self, fold: int) -> int:
        """The last finished phase, or 0."""
        last = max((phase for phase in self.phases if self.summary(fold, phase)), default=0)
        if gaps := [phase for phase in self.phases[:last] if not self.summary(fold, phase)]:
            raise InputError(
                f"{self.phase(fold, gaps[0])} is missing, and the later phases depend on it. Restore it, or "
                "run `train` again."
            )
        return last

    def trained(self, fold: int | str = "all", phase: int | None = None) -> dict[int, int]:
        """The phase to use of each chosen fold: `phase`, or else its last."""
        if phase is not None and phase not in self.phases:
            raise InputError(f"--phase must be one of {listing(self.phases)}, not {phase}.")
        last = {k: self.last_phase(k) for k in self.folds}
        chosen = {k: phase or last[k] for k in choose(fold, self.folds, "--fold") if last[k] >= (phase or 1)}
        if not chosen:
            have = listing(f"fold {k} up to phase {n}" for k, n in last.items() if n) or "nothing yet"
            raise InputError(f"{self.path} has not trained fold {fold} to phase {phase or 1}. It has {have}.")
        if not (scoring := {k: n for k, n in chosen.items() if self.scores(k, n)}):
            raise InputError(
                f"In {self.path}, {describe_choice(chosen)} only segments. A later phase gives scores."
            )
        return scoring

    def describe(self, chosen: Mapping[int, int]) -> list[dict[str, Any]]:
        """What identifies the models that `trained` chose."""
        return [
            {"fold": k, "phase": n, "weights_digest": (self.summary(k, n) or {})["weights_digest"]}
            for k, n in chosen.items()
        ]

    def uses_context(self, chosen: Mapping[int, int]) -> bool:
        """Whether any of the phases that `trained` chose judges a lesion beside its siblings."""
        return any(self._phase_uses_context(fold, phase) for fold, phase in chosen.items())

    def _phase_uses_context(self, fold: int, phase: int) -> bool:
        return bool((self.summary(fold, phase) or {})["uses_context"])

    def history(self, fold: int, phase: int | None = None) -> pd.DataFrame:
        """Return each epoch's losses, validation AUC and learning rate.

        Args:
            fold: The fold.
            phase: A finished phase. Without one, all the fold's finished phases follow each other, with a
                column `phase`, and their epochs are numbered through.

        Returns:
            A frame with a row for each epoch, from 1.
        """
        if phase is None:
            each = [self.history(fold, n).assign(phase=n) for n in self.phases[: self.last_phase(fold)]]
            whole = pd.concat([one for one in each if len(one)] or [pd.DataFrame()], ignore_index=True)
            return whole.assign(epoch=np.arange(len(whole)) + 1)
        path, summary = self.phase(fold, phase) / HISTORY, self.summary(fold, phase) or {}
        history = _read_whole(path, texts=())
        if len(history) != summary.get("epochs_trained"):
            raise _damaged(path, "it lacks some epochs")
        return history.replace("", float("nan")).apply(pd.to_numeric)

    def read_predictions(self, path: Path, folds: Sequence[int]) -> pd.DataFrame:
        """A stored file of scores, which must have just these folds' labelled images, with their groups."""
        found, images = _read_whole(path), self.images
        expected = images[images["fold"].isin(folds) & (images["target"] != UNLABELLED)]
        if not {"image_name", "label", "target"} <= set(found) or found["target"].dtype.kind not in "fi":
            raise _damaged(path, "a column is missing, or a score is not a number")
        if sorted(found[["image_name", "label"]].to_numpy().tolist()) != sorted(
            expected[["image_name", "target"]].to_numpy().tolist()
        ):
            raise _damaged(
                path, f"its {len(found)} images and labels are not the {len(expected)} that images.csv lists"
            )
        return found.assign(group=found["image_name"].map(expected.set_index("image_name")["group"]))

    def predictions(self, phase: int) -> pd.DataFrame:
        """The out-of-fold predictions of the folds that have finished `phase`. `target` is the score."""
        return self.out_of_fold({fold: phase for fold in self.folds if self.scores(fold, phase)})

    def out_of_fold(self, chosen: Mapping[int, int]) -> pd.DataFrame:
        """The held-out predictions of the chosen phase of each fold."""
        done = [self.read_predictions(self.phase(k, n) / PREDICTIONS, [k]) for k, n in chosen.items()]
        return pd.concat(done, ignore_index=True) if done else pd.DataFrame()

    def set_aside(self, fold: int, first_phase: int) -> None:
        """Move a phase that is being replaced, and the later ones that depend on it, out of the way."""
        stale = [self.phase(fold, first_phase)]
        for later in self.phases[first_phase:]:
            stale += [self.phase(fold, later), self.checkpoint(fold, later)]
        superseded = self.fold(fold) / "superseded" / str(len(list(self.fold(fold).glob("superseded/*"))))
        for path in reversed(stale):
            if path.exists():
                superseded.mkdir(parents=True, exist_ok=True)
                path.rename(superseded / path.name)


def profile_of(records: Records, inputs: Sequence[InputColumn] = ()) -> Profile:
    profile = Profile.of(records.rows, records.vectors if records.manifest.features else None)
    cells = cells_of(records, inputs)
    profile.inputs = {one.name: ColumnProfile.of(cells[one.name], one) for one in inputs}
    return profile


def _damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} is damaged: {fault}. Copy the run again, or repeat the command that wrote it.")


def _read_whole(path: Path, texts: Sequence[str] = ("image_name", "patient_id")) -> pd.DataFrame:
    """Each CSV of a run ends with a line break, so one without it was cut short."""
    if not path.is_file() or not path.read_bytes().endswith(b"\n"):
        raise _damaged(path, "it is missing or was cut short")
    try:
        return from_csv(path, texts)
    except ValueError as error:
        raise _damaged(path, str(error).strip()) from None


def lock_path(run: Path, name: str) -> Path:
    return run / ".locks" / name


def has_profile(run: Path) -> bool:
    return (run / _PROFILE).exists()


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
    phrases = []
    for phase in dict.fromkeys(chosen.values()):
        folds = [fold for fold in chosen if chosen[fold] == phase]
        phrases.append(f"phase {phase} of {'folds' if len(folds) > 1 else 'fold'} {listing(folds)}")
    return " and ".join(phrases)


def existing(path: Path) -> Run | None:
    """Open the run in a folder, if it holds one."""
    return Run(path) if (path / DESCRIPTION).exists() else None


def own_records(run: Run, records: PathLike | None, extras: Sequence[Path]) -> tuple[Records, list[Records]]:
    """Open a run's records and its `--extra`, at the given places or where they were last seen."""
    known = run.description
    if extras and len(extras) != len(known.extras):
        had = f"with {len(known.extras)}" if known.extras else "without"
        raise InputError(f"{run.path} was trained {had} --extra. Leave it out, or start a new --run.")
    given = zip_longest(known.extras, extras)
    return run.find(known.records, records), [run.find(*pair, "--extra") for pair in given]
