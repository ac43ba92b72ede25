"""`train`: check all that can be checked, claim the folds, and bring them up to a phase.

The training itself is in `training/trainer.py`.
"""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("train")

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ciffnet import backend
from ciffnet.checks import drift
from ciffnet.config import CUSTOM_PARTS, WITHOUT_CONTEXT, Config, read_settings
from ciffnet.data.input_columns import in_words
from ciffnet.data.metadata import has_diagnoses
from ciffnet.data.splits import Split, all_rows, make_split
from ciffnet.evaluation.operating_point import store_calibration
from ciffnet.runs import folder, migrations
from ciffnet.runs.folder import Run, existing
from ciffnet.runs.results import has_control, store_out_of_fold
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.outputs import guard_outputs
from tfrecords_tools.records import Records

if TYPE_CHECKING:
    from ciffnet.backend.engine import Engine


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
    tensorboard: bool = False,
    callbacks: Sequence[Any] | Callable[[int, int], Sequence[Any]] = (),
    **settings: Any,
) -> Run:
    """Train a run's folds up to a phase. The same call again resumes whatever is unfinished.

    Args:
        records: Labelled records. By default they are the run's own, or `records/train`.
        run: The run's folder, new or to be continued.
        phase: The last phase to train, or "all".
        fold: The fold to hold out, or "all" for each in turn.
        config: A recipe's name or a TOML file of settings.
        extra: More labelled records, for phase 1 alone.
        init_from: A run on the same records, whose phase 1 is copied.
        fine_tune: A run on other records, whose weights and settings this one starts from.
        controls: Whether to train the same recipe with no context too, which the verdict needs.
        dry_run: Only print estimates of memory, disk space and time.
        tensorboard: Whether to log each epoch in the run's folder `tensorboard`.
        callbacks: Keras callbacks, or a function that makes them for a fold and a phase.
        **settings: Any settings, which override `config`. `backbone` may be a Keras model, `fusion` a layer,
            `loss` a Keras loss and `optimizer` a Keras optimiser.

    Returns:
        The run, with `path`, `config`, `predictions(phase)` and `history(fold, phase)`.

    Example:
        ```python
        run = api.train("records/train", "runs/first", config="b0_frozen", controls=True)
        print(run.predictions(3).head())
        ```
    """
    path = Path(run)
    from_file = _read_config(config, path, fine_tune, settings.get("architecture"))
    # A bad setting is named before anything slow is done.
    Config().updated({key: one for key, one in (from_file | settings).items() if not _is_object(key, one)})
    origin, parent = _earlier_runs(path, init_from, fine_tune)
    guard_outputs(folders={"--run": path})

    backend.load()  # This chooses Keras's backend, and what follows imports Keras.
    from ciffnet.models import custom
    from ciffnet.training import dry_run as estimating
    from ciffnet.training import fine_tuning, folds, opening, planning
    from ciffnet.training.callbacks import require_tensorboard
    from ciffnet.training.settings import lacks_siblings

    if tensorboard:
        require_tensorboard()
    given = from_file | settings
    if any(given.get(part) for part in CUSTOM_PARTS):  # Making one would set the devices up by default.
        backend.start(Config().updated({"cpu_replicas": given.get("cpu_replicas", 1)}).cpu_replicas, True)
    plain, backbone = custom.as_settings(given)
    rate = _optimizers_learning_rate(plain, from_file, settings)
    request = planning.open_request(path, records, as_paths(extra or ()), plain, origin, rate)
    chosen = folder.choose(fold, range(request.records.manifest.folds), "--fold")
    request = request.fine_tuning(parent or planning.remembered_parent(request, chosen))
    planned = planning.plan(request, bound=folder.has_results(path))
    last_phase = max(folder.choose(phase, planned.phases, "--phase"))
    sets = [request.records, *request.extras]
    uses_context = (
        planned.config.has_context and last_phase > 1 and not lacks_siblings(planned.config, sets[0])
    )

    starts = (
        fine_tuning.choose_starts(planned, request.parent, request.records, chosen) if request.parent else {}
    )
    warn(*drift.about_training(planned, request.parent, sets, uses_context))
    if columns := planned.description.inputs:
        logger.info(f"Inputs: {in_words(columns)}.")
    control_start = _control_start(planned) if controls and uses_context else None
    splits = {
        k: make_split(sets[0], sets[1:], k, planned.config, planned.description.withheld) for k in chosen
    }
    _require_annotations(planned.config, sets, splits)
    engine = backend.start(planned.config.cpu_replicas, many_workers=True)
    backbone = opening.checked_backbone(request, planned, backbone, needs_it=dry_run)

    with _explaining_failures(engine), ExitStack() as claims:
        if dry_run:
            estimating.estimate(planned, sets, splits, last_phase, engine, backbone)
            return planned
        if engine.chief:
            claims.enter_context(opening.holding(path, chosen))
            opening.open_run(request, chosen, starts)
        engine.exchange()
        trained = Run(path)
        folds.train_folds(
            trained,
            sets,
            splits,
            last_phase,
            engine,
            backbone,
            callbacks,
            tensorboard,
            control_start is not None,
        )
        if engine.chief:
            store_calibration(trained)
            store_out_of_fold(trained)

    if control_start is not None:
        logger.info(
            "Training the control: the same recipe without context. Its loss is not comparable with the "
            "model's, so compare the two with `evaluate`."
        )
        its_own: dict[str, Any] = trained.config.model_dump() | WITHOUT_CONTEXT | control_start
        extras = [one.path for one in sets[1:]]
        train(
            sets[0].path,
            trained.control,
            phase=last_phase,
            fold=fold,
            extra=extras,
            tensorboard=tensorboard,
            **its_own,
        )
    elif controls:
        logger.info("No control to train: this run uses no context so far.")
    return trained


def _read_config(
    config: PathLike | None, run: Path, fine_tune: PathLike | None, architecture: str | None
) -> dict[str, Any]:
    if not config:
        return {}
    known = existing(run) or (Run(fine_tune) if fine_tune else None)
    settings = read_settings(Path(config), architecture or (known.config.architecture if known else None))
    return migrations.config_file(settings, config)


def _is_object(key: str, value: Any) -> bool:
    return key in ("backbone", *CUSTOM_PARTS) and not isinstance(value, str | Mapping)


def _optimizers_learning_rate(
    plain: Mapping[str, Any], from_file: Mapping[str, Any], keywords: Mapping[str, Any]
) -> float | None:
    """A user's optimiser sets the learning rate, unless `learning_rates` is given beside or over it."""
    overridden = "learning_rates" in keywords or (
        "learning_rates" in from_file and "optimizer" not in keywords
    )
    return (
        plain["optimizer"]["config"]["learning_rate"] if plain.get("optimizer") and not overridden else None
    )


def _earlier_runs(
    path: Path, init_from: PathLike | None, fine_tune: PathLike | None
) -> tuple[Run | None, Run | None]:
    origin = Run(init_from) if init_from else None
    parent = Run(fine_tune) if fine_tune else None
    if origin and parent:
        raise InputError("Give either --init-from, for the same records, or --fine-tune, for others.")
    for flag, earlier in ("--init-from", origin), ("--fine-tune", parent):
        if earlier and earlier.path.resolve() == path.resolve():
            raise InputError(f"{flag} must be another run than --run.")
    return origin, parent


def _control_start(run: Run) -> dict[str, Path]:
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
    return {"init_from": run.path}


def _require_annotations(config: Config, sets: Sequence[Records], splits: Mapping[int, Split]) -> None:
    if config.architecture == "mb-dcnn":
        from ciffnet.training.rivals import with_masks

        for fold, split in splits.items():
            with_masks(split, all_rows(sets[0], sets[1:]), fold)
    if config.needs_diagnoses and not any(has_diagnoses(one.rows) for one in sets):
        raise InputError(
            "This model learns from diagnoses, and the records have none but their labels. Prepare them "
            "into a new folder from a table with a diagnosis column, or add --extra records that have them."
        )


@contextmanager
def _explaining_failures(engine: "Engine") -> Iterator[None]:
    """Turn the engine's failures of hardware and network into messages."""
    try:
        yield
    except Exception as error:
        if engine.is_out_of_memory(error) or isinstance(error, MemoryError):
            raise RunError(
                "Out of memory. Run the same command with --set memory_gb=N, where N is about a quarter "
                "less than the memory named above: it resumes, with a plan that needs less. If that is "
                "not enough, lower --batch-size, and make up for it with --set accumulate=N."
            ) from error
        if reason := engine.lost_worker(error):
            raise RunError(f"Lost a worker ({reason}). Start all of them again to resume.") from error
        raise
