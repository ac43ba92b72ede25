"""What commands share: messages, progress bars, tables, exit codes and a quiet TensorFlow."""

import errno
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from tfrecords_tools.errors import InputError, RunError
from tfrecords_tools.stopping import stoppable

# No markup: names from users' tables are shown as they are.
_out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_LOG_EVERY_SECONDS = 30
_brief = ContextVar("brief", default=False)


@contextmanager
def brief() -> Iterator[None]:
    """Leave out remarks and detailed tables. Results, warnings and progress bars stay."""
    before = _brief.set(True)
    try:
        yield
    finally:
        _brief.reset(before)


def is_brief() -> bool:
    return _brief.get()


def say(message: str = "") -> None:
    """Print a result, on standard output."""
    _out.print(message)


def note(message: str) -> None:
    """Print progress or a remark, on standard error. One that starts with `Warning` is never left out."""
    if not is_brief() or message.startswith("Warning"):
        _err.print(message)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        table.add_column(name, justify="right" if position else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(str, row))
    say(f"\n{title}" if title else "")
    Console(markup=False, highlight=False, emoji=False, width=240).print(table)
    say()


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`. A terminal gets a bar with the time left, and a log a line now and then."""
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    started = logged = time.monotonic()
    done = 0
    with Progress(*columns, console=_err, transient=True, disable=not _err.is_terminal) as bar:
        task = bar.add_task(label, total=total)

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            bar.advance(task, count)
            now = time.monotonic()
            if not _err.is_terminal and now - logged > _LOG_EVERY_SECONDS and 0 < done < total:
                logged = now
                _err.print(f"{label}: {done}/{total}, {clock((now - started) * (total - done) / done)} left")

        yield advance


def start_tensorflow() -> None:
    """Import TensorFlow without its start-up notices, some of which no log level silences."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # not the default on every CPU that gains from it
    os.environ["KERAS_BACKEND"] = "tensorflow"
    screen = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            import tensorflow as tf
    finally:
        os.dup2(screen, 2)
        os.close(screen)
    tf.get_logger().setLevel("ERROR")


def make_app(*commands: Callable[..., None], about: str | None = None) -> typer.Typer:
    app = typer.Typer(
        help=about,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        no_args_is_help=len(commands) > 1,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        app.command()(command)
    return app


@cache
def _note_once(message: str) -> None:
    note(message)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _note_once(f"Warning: {message}")


def run_command(*commands: Callable[..., None], about: str | None = None) -> None:
    """Run a program of one or more commands, turning expected failures into a message and a status."""
    warnings.showwarning = _show_warning
    try:
        with stoppable():
            make_app(*commands, about=about)()
    except (InputError, RunError) as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            note(f"Error: the disk is full ({error}). The last good state is kept: free space and rerun.")
            sys.exit(1)
        note(f"Error: {error}")
        sys.exit(2)
