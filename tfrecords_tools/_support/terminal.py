"""What the commands show: results, tables, the log, warnings and progress bars."""

import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from tfrecords_tools._support.messages import CiffnetWarning, logger

# No markup: names from users' tables are shown as they are.
_out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_LOG_EVERY_SECONDS = 30
_brief = ContextVar("brief", default=False)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not is_brief() or record.levelno > logging.INFO or hasattr(record, "is_progress"):
            _err.print(record.getMessage())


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
    """Leave out the log and detailed tables. Results, warnings and progress stay."""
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
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`. A command in a terminal shows a bar. Otherwise a line is logged now and then."""
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    started = logged = time.monotonic()
    done = 0
    bar = Progress(*columns, console=_err, transient=True)
    shows_bar = _err.is_terminal and _handler in logger.handlers
    with bar if shows_bar else nullcontext():
        task = bar.add_task(title, total=total)

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            bar.advance(task, count)
            now = time.monotonic()
            if not shows_bar and now - logged > _LOG_EVERY_SECONDS and 0 < done < total:
                logged = now
                seconds_left = (now - started) * (total - done) / done
                logger.info(
                    f"{title}: {done}/{total}, {clock(seconds_left)} left", extra={"is_progress": True}
                )

        yield advance
