import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.inference import ensemble
from tests.making import textured

STORED = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture(scope="module")
def expected(trained, cohort):
    return api.predict(trained.path, records=cohort / "records", fold=0).set_index("image_name")["target"]


def test_images_equal_records_and_the_out_of_fold_scores(trained, cohort, expected, tmp_path):
    out = tmp_path / "submission.csv"
    api.predict(trained.path, images=cohort / "images", table=cohort / "table.csv", fold=0, out=out)
    written, held = pd.read_csv(out), trained.predictions(3)
    assert list(written) == ["image_name", "target"]
    assert written["image_name"].equals(pd.read_csv(cohort / "table.csv")["image_name"])
    np.testing.assert_allclose(written["target"], expected, rtol=1e-12)
    np.testing.assert_allclose(held["target"], expected[held["image_name"]], atol=1e-5)


def test_row_order_names_and_other_patients_change_nothing(trained, cohort, expected, tmp_path, monkeypatch):
    table = pd.read_csv(cohort / "table.csv")
    table = table[table["patient_id"].isin(table["patient_id"].value_counts().index[:5])].sample(
        frac=1, random_state=0
    )
    assert table["patient_id"].value_counts().max() > 11
    for n, name in enumerate(table["image_name"]):
        shutil.copy(cohort / "images" / f"{name}.jpg", tmp_path / f"{n}.jpg")
    table.assign(image_name=range(len(table))).to_csv(tmp_path / "table.csv", index=False)
    monkeypatch.setattr(ensemble, "_VIEWS_AT_ONCE", 20)
    found = api.predict(trained.path, images=tmp_path, table=tmp_path / "table.csv", fold=0)
    np.testing.assert_allclose(found["target"], expected[table["image_name"]], atol=1e-5)

    few = {"fold": 0, "context": 3}  # Beyond the limit, it matters which siblings are chosen.
    sampled = api.predict(trained.path, records=cohort / "records", **few).set_index("image_name")["target"]
    found = api.predict(trained.path, images=tmp_path, table=tmp_path / "table.csv", **few)
    np.testing.assert_allclose(found["target"], sampled[table["image_name"]], atol=1e-5)


def test_folds_are_averaged_each_at_its_last_phase(trained, cohort, expected):
    other, both = (
        api.predict(trained.path, records=cohort / "records", fold=f)["target"] for f in (1, "all")
    )
    np.testing.assert_allclose(both, (other + expected.to_numpy()) / 2, atol=1e-6)


def test_no_context_is_the_masked_score(trained, cohort):
    found = api.predict(trained.path, records=cohort / "records", fold=0, context=0)
    both = trained.predictions(3).merge(found, on="image_name")
    np.testing.assert_allclose(both["masked"], both["target_y"], atol=1e-5)
    assert np.abs(both["masked"] - both["target_x"]).max() > 1e-3


def test_tta_is_the_mean_over_flips_and_turns(trained, tmp_path):
    """Blocks of 8×8 plain pixels come through JPEG alike in every orientation."""
    blocks = np.random.default_rng(0).integers(0, 255, (4, 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    for n in range(8):
        Image.fromarray(np.rot90(blocks[:: 1 - 2 * (n % 2)], n // 2)).save(tmp_path / f"{n}.png")
    plain, averaged = (
        api.predict(trained.path, images=tmp_path, fold=0, phase=1, tta=n)["target"] for n in (1, 8)
    )
    assert np.ptp(plain) > 1e-3
    np.testing.assert_allclose(averaged, plain.mean(), atol=1e-5)


def test_a_patient_with_10000_lesions(trained, tmp_path):
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (10_000, 4, 4, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{n}.bmp")
    scores = api.predict(trained.path, images=tmp_path, fold=0)["target"]
    assert len(scores) == 10_000 and scores.between(0, 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": 1, "phase": 3}, "has not trained fold 1 to phase 3"),
        ({"tta": 9}, "--tta"),
        ({"context": -1}, "--context"),
        ({"images": "."}, "either --records, or --images"),
        ({"out": "."}, "is a folder"),
        ({"report": "a.html", "patient": "nobody"}, "no patient 'nobody'"),
    ],
)
def test_bad_requests(trained, cohort, options, message):
    with pytest.raises(api.InputError, match=message):
        api.predict(trained.path, records=cohort / "records", **options)


def test_another_geometry_is_refused(trained, cohort, tmp_path):
    api.prepare(cohort / "images", cohort / "table.csv", tmp_path / "squashed", size=32, geometry="squash")
    with pytest.raises(api.InputError, match="--geometry squash"):
        api.predict(trained.path, records=tmp_path / "squashed")


def test_a_name_that_is_a_signed_number_stays_as_typed_and_a_formula_does_not(tmp_path):
    names = ["-3205742176803893704", "+17", "-1.5e3", "-1+1", "=A1"]
    for n, name in enumerate(names):
        textured(n).save(tmp_path / f"{name}.png")
    api.predict(
        STORED / "run", images=tmp_path, table=pd.DataFrame({"image": names}), out=tmp_path / "out.csv"
    )
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)["image_name"].tolist()
    assert written == [*names[:3], "'-1+1", "'=A1"]


def test_a_list_of_files_is_scored_in_its_order_as_their_folder_is(tmp_path):
    for shade, name in enumerate("abc"):
        Image.new("L", (32, 32), 100 * shade).save(tmp_path / f"{name}.png")
    expected = api.predict(STORED / "run", images=tmp_path).iloc[[2, 0, 1]].reset_index(drop=True)
    found = api.predict(STORED / "run", images=[tmp_path / f"{name}.png" for name in "cab"])
    pd.testing.assert_frame_equal(found, expected)
