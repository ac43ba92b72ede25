"""The last steps before training: checking the user's parts, claiming the folds, and storing the run."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import keras
from filelock import FileLock, Timeout

from ciffnet.checks.leakage import store_identities
from ciffnet.config import CUSTOM_BACKBONE
from ciffnet.models import custom
from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run, Start, existing
from ciffnet.training import fine_tuning
from ciffnet.training.planning import Request, plan
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import atomic_write, is_unused, remove_drafts
from tfrecords_tools._support.messages import logger, warn


def checked_backbone(
    request: Request, planned: Run, given: keras.Model | None, needs_it: bool
) -> keras.Model | None:
    """Refuse any of the user's parts that cannot be trained, before anything is written.

    Args:
        request: The command.
        planned: The run that it comes to.
        given: The user's backbone, if they gave it as a model.
        needs_it: Whether their backbone is needed even if a run has stored it.

    Returns:
        Their backbone, from its file if need be, or None if they have none or it is not needed.
    """
    config, old = planned.config, existing(request.path)
    holders = request.origin, request.parent, old if folder.has_results(request.path) else None
    holder = next((one for one in holders if one and one.backbone_spec.exists()), None)
    if config.has_custom_backbone and given is None and (needs_it or not holder):
        if config.backbone.startswith(CUSTOM_BACKBONE):
            raise InputError(f"{planned.path} takes your own Keras model as its backbone. Give that again.")
        given = custom.load_backbone_file(config.backbone)
    custom.check_parts(config, given)
    if given is not None and holder and holder.backbone_weights.exists() and config.weights == "own":
        stored = weights.load(holder.backbone_weights).values()
        if {one.tobytes() for one in stored} != {one.tobytes() for one in given.get_weights()}:
            warn(
                f"the backbone has other weights than {holder.path} started from, and the run keeps to those."
            )
    return given


@contextmanager
def holding(path: Path, folds: Sequence[int], seconds: float = 1) -> Iterator[None]:
    """Claim folds for this process. The system releases them if it dies.

    It waits this many `seconds` for each, since a process that starts beside it tries all locks for a moment.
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


def open_run(request: Request, folds: Sequence[int], starts: Mapping[int, Start]) -> None:
    """Store the run, with what its folds take from an earlier one. The caller must be `holding` the folds."""
    path = request.path
    with FileLock(folder.lock_path(path, "run")):
        old = existing(path)
        bound = old is not None and (folder.has_results(path) or _others_at_work(old, folds))
        run = plan(request, bound)
        if old and not bound and not request.agrees_with(old):
            logger.info(f"{path} had no results yet, and starts anew with this command's settings alone.")
        if not bound:
            run.backbone_spec.unlink(missing_ok=True)
        if not old or old.description != run.description or not folder.has_profile(path):
            run.save(request.records)
        earlier = request.origin or request.parent
        store_identities(run, [request.records, *request.extras], earlier)
        if earlier and earlier.backbone_spec.exists() and not run.backbone_spec.exists():
            _copy_backbone(earlier, run)
    if request.parent:
        fine_tuning.store_starts(run, request.parent, starts)
    if request.origin:
        for fold in folds:
            _inherit_first_phase(run, request.origin, fold)


def _copy_backbone(earlier: Run, run: Run) -> None:
    """The description comes last, since it is the sign that the backbone is stored."""
    pairs = (earlier.backbone_weights, run.backbone_weights), (earlier.backbone_spec, run.backbone_spec)
    for theirs, ours in pairs:
        if theirs.exists():
            with atomic_write(ours) as draft:
                shutil.copyfile(theirs, draft)


def _inherit_first_phase(run: Run, origin: Run, fold: int) -> None:
    """Copy a fold's phase 1 from `origin`, unless this run already has that very one."""
    theirs, ours = origin.summary(fold, 1), run.summary(fold, 1)
    if theirs is None:
        raise InputError(f"--init-from: {origin.path} has not finished phase 1 of fold {fold}.")
    if ours is None or ours["weights_digest"] != theirs["weights_digest"]:
        origin.phase_weights(fold, 1)  # This refuses a file that was replaced, before it is copied.
        run.set_aside(fold, 1)
        remove_drafts(run.fold(fold))
        with atomic_write(run.phase(fold, 1)) as draft:
            shutil.copytree(origin.phase(fold, 1), draft)
