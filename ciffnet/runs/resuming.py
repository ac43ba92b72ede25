"""Creating a run, or checking that a command fits the one that exists."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from ciffnet.config import WITHOUT_IMAGES, Config, check_backbone, feature_defaults
from ciffnet.runs import fine_tuning, folder
from ciffnet.runs.folder import Description, RecordsNote, Run
from ciffnet_support.atomic import atomic_write, is_unused, remove_drafts
from ciffnet_support.errors import InputError, listing
from ciffnet_support.paths import PathLike
from ciffnet_support.terminal import note
from tfrecords_tools.records import Records

if TYPE_CHECKING:
    from ciffnet.models.network import Network

DEFAULT_RECORDS = Path("records/train")


def architecture_of(config: Config) -> "type[Network]":
    from ciffnet.models import architectures

    return architectures.find(config.architecture)


def inherited_settings(config: Config) -> list[str]:
    """Those that a run shares with the one whose first phase it starts from."""
    return architecture_of(config).stages_for(config)[0].settings(config)


def existing(path: Path) -> Run | None:
    return Run(path) if (path / folder.DESCRIPTION).exists() else None


def open_records(
    path: Path,
    records: PathLike | None,
    extras: Sequence[Path],
    source: Run | None,
    settings: Mapping[str, Any],
) -> tuple[Records, list[Records]]:
    """The records to train on. A run that has results, or starts from another's, keeps to its own."""
    run = existing(path)
    bound = run if run and folder.has_results(path) else source
    if bound:
        return own_records(bound, records, extras)
    main = run.find(run.description.records) if run and not records else Records(records or DEFAULT_RECORDS)
    if run and not extras and _resumes(run, main, settings):
        extras = [run.find(known, flag="--extra").path for known in run.description.extras]
    return labelled_records(main, extras)


def _resumes(run: Run, records: Records, settings: Mapping[str, Any]) -> bool:
    """Whether a command goes on with a run that has no results yet. One that contradicts it starts anew."""
    asked = run.config.updated(settings)
    same = all(getattr(asked, key) == getattr(run.config, key) for key in Config.names(resumable=False))
    return same and records.fingerprint == run.description.records.fingerprint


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
        RecordsNote.of(main, main.path).check_compatible(one)
    if len({one.fingerprint for one in more}) < len(more):
        raise InputError("Two of --extra are the same records. Give each once, with --set extra_weights=...")
    return main, more


@contextmanager
def holding(path: Path, folds: Sequence[int], seconds: float = 1) -> Iterator[None]:
    """Claim folds for this process. The system releases them if it dies.

    It waits so many `seconds` for each, since a process that starts beside it tries all locks for a moment.
    """
    ours = existing(path) or folder.lock_path(path, "run").parent.exists()
    if not ours and not is_unused(path):
        raise InputError(f"{path} exists and is not a run. Choose another --run.")
    with ExitStack() as stack:
        for fold in folds:
            try:
                stack.enter_context(FileLock(folder.lock_path(path, f"fold{fold}"), timeout=seconds))
            except Timeout:
                raise InputError(f"Another process is training fold {fold} of {path}.") from None
        yield


def _others_at_work(run: Run, own: Sequence[int]) -> bool:
    try:
        with holding(run.path, [fold for fold in run.folds if fold not in own], seconds=0):
            return False
    except InputError:
        return True


def open_run(
    path: Path,
    records: Records,
    extras: Sequence[Records],
    settings: Mapping[str, Any],
    source: Run | None,
    folds: Sequence[int],
    parent: Run | None = None,
) -> Run:
    """Resolve the config and store it. The caller holds `folds`.

    `source` is the run of --init-from, and `parent` that of --fine-tune.
    """
    with FileLock(folder.lock_path(path, "run")):
        old = existing(path)
        bound = old is not None and (folder.has_results(path) or _others_at_work(old, folds))
        run = _resolve(path, records, extras, settings, source, parent, bound)
        if old and not bound and not _resumes(old, records, settings):
            note(f"{path} had no results yet, and starts anew with this command's settings alone.")
        if not bound:
            run.backbone_spec.unlink(missing_ok=True)
        if not old or old.description != run.description:
            run.save(records)
        if (source := source or parent) and not run.backbone_spec.exists() and source.backbone_spec.exists():
            for theirs, ours in (
                (source.backbone_weights, run.backbone_weights),
                (source.backbone_spec, run.backbone_spec),
            ):
                if theirs.exists():
                    with atomic_write(ours) as draft:
                        shutil.copyfile(theirs, draft)
        return run


def preview(
    path: Path,
    records: Records,
    extras: Sequence[Records],
    settings: Mapping[str, Any],
    source: Run | None,
    parent: Run | None,
) -> Run:
    """The run that `open_run` would give, with nothing written."""
    return _resolve(path, records, extras, settings, source, parent, folder.has_results(path))


def _resolve(
    path: Path,
    records: Records,
    extras: Sequence[Records],
    settings: Mapping[str, Any],
    source: Run | None,
    parent: Run | None,
    bound: bool,
) -> Run:
    old = existing(path)
    resumed = old if old and (bound or _resumes(old, records, settings)) else source
    base = resumed.config if resumed else None
    if parent:
        parent.description.records.check_compatible(records)
        if not (resumed and (bound or resumed.description.fine_tunes)):
            base = fine_tuning.starting_config(parent)
    config = _on_records(base, settings, records)
    if parent:
        _refuse_differences(parent, config, Config.structure(), "A run shares these with its --fine-tune.")
    if source:
        _refuse_differences(
            source, config, inherited_settings(config), "A run shares these with its --init-from."
        )
        per_phase = ("epochs", "learning_rates")
        config = config.updated(
            {k: (getattr(source.config, k)[0], *getattr(config, k)[1:]) for k in per_phase}
        )
    described = Description(
        config=config,
        records=RecordsNote.of(records, path),
        extras=[RecordsNote.of(extra, path) for extra in extras],
        init_from=str(source.path) if source else None,
        fine_tunes=str(parent.path.resolve()) if parent else None,
        ancestors=_ancestors(path, parent, resumed),
    )
    if old and bound:
        if source:
            _refuse_other_origin(old, source)
        if parent and not old.description.fine_tunes:
            raise InputError(
                f"{path} already has results that did not start from {parent.path}. Choose a new --run."
            )
        described = _continuing(old, described)
    elif not (source or parent or records.manifest.features):
        check_backbone(config)
    if config.extra_weights and len(config.extra_weights) != len(extras):
        raise InputError(f"extra_weights has {len(config.extra_weights)} values for {len(extras)} --extra.")
    most = 0.99 if config.imbalance == "oversample" else 0.9999
    if not (bound or 0.0001 <= config.positive_share <= most):
        raise InputError(f"positive_share must be from 0.0001 to {most}, not {config.positive_share}.")
    return Run(path, described)


def _ancestors(path: Path, parent: Run | None, resumed: Run | None) -> list[RecordsNote]:
    """The other records that a run's weights have been trained on."""
    notes = [one.moved(resumed.path, path) for one in resumed.description.ancestors] if resumed else []
    if parent:
        known = parent.description
        notes += [one.moved(parent.path, path) for one in (known.records, *known.extras, *known.ancestors)]
    return list({one.fingerprint: one for one in notes}.values())


def fine_tuned_from(
    path: Path, records: Records, settings: Mapping[str, Any], folds: Sequence[int]
) -> Run | None:
    """The run that an existing one fine-tunes, if a command without --fine-tune still needs it."""
    run = existing(path)
    if not (run and run.description.fine_tunes):
        return None
    if folder.has_results(path):
        needed = not all(run.start(fold).exists() for fold in folds)
    else:
        needed = _resumes(run, records, settings)
    return Run(run.description.fine_tunes) if needed else None


def _on_records(base: Config | None, settings: Mapping[str, Any], records: Records) -> Config:
    """The settings over `base`, or over the defaults for what the records hold."""
    if not records.manifest.features:
        config = (base or Config()).updated(settings)
        config = config.updated({"size": config.size or records.manifest.size})
        return architecture_of(config).with_defaults(config)
    defaults = feature_defaults(len(records), records.manifest.positives, records.manifest.features)
    config = (base or defaults).updated(settings)
    if idle := [key for key, value in WITHOUT_IMAGES.items() if getattr(config, key) != value]:
        raise InputError(
            f"{records.path} holds features, so these have no use: {listing(idle)}. Leave them out."
        )
    return architecture_of(config).with_defaults(config)


def _continuing(old: Run, asked: Description) -> Description:
    advice = "Start a new --run; with --init-from it can keep this one's phase 1."
    _refuse_differences(old, asked.config, Config.names(resumable=False), advice)
    stages = architecture_of(old.config).stages_for(old.config)
    detailed = old.config.metadata or any(stage.needs or stage.segment for stage in stages)
    notes = [
        [(one.fingerprint, detailed and one.details_fingerprint) for one in (d.records, *d.extras)]
        for d in (old.description, asked)
    ]
    if notes[0] != notes[1]:
        raise InputError(f"{old.path} is being trained on other --records or --extra.")
    for phase, epochs in zip(old.phases, asked.config.epochs, strict=True):
        done = max((old.summary(fold, phase) or {"epochs": 0})["epochs"] for fold in old.folds)
        if epochs < done:
            raise InputError(f"{old.path} has trained {done} epochs of phase {phase}, not {epochs}. {advice}")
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


def _refuse_other_origin(run: Run, source: Run) -> None:
    """A run that has results takes only more of the first phase that it started from, or that extended."""
    for fold in run.folds:
        ours, theirs = run.summary(fold, 1), source.fold(fold).glob(f"**/phase1/{folder.SUMMARY}")
        foreign = ours and not any(ours["weights_digest"] in path.read_text() for path in theirs)
        if foreign or not run.description.init_from:
            raise InputError(
                f"{run.path} already has results that did not start from {source.path}, and "
                "--init-from would mix the two models. Choose a new --run."
            )


def _refuse_differences(run: Run, config: Config, keys: Sequence[str], advice: str) -> None:
    pairs = {key: (getattr(run.config, key), getattr(config, key)) for key in keys}
    differences = [
        f"{key} = {ours!r}, not {asked!r}" for key, (ours, asked) in pairs.items() if ours != asked
    ]
    if differences:
        raise InputError(f"{run.path} has {listing(differences, 20, '; ')}. {advice}")


def inherit_first_phase(run: Run, source: Run, fold: int) -> None:
    """Copy a fold's phase 1 from `source`, unless this run already has that very one."""
    theirs, ours = source.summary(fold, 1), run.summary(fold, 1)
    if theirs is None:
        raise InputError(f"--init-from: {source.path} has not finished phase 1 of fold {fold}.")
    if ours is None or ours["weights_digest"] != theirs["weights_digest"]:
        run.set_aside(fold, 1)
        remove_drafts(run.fold(fold))
        with atomic_write(run.phase(fold, 1)) as draft:
            shutil.copytree(source.phase(fold, 1), draft)
