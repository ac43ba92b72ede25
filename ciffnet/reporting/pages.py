"""Writing an HTML page. Each is one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from ciffnet import __version__
from ciffnet_support.atomic import write_text


def write_page(template: str, path: Path, rows: pd.DataFrame, **content: Any) -> None:
    """`rows` are the images that the page is about."""
    pages = Environment(loader=PackageLoader("ciffnet.reporting"), autoescape=True, undefined=StrictUndefined)
    synthetic = bool(rows["image_name"].str.startswith("SYNTHETIC").all())
    write_text(path, pages.get_template(template).render(version=__version__, synthetic=synthetic, **content))
