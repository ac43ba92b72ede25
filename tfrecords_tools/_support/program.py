"""Commands as a program, whose expected failures become a message and an exit status."""

import errno
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.stopping import stoppable
from tfrecords_tools._support.terminal import progress, say, say_if_silent, showing_messages

_FIRST_NOTICE_SECONDS = 1.0


class _Command(TyperCommand):
    """A command that refuses what Typer would misread in silence.

    Of a repeated flag of one value it would keep the last, and an empty path would be the current folder.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, times in Counter(given).items():
            if times > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise InputError(f"{option.opts[0]} takes one value, and was given {times} times. Keep one.")
            value = values.get(option.name or "")
            if "" in (value if isinstance(value, list) else [value]):
                raise InputError(f"{option.opts[0]} is empty. Give it a value, or leave it out.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """A program that is slow to start says so, and is never silent for long."""
        if ctx.obj != "program":  # The demo runs commands within its own.
            return super().invoke(ctx)
        notice = threading.Timer(
            _FIRST_NOTICE_SECONDS, say_if_silent, [f"Starting {self.name}: loading its libraries and inputs."]
        )
        notice.start()
        try:
            with progress(f"Running {self.name}"):
                return super().invoke(ctx)
        finally:
            notice.cancel()


def make_app(*commands: Callable[..., None], about: str | None = None, version: str = "") -> typer.Typer:
    app = typer.Typer(
        help=about,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        no_args_is_help=len(commands) > 1,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        # The list of commands would otherwise cut each summary short.
        app.command(cls=_Command, short_help=(command.__doc__ or "").partition("\n")[0])(command)
    if version:
        app.callback()(_offering(version))
    return app


def _offering(version: str) -> Callable[[bool], None]:
    def show(asked: bool) -> None:
        if asked:
            say(version)
            raise typer.Exit

    flag = typer.Option("--version", callback=show, is_eager=True, help="Show the version and exit.")

    def options(_: Annotated[bool, flag] = False) -> None:
        pass

    return options


def run_command(*commands: Callable[..., None], about: str | None = None, version: str = "") -> None:
    """Run a program of one or more commands, turning expected failures into a message and a status."""
    with showing_messages():
        try:
            with stoppable():
                make_app(*commands, about=about, version=version)(obj="program")
        except (InputError, RunError) as error:
            logger.error(f"Error: {error}")
            sys.exit(2 if isinstance(error, InputError) else 1)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                logger.error(
                    f"Error: the disk is full ({error}). The last good state is kept: free space and rerun."
                )
                sys.exit(1)
            logger.error(f"Error: {error}")
            sys.exit(2)
