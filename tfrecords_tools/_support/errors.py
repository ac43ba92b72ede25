"""The errors that commands show as a message, without a traceback."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file, flag or setting is wrong. Commands exit with status 2."""


class RunError(RuntimeError):
    """The input was fine, but the work could not finish. Commands exit with status 1."""


def listing(items: Iterable[object], most: int = 10, separator: str = ", ") -> str:
    """Name the first few items, and count the rest."""
    names = [str(item) for item in items]
    rest = f"{separator}and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    """A number with its noun, whose plural must be regular: "1 patient", "2,056 patients"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
