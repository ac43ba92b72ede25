import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from ciffnet.inference.resizing import as_stored
from tfrecords_tools import pixels


@pytest.mark.parametrize("geometry", ["crop", "squash"])
def test_the_graph_gives_the_very_pixels_of_prepare(geometry):
    rng, graph = (
        np.random.default_rng(0),
        tf.function(lambda jpeg: as_stored(jpeg, 48, geometry), autograph=False),
    )
    for number, sides in enumerate(
        [(48, 48), (20, 31), (95, 70), (131, 97), (203, 399), (1001, 803), (640, 480)]
    ):
        coarse = Image.fromarray(rng.integers(0, 256, (19, 23, 3), np.uint8)).resize(sides, Image.NEAREST)
        file = io.BytesIO()
        coarse.convert("L" if number == 2 else "RGB").save(
            file, "PNG" if number == 3 else "JPEG", subsampling=number % 3
        )
        stored = pixels.encode(pixels.square(file.getvalue(), 48, geometry))
        np.testing.assert_array_equal(
            graph(tf.constant(file.getvalue())), tf.io.decode_jpeg(stored), str(sides)
        )
