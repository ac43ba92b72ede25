"""The `recipes` command."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from typer import Argument

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.terminal import say, show_table


def recipes(
    name: Annotated[str | None, Argument(help="A recipe, to see its settings.", show_default=False)] = None,
) -> None:
    """List the recipes that --config takes, or explain the settings of one.

    \b
    Example:
      ciffnet recipes b0_frozen
    """
    from ciffnet.config import Config, read_settings, recipe_files

    files = recipe_files()
    if name is None:
        rows = [[recipe, *_comments(path)[:2]] for recipe, path in files.items()]
        show_table(["recipe", "purpose", "rough cost"], rows, is_text=True)
        say("Use one with `ciffnet train --config NAME`. `ciffnet recipes NAME` explains its settings.")
        return
    if name not in files:
        raise InputError(f"There is no recipe {name!r}. The recipes are {listing(files, len(files))}.")
    purpose, cost, *remarks = _comments(files[name])
    say("\n".join([purpose, f"Rough cost: {cost}", *remarks]))
    rows = []
    for key, value in read_settings(files[name]).items():
        typed = ",".join(map(str, value)) if isinstance(value, list) else str(value).lower()
        meaning = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", Config.model_fields[key].description or "")
        rows.append([key, typed, meaning])
    show_table(["setting", "value", "meaning"], rows, is_text=True)
    say("Other settings have their defaults. To change any, add --set KEY=VALUE to `ciffnet train`.")


def _comments(recipe: Path) -> list[str]:
    """A recipe opens with a line on its purpose, a line on its cost, and any remarks."""
    lines = takewhile(lambda line: line.startswith("#"), recipe.read_text(encoding="utf-8").splitlines())
    return [line.removeprefix("# ").removeprefix("Cost: ") for line in lines]
