"""What the commands show: results, tables, the log, warnings and progress bars."""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from tfrecords_tools._support.messages import CiffnetWarning, logger

# No markup: names from users' tables are shown as they are.
_out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_QUIET_SECONDS = 4  # Work that has shown nothing for so long logs its progress.
_MOST_IN_A_ROW, _QUIET_SECONDS_LATER = 15, 30  # After so many such lines in a row, they come less often.
_under_way: list[object] = []  # Only the innermost work reports.
_brief = ContextVar("brief", default=False)


class _TerminalHandler(logging.Handler):
    last_shown = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if not _brief.get() or record.levelno > logging.INFO or hasattr(record, "is_progress"):
            _err.print(record.getMessage())
            self.last_shown = time.monotonic()


_handler = _TerminalHandler()


@contextmanager
def showing_messages() -> Iterator[None]:
    """Show the log, warnings and progress bars on standard error, as every command does."""
    shown: set[str] = set()

    def show_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is CiffnetWarning or str(message) not in shown:  # Libraries repeat theirs in every fold.
            shown.add(str(message))
            _err.print(f"Warning: {message}")

    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.INFO)
    logger.propagate, logger.handlers = False, [_handler]
    try:
        with warnings.catch_warnings(action="always", category=CiffnetWarning):
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        logger.setLevel(level)
        logger.propagate, logger.handlers = propagate, handlers


@contextmanager
def brief() -> Iterator[None]:
    """Leave out the log. Results, warnings and progress stay."""
    before = _brief.set(True)
    try:
        yield
    finally:
        _brief.reset(before)


def say(message: str = "") -> None:
    """Print a result, on standard output."""
    _out.print(message)


def say_if_silent(message: str) -> None:
    """Log a message, unless any has been shown."""
    if not _handler.last_shown:
        logger.info(message)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", is_text: bool = False
) -> None:
    """Print a table, on standard output.

    Args:
        header: The columns' headings.
        rows: The cells.
        title: A line above the table.
        is_text: Whether the cells are sentences, which a terminal wraps, and not figures, which stay whole.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        if position and is_text:
            table.add_column(name, overflow="fold")
        else:
            table.add_column(name, justify="right" if position else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(str, row))
    say(f"\n{title}" if title else "")
    width = None if is_text and _out.is_terminal else 240
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
    say()


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show that slow work goes on. In a terminal a count gets a bar, and otherwise a thread logs lines.

    Args:
        title: What is being done.
        total: How many items there are, if they can be counted.

    Returns:
        A context that yields `advance(items)`.
    """
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar, finished, started = (
        Progress(*columns, console=_err, transient=True),
        threading.Event(),
        time.monotonic(),
    )
    task = bar.add_task(title, total=total)

    def log_when_quiet() -> None:
        logged, in_a_row = 0.0 if _handler.last_shown else started, 0
        while not finished.wait(0.5):
            now, done = time.monotonic(), int(bar.tasks[0].completed)
            if _handler.last_shown > logged:
                logged, in_a_row = _handler.last_shown, 0
            wait = _QUIET_SECONDS if in_a_row < _MOST_IN_A_ROW else _QUIET_SECONDS_LATER
            if _under_way[-1:] != [finished] or now - logged < wait:
                continue
            state = f"{clock(now - started)} so far"
            if total and done:
                state = f"{done}/{total}, {clock((now - started) * (total - done) / done)} left"
            logger.info(f"{title}: {state}", extra={"is_progress": True})
            logged, in_a_row = time.monotonic(), in_a_row + 1

    shows_bar = total is not None and _err.is_terminal and _handler in logger.handlers
    if not shows_bar:
        threading.Thread(target=copy_context().run, args=[log_when_quiet], daemon=True).start()
    _under_way.append(finished)
    try:
        with bar if shows_bar else nullcontext():
            yield partial(bar.advance, task)
    finally:
        finished.set()
        _under_way.remove(finished)
