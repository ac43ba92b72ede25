"""How well `prepare` links copies of real images, and what that costs."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance
from scipy.ndimage import gaussian_filter
from typer import Option

from ciffnet import api
from tfrecords_tools._support.errors import listing
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, say, show_table
from tfrecords_tools.links import image_copies, signatures
from tfrecords_tools.links.groups import NO_PAIRS, connected
from tfrecords_tools.tables.table import read_table

Images = Annotated[Path, Option(help="A folder of JPEGs.")]
Table = Annotated[Path, Option(help="Their table.")]


def _cropped(image: Image.Image, shares: Iterable[float], rng: np.random.Generator) -> Image.Image:
    """These shares of the width and the height are cut off, and are divided at random between the sides."""
    width, height = (round(side * (1 - share)) for side, share in zip(image.size, shares, strict=True))
    left, top = (int(rng.integers(spare + 1)) for spare in (image.width - width, image.height - height))
    return image.crop((left, top, left + width, top + height))


def _resized(image: Image.Image, factor: float) -> Image.Image:
    return image.resize(
        (round(factor * image.width), round(factor * image.height)), Image.Resampling.BILINEAR
    )


def _turned(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.transpose(Image.Transpose(int(rng.integers(2, 5))))


KINDS: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "saved again": lambda image, rng: image,
    "resized": lambda image, rng: _resized(image, rng.uniform(0.5, 1.5)),
    "flipped": lambda image, rng: image.transpose(Image.Transpose(int(rng.integers(2)))),
    "turned": _turned,
    "brightened": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(1.1, 1.3)),
    "cropped by up to 15%": lambda image, rng: _cropped(image, rng.uniform(0, 0.15, 2), rng).resize(
        image.size
    ),
    "cropped by 15% and turned": lambda image, rng: _turned(_cropped(image, (0.15, 0.15), rng), rng),
}


def _lesions(images: Path, table: Path) -> pd.DataFrame:
    """The rows whose images are there, with a `lesion` for each, and their `file`."""
    files = {file.stem: file for file in images.rglob("*.jpg")}
    rows = read_table([table]).rows
    rows = rows[rows["image_name"].isin(files)].reset_index(drop=True)
    lesion = rows["lesion_id"].mask(rows["lesion_id"] == "", rows["image_name"])
    return rows.assign(lesion=lesion, file=rows["image_name"].map(files))


def found(
    images: Images,
    table: Table,
    out: Annotated[Path, Option(help="The folder to work in.")],
    count: Annotated[int, Option(help="How many images get one copy each.")] = 1000,
    seed: int = 1,
) -> None:
    """For each kind of copy, count those in their original's fold. Then compare AUCs with and without copies.

    The tables have no ids, so only the content can link. Every copy is saved at a JPEG quality of 50 to 95.
    """
    rng = np.random.default_rng(seed)
    rows = _lesions(images, table).sample(frac=1, random_state=seed).drop_duplicates("lesion")
    positives = rows[rows["target"] == 1][: count // 2]
    rows = pd.concat([positives, rows[rows["target"] == 0][: count - len(positives)]]).sample(
        frac=1, random_state=seed
    )
    originals = dict(zip(rows["image_name"], rows["file"], strict=True))
    labels = rows[["image_name", "target"]]
    both = pd.concat([labels, labels.assign(image_name="copy_of_" + labels["image_name"])])
    lines = []
    for kind in *KINDS, "mixed":
        (folder := out / kind).mkdir(parents=True)
        for name, file in originals.items():
            change = KINDS[rng.choice(list(KINDS)) if kind == "mixed" else kind]
            copy = change(Image.open(file).convert("RGB"), rng)
            copy.save(folder / f"copy_of_{name}.jpg", quality=int(rng.integers(50, 96)))
        copies = {file.stem: file for file in folder.glob("*.jpg")}
        records = api.prepare(originals | copies, both, folder / "records", size=128)
        first, second = np.split(records.rows[["lesion", "fold"]].to_numpy()[records.in_table_order()], 2)
        lines.append([kind, *(f"{share:.1%}" for share in (first == second).mean(axis=0))])
    show_table(["copy", "linked", "in its original's fold"], lines)

    # The set without copies gets the same folds, since other folds would move its AUC too.
    api.prepare(originals, labels.assign(fold=first[:, 1]), out / "originals/records", size=128)
    for name in "originals", "mixed":
        with brief():
            api.train(out / name / "records", out / name / "run", config="b0_frozen", size=128, phase=1)
        say(f"Cross-validated AUC, {name}: {api.evaluate(out / name / 'run')['auc']:.3f}")


def false_links(images: Images, table: Table) -> None:
    """Count the lesions that content links to another lesion. Some may be one lesion under two ids."""
    rows = _lesions(images, table)
    with TemporaryDirectory() as scratch:
        records = api.prepare(images, rows[["image_name"]], Path(scratch, "records"))
    rows["linked"] = records.rows["lesion"].to_numpy()[records.in_table_order()]
    wrong = rows[rows.groupby("linked")["lesion"].transform("nunique") > 1]
    say(f"{wrong['lesion'].nunique()} of {rows['lesion'].nunique():,} lesions are linked to another.")
    say(listing(wrong.groupby("linked")["image_name"].agg("=".join), 50))


def cost(images: Images, count: int = 1000, turns: int = 5) -> None:
    """Time `prepare` with and without linking, on these images enlarged to one megapixel."""
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "images")).mkdir()
        rng, files = np.random.default_rng(0), sorted(images.rglob("*.jpg"))[:count]
        for file in files:
            large = np.asarray(Image.open(file).convert("RGB").resize((1152, 864)))
            grain = rng.normal(0, 2, (864, 1152, 1))  # Without it, a file would be too quick to decode.
            Image.fromarray((large + grain).clip(0, 255).astype(np.uint8)).save(
                folder / file.name, quality=90
            )
        table = pd.DataFrame({"image_name": [file.stem for file in files]})

        def seconds(out: str) -> float:
            started = time.perf_counter()
            api.prepare(folder, table, Path(scratch, out))
            return time.perf_counter() - started

        ratios = []
        for turn in range(turns):
            linking = seconds(f"with{turn}")
            with (
                patch.object(signatures, "thumbnail", lambda square: np.zeros(0)),
                patch.object(signatures, "describe", lambda many: np.zeros(len(many), signatures.SIGNATURE)),
                patch.object(image_copies, "copies_among", lambda found: NO_PAIRS),
            ):
                ratios.append(linking / seconds(f"without{turn}"))
    say(
        f"With linking, `prepare` takes {median(ratios):.2f} times as long "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


def scaling(largest: int = 100_000) -> None:
    """Describe and search generated thumbnails, of which one in ten has a cropped and turned copy."""
    rng, side, lines = np.random.default_rng(0), signatures.SIDE, []
    y, x = np.mgrid[: 2 * side, : 2 * side] / side - 1

    def thumbnails() -> list[np.ndarray]:
        """Of a dark spot on grainy skin, and of its copy."""
        noise = rng.standard_normal(x.shape, np.float32)
        outline = np.hypot(x, y) + gaussian_filter(noise, 6) * 3 - rng.uniform(0.3, 0.7)
        grey = 150 + 50 * np.tanh(8 * outline) + 10 * gaussian_filter(noise.T, 1.5)
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
        copy = _turned(_cropped(image, rng.uniform(0, 0.15, 2), rng), rng).resize(image.size)
        return [signatures.thumbnail(one) for one in (image, copy)]

    for count in largest // 10, largest:
        copied = count // 10
        pairs = np.array([thumbnails() for _ in range(count - copied)])
        started = time.perf_counter()
        described = np.concatenate([signatures.describe(part) for part in (pairs[:, 0], pairs[:copied, 1])])
        lesion = connected(count, image_copies.copies_among(described))
        seconds, originals = time.perf_counter() - started, lesion[: count - copied]
        share = (lesion[:copied] == lesion[-copied:]).mean()
        lines.append([count, f"{seconds:.1f}", f"{share:.1%}", len(originals) - len(set(originals))])
    show_table(["images", "seconds", "copies found", "false links"], lines)


if __name__ == "__main__":
    run_command(found, false_links, cost, scaling)
