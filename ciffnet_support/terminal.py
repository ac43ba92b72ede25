"""Messages, tables and progress bars."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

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
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`. A terminal gets a bar with the time left, and a log a line now and then."""
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    started = logged = time.monotonic()
    done = 0
    bar = Progress(*columns, console=_err, transient=True)
    with bar if _err.is_terminal else nullcontext():
        task = bar.add_task(title, total=total)

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            bar.advance(task, count)
            now = time.monotonic()
            if not _err.is_terminal and now - logged > _LOG_EVERY_SECONDS and 0 < done < total:
                logged = now
                seconds_left = (now - started) * (total - done) / done
                _err.print(f"{title}: {done}/{total}, {clock(seconds_left)} left")

        yield advance
