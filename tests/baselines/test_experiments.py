import json
import os
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from PIL import Image
from threadpoolctl import threadpool_info

from ciffnet import api
from ciffnet.baselines import colour_features, ph2_tables, solver
from ciffnet.baselines.cross_validation import cross_validate
from ciffnet.baselines.features import make_extractor
from ciffnet.data.synthetic import draw_lesion
from tests.baselines.examples import assert_example_runs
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
    with pytest.raises(api.InputError, match="holds features"):
        api.baselines(records=records.path, out=tmp_path / "out")


def test_a_backbones_instances_are_the_cells_of_its_map():
    images, features = np.zeros((2, 224, 224, 3)), make_extractor("tiny", 0)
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
    splits = []

    def watched(methods, folds, *arguments, **options):
        splits.append(folds)
        return cross_validate(methods, folds, *arguments, **options)

    monkeypatch.setattr(ph2_tables, "cross_validate", watched)
    monkeypatch.chdir(ph2.parent)
    assert_example_runs(api.ph2_baselines)
    frame = pd.read_csv("ph2/tables.csv")
    assert (frame.query("protocol != 'published' and method != 'DC-SMIL'")["correctness"] > 90).all()
    assert "| MIL-RL | published | 86.25 | 91.08 |" in (tmp_path / "ph2/tables.md").read_text()
    assert (tmp_path / "ph2/regions.png").exists()
    paper, clean, _ = splits  # melanomas are rows 30-39, and their twins 40-49
    assert any(row + 10 in fold.train for fold in paper for row in fold.test if 30 <= row < 40)
    for fold in clean:
        twins = {row + 10 for row in fold.train if 30 <= row < 40}
        assert fold.test.max() < 40 and twins == set(fold.train[fold.train >= 40])


def test_a_missing_ph2_image_is_named(ph2, tmp_path):
    shutil.rmtree(ph2 / "PH2 Dataset images/IMD007")
    with pytest.raises(api.InputError, match="IMD007"):
        api.ph2_baselines(ph2, tmp_path / "out")


def test_baselines_use_the_records_folds_and_the_extra_data(cohort, trained, tmp_path):
    extra = make_records(tmp_path, 4, seed=3, prefix="EXTRA")
    found = api.baselines(records=cohort / "records", out=tmp_path / "out", extra=extra.path)
    known = ["image_name", "patient_id", "fold", "label"]
    assert set(found) == {"DC-SMIL", "MIL-RL", "SVM", "SVM-RBF", "mi-SVM"}
    assert all(frame[known].equals(trained.predictions(1)[known]) for frame in found.values())
    sizes = [
        fold["training_images"]
        for fold in json.loads((tmp_path / "out/choices.json").read_text())["folds"]["SVM"]
    ]
    assert sizes == [(trained.images["fold"] != fold).sum() + len(extra) for fold in (0, 1)]


def test_the_example_of_baselines_runs_and_changes_nothing_in_the_process(cohort, tmp_path, monkeypatch):
    def state():
        threads = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return dict(os.environ), np.random.get_state(), list(warnings.filters), threads

    shutil.copytree(cohort / "records", tmp_path / "records/train")
    monkeypatch.chdir(tmp_path)
    before = state()
    for backend in "sequential", "loky":
        with parallel_config(backend):
            assert_example_runs(api.baselines)
    np.testing.assert_equal(state(), before)


def test_a_method_whose_solver_does_not_converge_is_named(cohort, tmp_path, monkeypatch, capsys):
    with parallel_config("sequential"):  # Worker processes would not see the patch.
        api.baselines(records=cohort / "records", out=tmp_path)
        assert "converge" not in capsys.readouterr().err
        monkeypatch.setattr(solver, "_MAX_STEPS", 3)
        with pytest.warns(api.CiffnetWarning, match="converge") as caught:
            api.baselines(records=cohort / "records", out=tmp_path)
    named = {str(warning.message).partition("'")[0] for warning in caught}
    assert named == {"DC-SMIL", "MIL-RL", "SVM", "mi-SVM"}
