"""How well the near-duplicate test finds copies of real images, and how its search scales."""

import io
import time
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from typer import Option

from ciffnet_support.errors import listing
from ciffnet_support.program import run_command
from ciffnet_support.terminal import say, show_table
from tfrecords_tools import pixels, sources
from tfrecords_tools.near_duplicates import FRAMING_WIDTHS, Signatures, matches, signatures
from tfrecords_tools.table import read_table

_KINDS = ("resized", "re-encoded", "resized and re-encoded", "centre square against squashed")
_SIZES = (32, 64, 128, 224, 384)
_FILTERS = (
    Image.Resampling.BILINEAR,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
    Image.Resampling.BOX,
)


def _stored_pair(data: bytes, kind: str, rng: np.random.Generator) -> tuple[bytes, bytes]:
    """An image and a copy of it as `prepare` stores them, each at a random size."""
    image = Image.open(io.BytesIO(data)).convert("RGB")
    geometry: pixels.Geometry = "crop" if rng.random() < 0.5 else "squash"
    if "resized" in kind:
        scale = rng.uniform(0.5, 1.5)
        image = image.resize((round(image.width * scale), round(image.height * scale)), rng.choice(_FILTERS))
    if kind == _KINDS[3]:
        geometry = "squash"
        width = image.width * rng.choice(FRAMING_WIDTHS[1:])
        box = ((image.width - width) / 2, 0, (image.width + width) / 2, image.height)
        image = image.resize((image.height, image.height), Image.Resampling.LANCZOS, box)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(50, 91)) if "re-encoded" in kind else 95)
    first, second = (pixels.square(one, int(rng.choice(_SIZES)), geometry) for one in (data, file.getvalue()))
    return pixels.encode(first), pixels.encode(second)


def accuracy(
    images: Annotated[Path, Option(help="A folder or zip file of images.")],
    table: Annotated[Path, Option(help="A table with their lesion_id.")],
    copies: Annotated[int, Option(help="How many of them to copy.")] = 2000,
) -> None:
    """Count the copies that are found, and the images that match another of the set."""
    rng = np.random.default_rng(0)
    with sources.open_source(images) as files:
        names, contents = [file.path.stem for file in files], [file.read() for file in files]
    lesions = read_table([table], None).rows.set_index("image_name")["lesion_id"]
    lesion = lesions[names].to_numpy()
    copied = rng.permutation(len(names))[:copies]
    kinds = np.resize(_KINDS, len(copied))
    pairs = {row: _stored_pair(contents[row], kind, rng) for row, kind in zip(copied, kinds, strict=True)}
    stored = [
        pairs[row][0] if row in pairs else pixels.encode(pixels.square(data, 128, "squash"))
        for row, data in enumerate(contents)
    ]
    originals = signatures(stored.__getitem__, len(stored))
    again = signatures(lambda number: pairs[copied[number]][1], len(copied))
    found = matches(originals, again)
    original, copy = found.T
    hit = np.isin(np.arange(len(copied)), copy[original == copied[copy]])
    lines = [[kind, (kinds == kind).sum(), hit[kinds == kind].sum()] for kind in _KINDS]
    show_table(["copy", "made", "found"], [*lines, ["all", len(hit), hit.sum()]])
    within = matches(originals, originals)
    within = within[within[:, 0] < within[:, 1]]
    wrong = lesion[within[:, 0]] != lesion[within[:, 1]]
    for whose, part in ("their own lesion", within[~wrong]), ("another lesion", within[wrong]):
        say(f"{len(np.unique(part))} of {len(names)} images match an image of {whose}.")
        say(listing(f"{names[one]}={names[other]}" for one, other in part))


def scaling(largest: int = 100_000) -> None:
    """Search two sets of generated signatures, in which one picture in ten has a noisy copy."""
    rng = np.random.default_rng(0)
    lines = []
    # As in real pictures, a few directions hold most of the variance, so that outlines crowd together.
    spread = (1 / np.sqrt(np.arange(1, 64))).astype(np.float32)
    for count in largest // 8, largest // 4, largest // 2, largest:
        shape = (2, count, len(FRAMING_WIDTHS))
        copied = count // 10
        outline = rng.standard_normal((*shape, 63), np.float32) * spread
        outline[1, :copied] = outline[0, :copied] + rng.normal(0, 0.02, outline[0, :copied].shape)
        outline /= np.linalg.norm(outline, axis=3, keepdims=True)
        lighter = rng.integers(0, 2**64, (*shape, 1, 15), np.uint64)
        lighter[1, :copied] = lighter[0, :copied]
        detail = np.concatenate([lighter, ~lighter], axis=3)
        sets = list(map(Signatures, outline, detail, np.zeros(shape)))
        started = time.process_time()
        found = matches(sets[0], sets[1])
        right = int((found[:, 0] == found[:, 1]).sum())
        lines.append([count, f"{time.process_time() - started:.1f}", f"{right}/{copied}", len(found) - right])
    show_table(["pictures in each set", "CPU seconds", "copies found", "wrong"], lines)


if __name__ == "__main__":
    run_command(accuracy, scaling)
