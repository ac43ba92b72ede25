import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data.loading import Images
from ciffnet.training.rivals import WithMasks

TABLE = pd.DataFrame({"image_name": list("abcd"), "patient_id": [1, 1, 2, 2], "target": [0, 1, 0, 1]})


@pytest.fixture
def folder(tmp_path):
    """White lesions on black. The masks are at half size, and d has none."""
    for n, (name, mask, value) in enumerate(
        [("a", "a_segmentation", 255), ("b", "B_Segmentation", 1), ("c", "c", 255), ("d", "", 0)]
    ):
        lesion = np.zeros((60, 100), np.uint8)
        lesion[10 + 4 * n : 36, 28:54] = 1
        Image.fromarray(255 * lesion).save(tmp_path / f"{name}.jpg")
        if mask:
            Image.fromarray(value * lesion[::2, ::2]).save(tmp_path / f"{mask}.png")
    return tmp_path


@pytest.mark.parametrize("geometry", ["crop", "squash"])
def test_masks_follow_their_images_through_geometry_and_augmentation(folder, geometry):
    records = api.prepare(folder, TABLE, folder / "out", masks=folder, size=48, folds=2, geometry=geometry)
    assert records.manifest.masks == 3 and records.mask(3) == b""
    assert set(np.unique(Image.open(io.BytesIO(records.mask(1))))) == {0, 255}
    config, rows = Config(size=32), np.tile(np.arange(3), 4)
    both = WithMasks(Images([records], config), [records], 32).take(rows, np.arange(12) * 3)
    lesion, mask = both[..., 0] > 127, both[..., 3] > 0.5
    assert ((lesion & mask).sum((1, 2)) / (lesion | mask).sum((1, 2))).min() > 0.8


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.eye(40) * 255, "a_segmentation.png: it has other proportions"),
        (np.random.default_rng(0).uniform(0, 255, (60, 100)), "looks like a photograph"),
    ],
)
def test_what_is_not_the_images_mask_is_refused(folder, image, message):
    Image.fromarray(image.astype(np.uint8)).save(folder / "a_segmentation.png")
    with pytest.raises(api.InputError, match=message):
        api.prepare(folder, TABLE, folder / "out", masks=folder, size=48, folds=2)
    (folder / "empty").mkdir()
    with pytest.raises(api.InputError, match="None of the 0 files in --masks"):
        api.prepare(folder, TABLE, folder / "out", masks=folder / "empty", size=48, folds=2)
