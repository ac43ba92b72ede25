"""How a finished phase was really trained, which the run's present settings may no longer tell."""

import zipfile
from pathlib import Path

from ciffnet.runs import folder
from ciffnet.runs.folder import Run
from ciffnet.runs.weights import group_of
from tfrecords_tools._support.errors import InputError

# These shape each update, and yet a resumed run may change them.
BATCHING = ("batch_size", "accumulate")


def epochs_set(run: Run, fold: int, phase: int) -> int:
    return int((run.summary(fold, phase) or {})["epochs"])


def epochs_trained(run: Run, fold: int, phase: int) -> int:
    """Fewer than were set, if a callback stopped the phase."""
    summary = run.summary(fold, phase) or {}
    return int(summary.get("epochs_trained", summary["epochs"]))


def values_by_epoch(run: Run, fold: int, phase: int, setting: str) -> list[int] | None:
    """What one of BATCHING was in each epoch, or None if it was changed and nothing tells when."""
    if not any(change["setting"] == setting for change in run.description.changes):
        return [getattr(run.config, setting)] * epochs_trained(run, fold, phase)
    history = run.history(fold, phase)
    if not len(history):
        return []
    if setting in history and history[setting].notna().all():
        return history[setting].astype(int).tolist()
    return None


def values_ever(run: Run, setting: str) -> list[object]:
    """The values that a setting has had, in turn."""
    earlier = [change["from"] for change in run.description.changes if change["setting"] == setting]
    return [*earlier, getattr(run.config, setting)]


def cosine_was_stretched(run: Run, phase: int) -> bool:
    """Whether the phase's epochs were raised midway. A cosine's rates then differ from an unbroken one's."""
    if run.config.schedule != "cosine":
        return False
    changes = [change for change in run.description.changes if change["setting"] == "epochs"]
    return any(0 < change["from"][phase - 1] != change["to"][phase - 1] for change in changes)


def started_from(run: Run, fold: int, parent: Run) -> tuple[int, int] | None:
    """The fold and phase of `parent` that a fine-tuned fold took, or None if `parent` no longer has it."""
    start = _checksums(run.start(fold))
    for phase in reversed(parent.phases):
        for theirs in parent.folds:
            if not parent.summary(theirs, phase):
                continue
            if _checksums(parent.phase(theirs, phase) / folder.WEIGHTS) <= start:
                return theirs, phase
    return None


def inherits_later_parts(run: Run, fold: int) -> bool:
    """Whether a fine-tuned fold took weights from its parent for parts that phase 1 does not have."""

    def parts(path: Path) -> set[str]:
        return {group_of(name) for name, _ in _checksums(path)}

    return not parts(run.start(fold)) <= parts(run.phase(fold, 1) / folder.WEIGHTS)


def _checksums(path: Path) -> set[tuple[str, int]]:
    """Each array's name and checksum. A zip file lists them, so no weights need to be read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {(entry.filename, entry.CRC) for entry in archive.infolist()}
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from None
