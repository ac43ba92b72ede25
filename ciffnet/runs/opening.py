"""Claiming a run's folds for this process, and writing what it needs before it trains."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ciffnet.checks.leakage import store_identities
from ciffnet.runs import folder
from ciffnet.runs.folder import Run
from ciffnet.runs.planning import plan
from ciffnet.runs.request import Request, existing
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import atomic_write, is_unused, remove_drafts
from tfrecords_tools._support.messages import logger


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


def open_run(request: Request, folds: Sequence[int]) -> Run:
    """Store the run that the request comes to. The caller holds `folds`."""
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
        return run


def _copy_backbone(earlier: Run, run: Run) -> None:
    """The description comes last, since it is the sign that the backbone is stored."""
    pairs = (earlier.backbone_weights, run.backbone_weights), (earlier.backbone_spec, run.backbone_spec)
    for theirs, ours in pairs:
        if theirs.exists():
            with atomic_write(ours) as draft:
                shutil.copyfile(theirs, draft)


def inherit_first_phase(run: Run, origin: Run, fold: int) -> None:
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
