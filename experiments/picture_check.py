"""How many bad pictures does a run's check catch, and how many good ones does it doubt?"""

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
from tfrecords_tools.preparation import prepare_for_scoring
from tfrecords_tools.records import Records

_BLUR = 0.01  # the Gaussian's standard deviation, as a share of the side
_FAULTS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(_BLUR * image.width)),
    "red and blue swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "negative": ImageOps.invert,
}


def picture_check(
    run: Annotated[Path, Option(help="A run that has a profile of its pictures.")],
    records: Annotated[list[Path], Option(help="Good pictures that the run has not seen. Repeatable.")],
    images: Annotated[list[Path] | None, Option(help="A folder of bad pictures. Repeatable.")] = None,
    spoilt: Annotated[int, Option(min=0, help="How many of the first records' images get each fault.")] = 300,
) -> None:
    """Give the share of each set that is doubted, in all and by reason, with the positives apart."""
    opened, lines = Run(run), []
    known = opened.description.records
    for path in records:
        good = known.conformed(Records(path))
        doubts, positive = _doubts(opened, good), good.rows["target"] == 1
        lines.append(_line(path.name, doubts))
        if positive.any():
            lines += [_line("  positives", doubts[positive]), _line("  others", doubts[~positive])]
    with TemporaryDirectory() as scratch:
        folders = [(path.name, path) for path in images or []]
        for fault in _FAULTS if spoilt else ():
            _write_spoilt(Records(records[0]), spoilt, fault, Path(scratch, fault))
            folders.append((f"{records[0].name}, {fault}", Path(scratch, fault)))
        for number, (name, folder) in enumerate(folders):
            out = Path(scratch, f"records{number}")
            bad = prepare_for_scoring(folder, None, [], out, known.size, known.geometry, {})
            lines.append(_line(name, _doubts(opened, bad)))
    show_table(["", "pictures", "doubted", "share", *REASONS], lines, f"The check of each picture by {run}")


def _doubts(run: Run, records: Records) -> pd.DataFrame:
    chosen = run.trained()
    check = check_for(run, chosen, records)
    if not check.profiles:
        raise InputError(" ".join(unchecked(run, chosen, check)) or f"{run.path} takes no pictures.")
    backend.start()
    from ciffnet.inference.ensemble import load_ensemble

    for _ in load_ensemble(run, chosen, records, "auto").in_parts(0, check=check):
        pass
    return check.doubts


def _write_spoilt(records: Records, count: int, fault: str, folder: Path) -> None:
    folder.mkdir()
    for row in np.random.default_rng(0).permutation(len(records))[:count]:
        _FAULTS[fault](Image.open(io.BytesIO(records.jpeg(row)))).save(folder / f"{row}.png")


def _line(name: str, doubts: pd.DataFrame) -> list[object]:
    doubted = doubts.any(axis=1)
    return [name, len(doubts), doubted.sum(), *(f"{share:.1%}" for share in (doubted.mean(), *doubts.mean()))]


if __name__ == "__main__":
    run_command(picture_check)
