"""Copies of an image share its fold, and images that only look alike do not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from ciffnet import api
from ciffnet.data.synthetic import draw_lesion
from experiments.copies import KINDS
from tests.making import textured

CASES = Path(__file__).parents[2] / "cases"


def prepared(images, out, size=64, geometry="crop", **columns):
    """The records' rows, in the order of the images."""
    names = [f"image_{n}" for n in range(len(images))]
    table = pd.DataFrame({"image_name": names, "target": 0} | columns)
    records = api.prepare(dict(zip(names, images, strict=True)), table, out, size=size, geometry=geometry)
    return records.rows.iloc[records.in_table_order()].reset_index(drop=True)


def same_sets(one, other):
    return np.array_equal(pd.factorize(np.asarray(one))[0], pd.factorize(np.asarray(other))[0])


@pytest.mark.parametrize("size", [32, 384])
def test_four_forms_of_each_image_share_a_fold(tmp_path, size):
    table = pd.read_csv(CASES / "copies/table.csv")
    records = api.prepare(
        CASES / "copies", table[["image_name", "target"]], tmp_path / "out", folds=2, size=size
    )
    rows = records.rows.merge(table[["image_name", "made_from"]])
    assert same_sets(rows["lesion"], rows["made_from"]) and same_sets(rows["group"], rows["made_from"])
    assert (rows.groupby("made_from")["fold"].nunique() == 1).all() and rows["fold"].nunique() == 2


@pytest.mark.parametrize("geometry", ["crop", "squash"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_copy_is_found(tmp_path, kind, geometry):
    rng, originals = np.random.default_rng(0), [textured(n, (160, 120)) for n in range(20)]
    rows = prepared(
        [*originals, *(KINDS[kind](one, rng) for one in originals)], tmp_path / "out", 64, geometry
    )
    ours, copies = rows["lesion"][:20].to_numpy(), rows["lesion"][20:].to_numpy()
    assert len(set(ours)) == 20 and (ours == copies).sum() >= (18 if "crop" in kind else 20)


def test_many_copies_of_one_image_are_all_connected(tmp_path):
    rng, kinds = np.random.default_rng(0), list(KINDS.values())
    images = [kinds[n % len(kinds)](textured(seed), rng) for seed in range(5) for n in range(24)]
    assert same_sets(prepared(images, tmp_path / "out")["lesion"], np.arange(120) // 24)


@pytest.mark.parametrize("width", [128, 144, 171])
def test_a_centre_square_matches_its_squashed_frame(tmp_path, width):
    frames = [textured(n, (width, 96)) for n in range(10)]
    squares = [one.resize((96, 96), box=(width / 2 - 48, 0, width / 2 + 48, 96)) for one in frames]
    rows = prepared([*(one.resize((128, 128)) for one in frames), *squares], tmp_path / "out")
    squashed, cropped = np.split(rows["lesion"].to_numpy(), 2)
    assert len(set(squashed)) == 10 and (squashed == cropped).sum() >= 9


@pytest.mark.parametrize("size", [32, 64])
def test_generated_lesions_that_look_alike_are_told_apart(tmp_path, size):
    rng = np.random.default_rng(0)
    images = [draw_lesion(1, False, np.array([226, 188, 168]), size, rng) for _ in range(400)]
    assert prepared(images, tmp_path / "out", size)["group"].nunique() == 400


@pytest.mark.parametrize("noise", [0, 4])
@pytest.mark.parametrize("shape", ["disc", "blob", "ramp", "blank"])
def test_images_with_too_little_detail_are_no_copies_of_each_other(tmp_path, shape, noise):
    rng = np.random.default_rng(0)

    def draw():
        y, x = np.mgrid[:128, :128] - rng.uniform(58, 70, (2, 1, 1))
        distance = np.hypot(x, y) / rng.uniform(20, 40)
        shades = {
            "disc": distance < 1,
            "blob": np.exp(-(distance**2)),
            "ramp": (x + 70) / 140,
            "blank": 0 * x,
        }
        skin, lesion = rng.integers(150, 230, 3), rng.integers(20, 120, 3)
        colours = skin + (lesion - skin) * shades[shape][..., None] + rng.normal(0, noise, (128, 128, 3))
        return Image.fromarray(colours.clip(0, 255).astype(np.uint8))

    assert prepared([draw() for _ in range(40)], tmp_path / "out")["group"].nunique() == 40


def test_a_frame_that_all_images_share_does_not_chain_them_together(tmp_path):
    images, frame = [textured(n) for n in range(120)], textured(999)
    window = Image.new("L", frame.size)
    ImageDraw.Draw(window).ellipse((19, 19, 77, 77), fill=255)
    rows = prepared([Image.composite(one, frame, window) for one in images], tmp_path / "out")
    assert rows["group"].value_counts().max() <= 10


def test_a_tables_own_folds_may_not_split_copies(tmp_path):
    images = [textured(0), textured(1), textured(2), textured(0).transpose(Image.Transpose.ROTATE_90)]
    with pytest.raises(api.InputError, match="image_0 in fold 0, image_3 in fold 1"):
        prepared(images, tmp_path / "out", fold=[0, 0, 1, 1])
    assert prepared(images, tmp_path / "out", fold=[0, 1, 1, 0])["fold"].tolist() == [0, 1, 1, 0]


def test_real_copies_are_found_and_nothing_else(sample_data, tmp_path):
    rng, kinds = np.random.default_rng(0), list(KINDS.values())
    images = [Image.open(file).convert("RGB") for file in sorted(sample_data.glob("isic2020/images/*"))[:200]]
    copies = [kinds[n % len(kinds)](image, rng) for n, image in enumerate(images)]
    lesion = prepared([*images, *copies], tmp_path / "out", 128)["lesion"].to_numpy()
    assert len(set(lesion[:200])) == 200 and (lesion[:200] == lesion[200:]).sum() >= 196
