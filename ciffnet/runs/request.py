"""What a `train` command asks for: a run's folder, its records, its settings, and a run to start from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ciffnet.config import Config
from ciffnet.runs import folder
from ciffnet.runs.folder import Run
from ciffnet.runs.inputs import spelt_out
from ciffnet.runs.records_note import RecordsNote
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike
from tfrecords_tools.older_records import require_sound_folds
from tfrecords_tools.records import Records

DEFAULT_RECORDS = Path("records/train")


@dataclass(frozen=True)
class Request:
    """A command's flags, with its records and runs opened.

    Attributes:
        settings: Only those that the command gives.
        origin: The run of --init-from, whose first phase this one copies.
        parent: The run of --fine-tune, whose weights this one starts from.
    """

    path: Path
    records: Records
    extras: Sequence[Records]
    settings: Mapping[str, Any]
    origin: Run | None = None
    parent: Run | None = None

    def agrees_with(self, run: Run) -> bool:
        """Whether it goes on with a run that has no results yet. One that contradicts it starts anew."""
        asked = run.config.updated(self.settings)
        if "inputs" in self.settings:
            asked = spelt_out(asked, self.records)
        same = all(getattr(asked, key) == getattr(run.config, key) for key in Config.names(resumable=False))
        return same and self.records.fingerprint == run.description.records.fingerprint

    def fine_tuning(self, parent: Run | None) -> "Request":
        """This request from a parent's weights, which take the features in the parent's order."""
        if parent is None:
            return self
        known = parent.description.records
        records, *extras = (known.conformed(one) for one in (self.records, *self.extras))
        if any(one.is_reordered for one in extras) and not known.feature_names:
            raise InputError(
                f"{parent.path} does not know its features' names, so --records and --extra need them in one "
                "order: that of its own training."
            )
        return replace(self, records=records, extras=extras, parent=parent)


def existing(path: Path) -> Run | None:
    return Run(path) if (path / folder.DESCRIPTION).exists() else None


def open_request(
    path: Path,
    records: PathLike | None,
    extras: Sequence[Path],
    settings: Mapping[str, Any],
    origin: Run | None,
) -> Request:
    """Find the records to train on. A run that has results, or starts from another's, keeps to its own."""
    run = existing(path)
    bound_to = run if run and folder.has_results(path) else origin
    if bound_to:
        return Request(path, *own_records(bound_to, records, extras), settings, origin)
    main = run.find(run.description.records) if run and not records else Records(records or DEFAULT_RECORDS)
    if run and not extras and Request(path, main, [], settings).agrees_with(run):
        extras = [run.find(known, flag="--extra").path for known in run.description.extras]
    return Request(path, *labelled_records(main, extras), settings, origin)


def remembered_parent(request: Request, folds: Sequence[int]) -> Run | None:
    """The run that an existing one fine-tunes, if a command without --fine-tune still needs it."""
    run = existing(request.path)
    if request.origin or not (run and run.description.fine_tunes):
        return None
    if folder.has_results(request.path):
        needed = not all(run.start(fold).exists() for fold in folds)
    else:
        needed = request.agrees_with(run)
    return Run(run.description.fine_tunes) if needed else None


def own_records(run: Run, records: PathLike | None, extras: Sequence[Path]) -> tuple[Records, list[Records]]:
    """A run's records, at the given places or where they were last seen."""
    known = run.description
    if extras and len(extras) != len(known.extras):
        had = f"with {len(known.extras)}" if known.extras else "without"
        raise InputError(f"{run.path} was trained {had} --extra. Leave it out, or start a new --run.")
    given = zip_longest(known.extras, extras)
    return run.find(known.records, records), [run.find(*pair, "--extra") for pair in given]


def labelled_records(main: Records, extras: Sequence[Path]) -> tuple[Records, list[Records]]:
    more = [Records(extra) for extra in extras]
    for one in (main, *more):
        if not one.labelled:
            raise InputError(f"{one.path} has no labels to train on. Its table needs a target column.")
    require_sound_folds(main)
    known = RecordsNote.of(main, main.path)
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
