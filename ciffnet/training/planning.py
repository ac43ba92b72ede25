"""Works out a run's description from a `train` command, and refuses one that contradicts an existing run.

Nothing here writes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ciffnet.checks import input_guard
from ciffnet.config import Config, check_backbone
from ciffnet.data.input_columns import InputColumn, columns_of
from ciffnet.runs import folder
from ciffnet.runs.folder import Description, Run, existing, own_records
from ciffnet.runs.record_sets import RecordsInfo, labelled_records
from ciffnet.training import fine_tuning
from ciffnet.training.phases import settings_of_phase_1
from ciffnet.training.settings import resolve_settings, with_inputs_listed
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike
from tfrecords_tools.records import Records

DEFAULT_RECORDS = Path("records/train")


@dataclass(frozen=True)
class Request:
    """A command's flags, with its records and runs opened.

    Attributes:
        settings: Only those that the command gives.
        origin: The run of --init-from, whose first phase this one copies.
        first_learning_rate: That of the user's optimiser, if it is to set the run's.
        parent: The run of --fine-tune, whose weights this one starts from.
    """

    path: Path
    records: Records
    extras: Sequence[Records]
    settings: Mapping[str, Any]
    origin: Run | None = None
    first_learning_rate: float | None = None
    parent: Run | None = None

    def agrees_with(self, run: Run) -> bool:
        """Whether this request continues a run that has no results yet. Otherwise that run starts anew."""
        asked = run.config.updated(self.settings)
        if "inputs" in self.settings:
            asked = with_inputs_listed(asked, self.records)
        same = all(getattr(asked, key) == getattr(run.config, key) for key in Config.names(resumable=False))
        return same and self.records.fingerprint == run.description.records.fingerprint

    def fine_tuning(self, parent: Run | None) -> "Request":
        """Return this request with a parent, and with its records' features in the parent's order."""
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


def open_request(
    path: Path,
    records: PathLike | None,
    extras: Sequence[Path],
    settings: Mapping[str, Any],
    origin: Run | None,
    first_learning_rate: float | None,
) -> Request:
    """Find the records to train on. A run that has results, or starts from another's, keeps to its own."""
    run = existing(path)
    bound_to = run if run and folder.has_results(path) else origin
    if bound_to:
        return Request(path, *own_records(bound_to, records, extras), settings, origin, first_learning_rate)
    main = run.find(run.description.records) if run and not records else Records(records or DEFAULT_RECORDS)
    if run and not extras and Request(path, main, [], settings).agrees_with(run):
        extras = [run.find(known, flag="--extra").path for known in run.description.extras]
    return Request(path, *labelled_records(main, extras), settings, origin, first_learning_rate)


def remembered_parent(request: Request, folds: Sequence[int]) -> Run | None:
    """Return the run that an existing one fine-tunes, if a command without --fine-tune still needs it."""
    run = existing(request.path)
    if request.origin or not (run and run.description.fine_tunes):
        return None
    if folder.has_results(request.path):
        needed = not all(run.start(fold).exists() for fold in folds)
    else:
        needed = request.agrees_with(run)
    return Run(run.description.fine_tunes) if needed else None


def plan(request: Request, bound: bool) -> Run:
    """Work out the run's settings and description.

    Args:
        request: The command.
        bound: Whether the run has results or is being trained, so that only resumable settings may change.

    Returns:
        The run as it would be stored.
    """
    old = existing(request.path)
    resumed = old if old and (bound or request.agrees_with(old)) else request.origin
    config = _config(request, resumed, bound)
    earlier = request.origin or request.parent
    columns = _input_columns(config, request.records, old if bound and old else earlier)
    described = Description(
        config=config,
        records=RecordsInfo.of(request.records, request.path, columns),
        extras=[RecordsInfo.of(extra, request.path, columns) for extra in request.extras],
        inputs=columns,
        init_from=str(request.origin.path) if request.origin else None,
        fine_tunes=str(request.parent.path.resolve()) if request.parent else None,
        ancestors=_ancestors(request, resumed),
        withheld=resumed.description.withheld if resumed else 0.0,
    )
    for run in old if bound else None, request.origin:
        if run and _input_values(run.description) != _input_values(described):
            raise InputError(
                f"{run.path} was trained on other values in the columns of inputs than --records or --extra "
                "now have. Use its own records, or start a new --run from the beginning."
            )
    if old and bound:
        _refuse_other_start(old, request)
        described = _continuing(old, described)
    elif not earlier and request.records.manifest.size:
        check_backbone(config)
    extras = len(request.extras)
    if config.extra_weights and len(config.extra_weights) != extras:
        raise InputError(f"extra_weights has {len(config.extra_weights)} values for {extras} --extra.")
    most = 0.99 if config.imbalance == "oversample" else 0.9999
    if not (bound or 0.0001 <= config.positive_share <= most):
        raise InputError(f"positive_share must be from 0.0001 to {most}, not {config.positive_share}.")
    return Run(request.path, described)


def _config(request: Request, resumed: Run | None, bound: bool) -> Config:
    """The request's settings over those of the run that it resumes or fine-tunes, or over the defaults."""
    base, origin, parent = resumed.config if resumed else None, request.origin, request.parent
    if parent and not (resumed and (bound or resumed.description.fine_tunes)):
        base = fine_tuning.starting_config(parent)
    config = resolve_settings(request.records, base, request.settings, request.first_learning_rate)
    if parent:
        _refuse_differences(parent, config, Config.structure(), "A run shares these with its --fine-tune.")
    if origin:
        hint = "A run shares these with its --init-from."
        _refuse_differences(origin, config, settings_of_phase_1(config), hint)
        for key in "epochs", "learning_rates":  # Phase 1 is the origin's, whatever was asked for it.
            config = config.updated({key: (getattr(origin.config, key)[0], *getattr(config, key)[1:])})
    return config


def _input_columns(config: Config, records: Records, earlier: Run | None) -> list[InputColumn]:
    """A run that goes on from `earlier` weights must take its columns as those did."""
    input_guard.refuse_by_name(records, config.inputs)
    if earlier:
        return earlier.description.inputs
    columns = columns_of(records, config.inputs)
    input_guard.refuse_ids(records, columns)
    return columns


def _ancestors(request: Request, resumed: Run | None) -> list[RecordsInfo]:
    """The other records that a run's weights have been trained on."""
    infos = []
    if resumed:
        infos += [one.moved(resumed.path, request.path) for one in resumed.description.ancestors]
    if parent := request.parent:
        known = parent.description
        theirs = known.records, *known.extras, *known.ancestors
        infos += [one.moved(parent.path, request.path) for one in theirs]
    return list({one.fingerprint: one for one in infos}.values())


def _refuse_other_start(run: Run, request: Request) -> None:
    """Refuse an --init-from or --fine-tune that a run with results did not start from."""
    if origin := request.origin:
        own_phases = (_has_first_phase_of(run, origin, fold) for fold in run.folds)
        if not (run.description.init_from and all(own_phases)):
            raise InputError(
                f"{run.path} already has results that did not start from {origin.path}, and "
                "--init-from would mix the two models. Choose a new --run."
            )
    if request.parent and not run.description.fine_tunes:
        raise InputError(
            f"{run.path} already has results that did not start from {request.parent.path}. "
            "Choose a new --run."
        )


def _has_first_phase_of(run: Run, origin: Run, fold: int) -> bool:
    """Whether a fold's phase 1, if it has one, is the origin's present one or one that it superseded."""
    ours, theirs = run.summary(fold, 1), origin.fold(fold).glob(f"**/phase1/{folder.SUMMARY}")
    return not ours or any(ours["weights_digest"] in path.read_text() for path in theirs)


def _continuing(old: Run, asked: Description) -> Description:
    """Return a resumed run's description, which logs what was changed. Refuse what may not change."""
    hint = "Start a new --run; with --init-from it can keep this one's phase 1."
    _refuse_differences(old, asked.config, Config.names(resumable=False), hint)
    if _fingerprints(old.description) != _fingerprints(asked):
        raise InputError(f"{old.path} is being trained on other --records or --extra.")
    for phase, epochs in zip(old.phases, asked.config.epochs, strict=True):
        done = max((old.summary(fold, phase) or {"epochs": 0})["epochs"] for fold in old.folds)
        if epochs < done:
            raise InputError(f"{old.path} has trained {done} epochs of phase {phase}, not {epochs}. {hint}")
    before, after = old.config.model_dump(), asked.config.model_dump()
    when = datetime.now(UTC).isoformat(timespec="seconds")
    changes = [
        {"setting": key, "from": before[key], "to": after[key], "at": when}
        for key in after
        if before[key] != after[key]
    ]
    kept = {"init_from": old.description.init_from, "changes": old.description.changes + changes}
    kept["fine_tunes"] = asked.fine_tunes or old.description.fine_tunes
    return asked.model_copy(update=kept | {"ciffnet_version": old.description.ciffnet_version})


def _input_values(description: Description) -> list[str]:
    infos = description.records, *description.extras
    return [one.inputs_fingerprint for one in infos] if description.inputs else []


def _fingerprints(description: Description) -> list[str]:
    """Return digests of everything that the run reads from its record sets."""
    config, infos = description.config, (description.records, *description.extras)
    if config.reads_details:
        return [one.fingerprint + one.details_fingerprint for one in infos]
    return [one.fingerprint for one in infos]


def _refuse_differences(run: Run, config: Config, keys: Sequence[str], hint: str) -> None:
    pairs = {key: (getattr(run.config, key), getattr(config, key)) for key in keys}
    differences = [
        f"{key} = {_briefly(ours, asked)}, not {_briefly(asked, ours)}"
        for key, (ours, asked) in pairs.items()
        if ours != asked
    ]
    if differences:
        raise InputError(f"{run.path} has {listing(differences, 20, '; ')}. {hint}")


def _briefly(value: Any, other: Any) -> str:
    """A user's part is shown as its class, with the arguments in which it differs from the other."""
    if not isinstance(value, dict):
        return repr(value)
    theirs = (
        other["config"]
        if isinstance(other, dict) and other["class_name"] == value["class_name"]
        else value["config"]
    )
    arguments = listing(f"{key}={one!r}" for key, one in value["config"].items() if theirs.get(key) != one)
    return f"{value['class_name']}({arguments})"
