"""The library's log and warnings. It prints neither: the commands attach the terminal's handler."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("ciffnet")


class CiffnetWarning(UserWarning):
    """The work goes on, but its input or its result is probably not what was meant."""


def warn(*messages: str) -> None:
    """Issue each message as a `CiffnetWarning`, which names the caller's line."""
    for message in messages:
        warnings.warn(message, CiffnetWarning, stacklevel=2)


@contextmanager
def silenced() -> Iterator[None]:
    """Log nothing and warn of nothing, for work whose messages would repeat or mislead."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore", category=CiffnetWarning):
            yield
    finally:
        logger.disabled = was_disabled
