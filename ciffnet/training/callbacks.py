"""Making a user's Keras callbacks act on a fold's phases as they would on one training history.

Each phase is a `fit` of its own, so EarlyStopping ends only that phase. Its epochs are numbered on from those
of the fold's earlier phases, as with `fit(initial_epoch=...)`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from keras.callbacks import Callback, CSVLogger, TensorBoard

from tfrecords_tools._support.errors import InputError

# The same for every fold and phase, or a function of those two.
Callbacks = Sequence[Callback] | Callable[[int, int], Sequence[Callback]]
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def require_tensorboard() -> None:
    if not (find_spec("tensorflow") and find_spec("tensorboard")):
        raise InputError("--tensorboard needs both of these packages: pip install tensorflow tensorboard")


@contextmanager
def continuing(callbacks: Sequence[Callback], append: bool, subfolder: str = "") -> Iterator[None]:
    """Set Keras's own callbacks up for one phase, and afterwards leave them as they were.

    Args:
        callbacks: The phase's callbacks.
        append: Whether the run has earlier epochs, whose rows a CSVLogger must not overwrite.
        subfolder: Where a TensorBoard that several folds share writes this fold, within its `log_dir`.
    """
    changes: list[tuple[Callback, str, Any]] = []
    for callback in callbacks:
        if isinstance(callback, CSVLogger) and append:
            changes.append((callback, "append", True))
        if isinstance(callback, TensorBoard) and subfolder:
            changes.append((callback, "log_dir", f"{callback.log_dir}/{subfolder}"))
        # Keras finds a metric's direction among the compiled ones, and ciffnet computes this one itself.
        if getattr(callback, "monitor", None) == "val_auc" and getattr(callback, "mode", None) == "auto":
            changes.append((callback, "mode", "max"))
    before = [getattr(callback, name) for callback, name, _ in changes]
    try:
        for callback, name, value in changes:
            setattr(callback, name, value)
        yield
    finally:
        for (callback, name, _), value in zip(changes, before, strict=True):
            setattr(callback, name, value)


def tensorboard_in(folder: Path) -> TensorBoard:
    return TensorBoard(str(folder), write_graph=False)


def follows_batches(callback: Callback) -> bool:
    """Whether a callback does anything for each batch.

    Only then is it worth waiting for each batch's loss.
    """
    if type(callback) is TensorBoard:
        return callback.update_freq != "epoch" or callback._should_trace
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
        for hook in _BATCH_HOOKS
    )


def restored_epoch(callbacks: Sequence[Callback]) -> int | None:
    """Return the epoch, from 0, whose weights a callback such as EarlyStopping has put back, if one has."""
    restoring = [one for one in callbacks if getattr(one, "restore_best_weights", False) and one.best_weights]
    return int(restoring[-1].best_epoch) if restoring else None
