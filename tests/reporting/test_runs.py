"""`evaluate --run` and the pages, on the stored run."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.reporting import tables
from tests.making import textured

STORED = Path(__file__).parents[1] / "fixtures/v1"
CASES = Path(__file__).parent / "cases"
RUN = {"run": STORED / "run"}
FILE = {"predictions": CASES / "per-class.csv", "table": CASES / "labels.csv"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (RUN | {"positive": "malignant"}, "holds labels of --positive melanoma"),
        (RUN | {"columns": {"score": "masked"}}, "--column has a use only with --predictions"),
        (RUN | {"allow_missing": True}, "--allow-missing has a use only"),
        (FILE | {"columns": ["score=mine"]}, "`columns` needs a dict, not a list"),
        (FILE | {"phase": 2}, "--phase has a use only with --run"),
        (FILE | {"records": STORED / "records"}, "--records has a use only"),
        (FILE | {"positive": "Melanoma"}, "must be melanoma or malignant, not 'Melanoma'"),
    ],
)
def test_no_argument_is_ignored(arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.evaluate(**arguments)


def test_the_report_with_few_patients_and_then_damaged_attention(tmp_path, capsys):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    page, attention = tmp_path / "report.html", tmp_path / "run/fold0/phase3/attention.npz"
    result = api.evaluate(
        tmp_path / "run", report=page, gallery=True, positive="melanoma", records=tmp_path / "records"
    )
    text = page.read_text()
    assert result["auc_ci"] is None and "No intervals: with fewer than" in text
    assert "<h3>Context " in text and "<figcaption>attention " in text
    assert "Right" not in text and "% positive" not in text
    attention.write_bytes(attention.read_bytes()[:200])
    assert api.evaluate(tmp_path / "run", report=page, gallery=True) == result
    assert f"{attention} is missing or damaged" in capsys.readouterr().err
    assert "The gallery is not whole" in page.read_text()


def test_a_report_has_images_names_and_patients_only_when_asked(tmp_path):
    page, rows = tmp_path / "report.html", pd.read_csv(STORED / "run/images.csv")
    for asked in False, True:
        api.evaluate(STORED / "run", report=page, resamples=100, **({"gallery": True} if asked else {}))
        text = page.read_text(encoding="utf-8")
        assert ("data:image/jpeg" in text) == asked
        for column in "image_name", "patient_id":
            assert any(name in text for name in rows[column]) == asked
    with pytest.raises(api.InputError, match="--gallery adds to"):
        api.evaluate(STORED / "run", gallery=True)


def test_a_name_that_is_a_signed_number_stays_as_typed_and_a_formula_does_not(tmp_path):
    names = ["-3205742176803893704", "+17", "-1.5e3", "-1+1", "=A1"]
    for n, name in enumerate(names):
        textured(n).save(tmp_path / f"{name}.png")
    api.predict(
        STORED / "run", images=tmp_path, table=pd.DataFrame({"image": names}), out=tmp_path / "out.csv"
    )
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)["image_name"].tolist()
    assert written == [*names[:3], "'-1+1", "'=A1"]


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_pages_have_heat_maps_only_when_asked(command, tmp_path):
    page, function = tmp_path / "page.html", getattr(api, command)
    for asked in False, True:
        function(STORED / "run", records=STORED / "records", report=page, heat_maps=asked)
        assert ('class="heat h' in page.read_text(encoding="utf-8")) == asked
    with pytest.raises(api.InputError, match="--heat-maps adds to"):
        function(STORED / "run", records=STORED / "records", heat_maps=True)


def test_a_list_of_files_is_scored_in_its_order_as_their_folder_is(tmp_path):
    for shade, name in enumerate("abc"):
        Image.new("L", (32, 32), 100 * shade).save(tmp_path / f"{name}.png")
    expected = api.predict(STORED / "run", images=tmp_path).iloc[[2, 0, 1]].reset_index(drop=True)
    found = api.predict(STORED / "run", images=[tmp_path / f"{name}.png" for name in "cab"])
    pd.testing.assert_frame_equal(found, expected)


def test_one_patient_is_named_in_plain_words(tmp_path):
    page, table = tmp_path / "patient.html", pd.DataFrame({"image_name": ["a", "b"], "patient_id": "patient"})
    for shade, name in enumerate(table["image_name"]):
        Image.new("RGB", (32, 32), (200 * shade, 90, 60)).save(tmp_path / f"{name}.png")
    api.predict(STORED / "run", images=tmp_path, table=table, report=page)
    assert (
        "<h1>Lesions of one patient" in page.read_text() and "patient patient" not in page.read_text().lower()
    )
    pd.read_csv(FILE["table"]).assign(patient_id="p").to_csv(tmp_path / "table.csv", index=False)
    assert "12 images of 1 patient," in tables.headline(
        api.evaluate(**FILE | {"table": tmp_path / "table.csv"})
    )
