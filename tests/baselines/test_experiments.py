import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.baselines import colour_features, ph2_tables, selection
from ciffnet.baselines.features import describer
from ciffnet.baselines.ph2 import read_ph2
from ciffnet.data.synthetic import draw_lesion
from tests.making import make_records, odd_vectors


def test_colour_features_follow_their_definition():
    image = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)

    def cell(row, column):
        block = image[32 * row : 32 * row + 32, 32 * column : 32 * column + 32].reshape(-1, 3) / 255
        return np.append(block.mean(axis=0), block.var(axis=0))

    expected = [cell(1, 2), *(cell(*place) - cell(1, 2) for place in [(0, 2), (2, 2), (1, 1), (1, 3)])]
    assert colour_features(image).shape == (4, 30)
    np.testing.assert_allclose(colour_features(image)[1], np.concatenate(expected), atol=1e-9)


def test_colour_features_are_the_same_in_any_units_or_refuse_them():
    image = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    for form in image / 255, image.astype(np.uint16) * 257:
        np.testing.assert_allclose(colour_features(form), colour_features(image), atol=1e-9)
    grey = image[..., 0]
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    np.testing.assert_allclose(colour_features(deep), colour_features(np.dstack([grey] * 3)))
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        colour_features(image.astype(float))


def test_records_of_features_are_refused(tmp_path):
    table, vectors = odd_vectors(20, 4)
    records = api.prepare(features=vectors, table=table, out=tmp_path / "records", folds=2)
    with pytest.raises(api.InputError, match="holds features, and the baselines look at regions"):
        api.baselines(records=records.path, out=tmp_path / "out")


def test_a_backbones_instances_are_the_cells_of_its_map():
    images, features = np.zeros((2, 224, 224, 3)), describer("tiny", 0)
    images[1, 70:90, 180:200] = 1
    plain, marked = features.bags(images.__getitem__, 2)
    assert features.cells[np.abs(marked - plain).sum(axis=1).argmax()] == (1, 3)


@pytest.fixture
def ph2(tmp_path):
    """Generated images in PH2's layout."""
    rng = np.random.default_rng(0)
    lines = ["||   Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Streaks ||"]
    for n, diagnosis in enumerate([0] * 10 + [1] * 20 + [2] * 10):
        folder = tmp_path / "PH2Dataset/PH2 Dataset images" / f"IMD{n:03}" / f"IMD{n:03}_Dermoscopic_Image"
        folder.mkdir(parents=True)
        draw_lesion(2 * diagnosis, False, np.array([226, 188, 168]), 32, rng).save(folder / f"IMD{n:03}.bmp")
        (folder.parent / f"IMD{n:03}_lesion.bmp").write_bytes(b"a mask")
        lines.append(f"|| IMD{n:03} ||      || {diagnosis} ||  0 | A ||")
    lines += ["", "Legends for Clinical Diagnosis: ", "   0 - Common Nevus;"]
    (tmp_path / "PH2Dataset/PH2_dataset.txt").write_text("\r\n".join(lines))
    return tmp_path / "PH2Dataset"


def test_ph2_tables_and_their_protocols(ph2, tmp_path, monkeypatch):
    seen = []

    def watched(trials, *arguments):
        seen.append(trials)
        return selection.run_trials(trials, *arguments)

    monkeypatch.setattr(ph2_tables, "run_trials", watched)
    frame = api.ph2_baselines(ph2, tmp_path / "out", repeats=1)
    assert (frame.query("protocol != 'published' and method != 'DC-SMIL'")["correctness"] > 90).all()
    assert "| MIL-RL | published | 86.25 | 91.08 |" in (tmp_path / "out/tables.md").read_text()
    assert (tmp_path / "out/regions.png").exists()
    paper, clean, _ = seen  # melanomas are rows 30-39, and their twins 40-49
    assert any(row + 10 in trial.train for trial in paper for row in trial.test if 30 <= row < 40)
    for trial in clean:
        assert trial.test.max() < 40 and {r + 10 for r in trial.train if 30 <= r < 40} == set(
            trial.train[trial.train >= 40]
        )


def test_a_missing_ph2_image_is_named(ph2):
    shutil.rmtree(ph2 / "PH2 Dataset images/IMD007")
    with pytest.raises(api.InputError, match="lacks the images IMD007"):
        read_ph2(ph2)


def test_baselines_use_the_records_folds_and_the_extra_data(cohort, trained, tmp_path):
    extra = make_records(tmp_path, 4, seed=3, prefix="EXTRA")
    found = api.baselines(records=cohort / "records", out=tmp_path / "out", extra=extra.path)
    known = ["image_name", "patient_id", "fold", "label"]
    assert set(found) == set(selection.METHODS)
    assert all(frame[known].equals(trained.predictions(1)[known]) for frame in found.values())
    sizes = [
        fold["training_images"]
        for fold in json.loads((tmp_path / "out/choices.json").read_text())["folds"]["SVM"]
    ]
    assert sizes == [(trained.images["fold"] != fold).sum() + len(extra) for fold in (0, 1)]
