"""`train`: bring the chosen folds of a run up to a phase."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ciffnet.config import Config, read_settings
from ciffnet.data.diagnoses import has_diagnoses
from ciffnet.data.splits import all_rows, describe, make_split, with_masks
from ciffnet.evaluation.operating_point import store_calibration
from ciffnet.runs import fine_tuning, folder, resuming
from ciffnet.runs.folder import Run
from ciffnet.runs.results import has_control
from ciffnet.runtime import engines
from ciffnet_support.atomic import remove_drafts, write_text
from ciffnet_support.errors import InputError, RunError
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from ciffnet_support.terminal import note
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.metadata import warn_of_unknown
from tfrecords_tools.records import Records

if TYPE_CHECKING:
    from ciffnet.runtime.engines.base import Engine
    from ciffnet.training.trainer import Trainer


def train(
    records: PathLike | None = None,
    run: PathLike = "runs/default",
    *,
    phase: int | str = "all",
    fold: int | str = "all",
    config: PathLike | None = None,
    extra: PathLike | Sequence[PathLike] | None = None,
    init_from: PathLike | None = None,
    fine_tune: PathLike | None = None,
    controls: bool = False,
    dry_run: bool = False,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> Run:
    """Train up to `phase`, resuming whatever is unfinished. The arguments are the flags of `ciffnet train`.

    Any setting may be given as a keyword, and overrides the `config` file. `callbacks` are Keras
    callbacks, to which each phase is one `fit` of the whole model.
    """
    if config:
        known = resuming.existing(Path(run)) or (Run(fine_tune) if fine_tune else None)
        architecture = settings.get("architecture") or (known.config.architecture if known else None)
        settings = read_settings(Path(config), architecture) | settings
    Config().updated(settings)  # A bad setting is named before anything is opened.
    path, source = Path(run), Run(init_from) if init_from else None
    parent = Run(fine_tune) if fine_tune else None
    if source and parent:
        raise InputError("Give either --init-from, for the same records, or --fine-tune, for others.")
    if (origin := source or parent) and origin.path.resolve() == path.resolve():
        raise InputError(f"{'--init-from' if source else '--fine-tune'} must be another run than --run.")
    guard_outputs(folders={"--run": path})
    main, more = resuming.open_records(path, records, as_paths(extra or ()), source, settings)
    folds = folder.choose(fold, range(main.manifest.folds), "--fold")
    engines.load()  # The architectures need Keras.
    parent = parent or (None if source else resuming.fine_tuned_from(path, main, settings, folds))
    planned = resuming.preview(path, main, more, settings, source, parent)
    last = max(folder.choose(phase, planned.phases, "--phase"))
    starts = fine_tuning.choose_starts(planned, parent, main, folds) if parent else {}
    control_from = _control_origin(planned) if controls and _uses_context(planned.config, last) else None
    _require_annotations(planned.config, main, more, folds)
    engine = _engine_of(planned)  # Whatever is wrong with the devices is said before anything is written.
    if dry_run:
        return _dry_run(planned, main, more, folds, last)
    with ExitStack() as stack:
        stack.enter_context(_reporting(engine))
        if engine.chief:
            stack.enter_context(resuming.holding(path, folds))
            opened = resuming.open_run(path, main, more, settings, source, folds, parent)
            if parent:
                fine_tuning.store_starts(opened, parent, starts)
            for number in folds if source else ():
                resuming.inherit_first_phase(opened, source or opened, number)
        engine.exchange()
        opened = Run(path)
        _train_folds(opened, main, more, folds, last, callbacks)
        if engine.chief:
            store_calibration(opened)
    if control_from is not None:
        note("Training the no-context control: the same recipe without the siblings.")
        same = opened.config.model_dump() | resuming.architecture_of(opened.config).without_context()
        inputs: dict[str, Any] = {"extra": [one.path for one in more], **control_from}
        train(main.path, opened.control, phase=last, fold=fold, **inputs, **same)
    elif controls:
        note("No control to train: this run uses no context so far.")
    return opened


def _engine_of(run: Run) -> "Engine":
    return engines.start(run.config.cpu_replicas, many_workers=True)


def _control_origin(run: Run) -> dict[str, Path]:
    """The argument by which the control starts from all that the run did, less what context taught it."""
    if run.description.fine_tunes:
        parent = Run(run.description.fine_tunes)
        if parent.uses_context(trained := parent.trained()):
            if not has_control(parent, trained):
                raise InputError(
                    f"A fair control must be fine-tuned from that of {parent.path}, which has none for "
                    f"some folds. First run: ciffnet train --run {parent.path} --controls, with its --fold."
                )
            return {"fine_tune": parent.control}
    changes = resuming.architecture_of(run.config).without_context()
    return {} if changes.keys() & resuming.inherited_settings(run.config) else {"init_from": run.path}


def _uses_context(config: Config, phases: int) -> bool:
    return any(stage.uses_context for stage in resuming.architecture_of(config).stages_for(config)[:phases])


def _require_annotations(
    config: Config, records: Records, extras: Sequence[Records], folds: Sequence[int]
) -> None:
    stages, sets = resuming.architecture_of(config).stages_for(config), [records, *extras]
    for fold in folds if any(stage.segment for stage in stages) else ():
        if not len(
            with_masks(make_split(records, extras, fold, config), all_rows(records, extras)).single_images
        ):
            raise InputError(
                f"This model learns from lesion masks, and fold {fold} has none to train on. Prepare the "
                "records into a new folder with --masks, or add --extra records that have them."
            )
    if any("diagnosis" in stage.needs for stage in stages) and not any(
        has_diagnoses(one.rows) for one in sets
    ):
        raise InputError(
            "This model learns from diagnoses, and the records have none but their labels. Prepare them into "
            "a new folder from a table with a diagnosis column, or add --extra records that have them."
        )


def _dry_run(run: Run, records: Records, extras: Sequence[Records], folds: Sequence[int], last: int) -> Run:
    splits = [make_split(records, extras, fold, run.config) for fold in folds]
    engine = _engine_of(run)
    engine.announce(run.config)
    from ciffnet.training.dry_run import estimate

    with _reporting(engine):
        estimate(run, records, extras, splits, last, engine)
    return run


def _train_folds(
    run: Run,
    records: Records,
    extras: Sequence[Records],
    folds: Sequence[int],
    last: int,
    callbacks: Sequence[Any],
) -> None:
    config, engine = run.config, _engine_of(run)
    splits = {fold: make_split(records, extras, fold, config) for fold in folds}

    @cache
    def trainer() -> "Trainer":
        for one in (records, *extras):
            one.verify()
            if config.metadata:
                warn_of_unknown(one.rows, f"the records {one.path}")
        engine.announce(config)
        from ciffnet.training.trainer import Trainer

        if _uses_context(config, last) and records.manifest.patients == len(records):
            note("Warning: no patient has two images (are there patient ids?), so context cannot be learnt.")
        return Trainer(run, records, extras, engine)

    for fold, split in splits.items():
        announced = False
        for phase in range(1, last + 1):
            done, wanted = run.summary(fold, phase), config.epochs[phase - 1]
            if done and done["epochs"] >= wanted:
                note(f"Fold {fold} phase {phase} is already done.")
                continue
            if done:
                if done["epochs"] and not run.checkpoint(fold, phase).exists():
                    raise InputError(
                        f"{run.checkpoint(fold, phase)} is not there, so the phase cannot be extended."
                    )
                note(
                    f"Fold {fold} phase {phase}: going on to {wanted} epochs. "
                    "What it replaces moves to superseded/."
                )
            ready = trainer()
            if not announced:
                announced = True
                for remark in split.remarks:
                    note(f"Fold {fold}: {remark}")
                if engine.chief:
                    remove_drafts(run.fold(fold))
                    write_text(run.split(fold), to_csv(describe(split, records)))
            ready.train(fold, phase, split, callbacks)
            if fold == folds[-1]:
                ready.forget_steps(phase)


@contextmanager
def _reporting(engine: "Engine") -> Iterator[None]:
    """Turn the engine's failures of hardware and network into messages."""
    try:
        yield
    except Exception as error:
        if engine.is_out_of_memory(error) or isinstance(error, MemoryError):
            raise RunError(
                "Out of memory. Run the same command with --set memory_gb=N, where N is about a quarter less "
                "than the memory named above: it resumes, with a plan that needs less. If that is not "
                "enough, lower --batch-size, and make up for it with --set accumulate=N."
            ) from error
        if reason := engine.lost_worker(error):
            raise RunError(f"Lost a worker ({reason}). Start all of them again to resume.") from error
        raise
