import io

import numpy as np
import pytest
from PIL import Image

from ciffnet.data.synthetic import draw_lesion
from tfrecords_tools import near_duplicates, pixels
from tfrecords_tools.near_duplicates import matches, signatures


def stored(images, size, geometry="squash", quality=95):
    jpegs = []
    for image in images:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        jpegs.append(pixels.encode(pixels.square(file.getvalue(), size, geometry)))
    return signatures(jpegs.__getitem__, len(jpegs), min(size, near_duplicates.SIDE))


@pytest.mark.parametrize("size", [16, 32])
def test_generated_lesions_that_look_alike_are_told_apart(size):
    rng = np.random.default_rng(0)
    images = [draw_lesion(1, False, np.array([226, 188, 168]), 32, rng) for _ in range(400)]
    assert matches(stored(images[:210], size), stored(images[200:], size)).tolist() == [
        [200 + n, n] for n in range(10)
    ]


@pytest.mark.parametrize("width", [128, 144, 171])
def test_a_centre_square_matches_its_squashed_frame_in_either_set(width):
    rng = np.random.default_rng(0)
    frames = [
        Image.fromarray(rng.integers(80, 200, (24, 32, 3), np.uint8)).resize((width, 96)) for _ in range(20)
    ]
    squashed, cropped = stored(frames, 200), stored(frames, 64, "crop", quality=60)
    assert (
        matches(squashed, cropped).tolist()
        == matches(cropped, squashed).tolist()
        == [[n, n] for n in range(20)]
    )


def test_blank_pictures_match_nothing_and_crowds_cost_no_more_than_others():
    blank = stored([Image.new("RGB", (32, 32), (shade,) * 3) for shade in (0, 90, 255)], 32)
    assert not len(matches(blank, blank))
    crowd = np.ones((5000, 63), np.float32)
    assert len(near_duplicates._candidates(crowd, crowd)) < 100 * len(crowd)


@pytest.mark.parametrize("noise", [0, 4])
@pytest.mark.parametrize("shape", ["disc", "blob", "ramp"])
def test_pictures_with_too_little_detail_are_no_copies_of_each_other(shape, noise):
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:128, :128] - 63.5

    def draw():
        distance = np.hypot(x, y) / rng.uniform(20, 40)
        shade = {"disc": distance < 1, "blob": np.exp(-(distance**2)), "ramp": (x + 64) / 128}[shape]
        skin, lesion = rng.integers(150, 230, 3), rng.integers(20, 120, 3)
        colours = skin + (lesion - skin) * shade[..., None] + rng.normal(0, noise, (128, 128, 3))
        return Image.fromarray(colours.clip(0, 255).astype(np.uint8))

    assert not len(matches(*(stored([draw() for _ in range(30)], 64) for _ in range(2))))


def test_real_copies_are_found_and_nothing_else(sample_data):
    images = [Image.open(file).convert("RGB") for file in sorted(sample_data.glob("isic2020/images/*"))[:200]]
    found = matches(
        stored(images, 128), stored([image.resize((180, 180)) for image in images], 96, quality=75)
    )
    assert len(found) >= 198 and (found[:, 0] == found[:, 1]).all()
