"""`train`: bring the chosen folds of a run up to a phase."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("train")

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ciffnet import backend as engines
from ciffnet.config import Config, read_settings
from ciffnet.runs import folder
from ciffnet.runs.folder import Run
from ciffnet.runs.request import existing, open_request, remembered_parent
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.outputs import guard_outputs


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
    callbacks: Sequence[Any] | Callable[[int, int], Sequence[Any]] = (),
    **settings: Any,
) -> Run:
    """Train up to `phase`, resuming whatever is unfinished. The arguments are the flags of `ciffnet train`.

    Any setting may be given as a keyword, and overrides the `config` file. `callbacks` are Keras
    callbacks, to which each phase is one `fit` of the whole model, or a function that makes them for a
    fold and a phase.
    """
    path = Path(run)
    if config:
        known = existing(path) or (Run(fine_tune) if fine_tune else None)
        architecture = settings.get("architecture") or (known.config.architecture if known else None)
        settings = read_settings(Path(config), architecture) | settings
    Config().updated(settings)  # A bad setting is named before anything is opened.
    origin, parent = _earlier_runs(path, init_from, fine_tune)
    guard_outputs(folders={"--run": path})
    request = open_request(path, records, as_paths(extra or ()), settings, origin)
    folds = folder.choose(fold, range(request.records.manifest.folds), "--fold")
    request = request.fine_tuning(parent or remembered_parent(request, folds))

    engines.load()  # This chooses Keras's backend, and what follows imports Keras.
    from ciffnet.training.command import Command, control_settings

    command = Command(request, folds, phase, controls)
    if dry_run:
        command.dry_run()
        return command.planned
    trained = command.train(callbacks)
    if command.control_start is not None:
        logger.info("Training the no-context control: the same recipe without the siblings.")
        inputs: dict[str, Any] = {"extra": [one.path for one in request.extras], **command.control_start}
        train(
            request.records.path,
            trained.control,
            phase=command.last,
            fold=fold,
            **inputs,
            **control_settings(trained),
        )
    elif controls:
        logger.info("No control to train: this run uses no context so far.")
    return trained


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
