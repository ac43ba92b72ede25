"""The `recipes` command."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.terminal import say, show_table


def recipes(
    name: Annotated[str | None, Argument(help="A recipe, to see its settings.", show_default=False)] = None,
    settings: Annotated[bool, Option("--settings", help="List every setting, with its default.")] = False,
) -> None:
    """List the recipes that --config takes, or explain the settings of one.

    \b
    Example:
      ciffnet recipes b0_frozen
    """
    from ciffnet.config import Config, read_settings, recipe_files

    files = recipe_files()
    if settings:
        if name:
            raise InputError("Give either a recipe's name or --settings.")
        _show_settings({key: field.default for key, field in Config.model_fields.items()})
        return
    if name is None:
        rows = [[recipe, *_comments(path)[:2]] for recipe, path in files.items()]
        show_table(["recipe", "purpose", "rough cost"], rows, is_text=True)
        say("Use one with `ciffnet train --config NAME`. `ciffnet recipes NAME` explains its settings.")
        return
    if name not in files:
        raise InputError(f"There is no recipe {name!r}. The recipes are {listing(files, len(files))}.")
    purpose, cost, *remarks = _comments(files[name])
    say("\n".join([purpose, f"Rough cost: {cost}", *remarks]))
    _show_settings(read_settings(files[name]))
    say("Other settings have their defaults. To change any, add --set KEY=VALUE to `ciffnet train`.")


def _show_settings(values: dict[str, Any]) -> None:
    from ciffnet.config import Config

    rows = []
    for key, value in values.items():
        typed = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).lower()
        meaning = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", Config.model_fields[key].description or "")
        rows.append([key, "" if value is None else typed, meaning])
    show_table(["setting", "value", "meaning"], rows, is_text=True)


def _comments(recipe: Path) -> list[str]:
    """A recipe opens with a line on its purpose, a line on its cost, and any remarks."""
    lines = takewhile(lambda line: line.startswith("#"), recipe.read_text(encoding="utf-8").splitlines())
    return [line.removeprefix("# ").removeprefix("Cost: ") for line in lines]
