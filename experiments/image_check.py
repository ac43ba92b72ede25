"""How many bad images does a run's check for drift and quality flag, and how many good ones?"""

import io
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter, ImageOps
from typer import Option

from ciffnet import backend
from ciffnet.checks.image_check import REASONS, check_for, unchecked
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import show_table
from tfrecords_tools.prepare import prepare_for_scoring
from tfrecords_tools.records import Records

_BLUR = 0.01  # the Gaussian's standard deviation, as a share of the side
_CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(_BLUR * image.width)),
    "red and blue swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "negative": ImageOps.invert,
}


def image_check(
    run: Annotated[Path, Option(help="A run that has a profile of its images.")],
    records: Annotated[list[Path], Option(help="Good images that the run has not seen. Repeatable.")],
    images: Annotated[list[Path] | None, Option(help="A folder of bad images. Repeatable.")] = None,
    corrupted: Annotated[int, Option(min=0, help="How many of the first records' images to corrupt.")] = 300,
) -> None:
    """Give the fraction of each set that is flagged, in all and by reason, with the positives apart."""
    opened, lines = Run(run), []
    known = opened.description.records
    for path in records:
        good = known.conformed(Records(path))
        flags, positive = _flags(opened, good), good.rows["target"] == 1
        lines.append(_line(path.name, flags))
        if positive.any():
            lines += [_line("  positives", flags[positive]), _line("  others", flags[~positive])]
    with TemporaryDirectory() as scratch:
        folders = [(path.name, path) for path in images or []]
        for corruption in _CORRUPTIONS if corrupted else ():
            _write_corrupted(Records(records[0]), corrupted, corruption, Path(scratch, corruption))
            folders.append((f"{records[0].name}, {corruption}", Path(scratch, corruption)))
        for number, (name, folder) in enumerate(folders):
            out = Path(scratch, f"records{number}")
            bad = prepare_for_scoring(folder, None, [], out, known.size, known.geometry, {})
            lines.append(_line(name, _flags(opened, bad)))
    show_table(["", "images", "flagged", "fraction", *REASONS], lines, f"The check of each image by {run}")


def _flags(run: Run, records: Records) -> pd.DataFrame:
    """Whether each image is flagged, with a column for each reason."""
    chosen = run.trained()
    check = check_for(run, chosen, records)
    if not check.profiles:
        raise InputError(" ".join(unchecked(run, chosen, check)) or f"{run.path} takes no images.")
    backend.start()
    from ciffnet.inference.ensemble import load_ensemble

    for _ in load_ensemble(run, chosen, records, "auto").in_parts(0, check=check):
        pass
    return check.faults


def _write_corrupted(records: Records, count: int, corruption: str, folder: Path) -> None:
    folder.mkdir()
    for row in np.random.default_rng(0).permutation(len(records))[:count]:
        _CORRUPTIONS[corruption](Image.open(io.BytesIO(records.jpeg(row)))).save(folder / f"{row}.png")


def _line(name: str, flags: pd.DataFrame) -> list[object]:
    flagged = flags.any(axis=1)
    return [name, len(flags), flagged.sum(), *(f"{share:.1%}" for share in (flagged.mean(), *flags.mean()))]


if __name__ == "__main__":
    run_command(image_check)
