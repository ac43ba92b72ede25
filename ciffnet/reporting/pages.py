"""Writes HTML pages. Each is one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from ciffnet import __version__
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike, is_stream, write_text
from tfrecords_tools._support.outputs import Output, holds


def page_output(path: PathLike | None) -> Output:
    """Describe the page of `--report` for `guard_outputs`, and refuse another format's ending.

    Args:
        path: The flag's value, if it was given.

    Returns:
        An output that replaces only one of ciffnet's own pages.
    """
    if path and Path(path).suffix.lower() not in ("", ".html", ".htm") and not is_stream(Path(path)):
        raise InputError(
            f"--report writes HTML, not {Path(path).suffix}. Give --report "
            f"{Path(path).with_suffix('.html')}. A browser can print that page as a PDF."
        )
    return Output(path, "a page that ciffnet wrote", holds(rb"<!doctype html>.*<footer>Written by ciffnet "))


def write_page(template: str, path: Path, rows: pd.DataFrame, **content: Any) -> None:
    """Render a template to `path`. `rows` are the images that the page is about."""
    pages = Environment(loader=PackageLoader("ciffnet.reporting"), autoescape=True, undefined=StrictUndefined)
    synthetic = bool(rows["image_name"].str.startswith("SYNTHETIC").all())
    write_text(path, pages.get_template(template).render(version=__version__, synthetic=synthetic, **content))
