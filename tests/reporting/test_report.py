"""The HTML report, its gallery, and the tables that it shares with the terminal."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.reporting import gallery, tables
from tests.evaluation.making import FILE, FIXTURES, scored

STORED = FIXTURES / "v1"


@pytest.fixture
def any_move(monkeypatch):
    """The stored run's context moves its scores too little for the gallery to show them."""
    monkeypatch.setattr(gallery, "SMALLEST_MOVE", 1e-9)


def test_the_gallery_leaves_out_scores_that_context_hardly_moved(tmp_path, request):
    def moves():
        api.evaluate(STORED / "run", report=tmp_path / "report.html", gallery=True, resamples=100)
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        pairs = re.findall(r"([\d.]+)</b> with context, ([\d.]+) without", page)
        return [abs(float(score) - float(alone)) for score, alone in pairs]

    assert moves() == []
    request.getfixturevalue("any_move")
    assert 0 < max(moves()) < 0.05


def test_the_report_with_few_patients_and_then_damaged_attention(tmp_path, capsys, any_move):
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
    assert "The gallery is incomplete" in page.read_text()


def test_a_report_has_images_names_and_patients_only_when_asked(tmp_path, any_move):
    page, rows = tmp_path / "report.html", pd.read_csv(STORED / "run/images.csv")
    for asked in False, True:
        api.evaluate(STORED / "run", report=page, resamples=100, **({"gallery": True} if asked else {}))
        text = page.read_text(encoding="utf-8")
        assert ("data:image/jpeg" in text) == asked
        for column in "image_name", "patient_id":
            assert any(name in text for name in rows[column]) == asked
    with pytest.raises(api.InputError, match="--gallery adds to"):
        api.evaluate(STORED / "run", gallery=True)


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_pages_have_heat_maps_only_when_asked(command, tmp_path):
    page, function = tmp_path / "page.html", getattr(api, command)
    for asked in False, True:
        function(STORED / "run", records=STORED / "records", report=page, heat_maps=asked)
        assert ('class="heat h' in page.read_text(encoding="utf-8")) == asked
    with pytest.raises(api.InputError, match="--heat-maps adds to"):
        function(STORED / "run", records=STORED / "records", heat_maps=True)


def test_the_gallery_has_siblings_without_weights_where_the_fusion_gives_none(tmp_path, any_move):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    page, attention = tmp_path / "report.html", tmp_path / "run/fold0/phase3/attention.npz"
    stored = dict(np.load(attention))
    np.savez(attention, **stored | {"weights": np.full_like(stored["weights"], np.nan)})
    api.evaluate(tmp_path / "run", report=page, gallery=True, records=tmp_path / "records", resamples=100)
    cases = page.read_text(encoding="utf-8").split("context moved most")[-1].split("<h2>")[0]
    assert '<div class="siblings">\n<figure>' in cases
    assert "attention" not in cases and "nan" not in cases


def test_users_text_stays_text_in_pages(trained, cohort, tmp_path):
    table = pd.read_csv(cohort / "table.csv").assign(
        patient_id='<b id="x">', sex="male", age_approx=50, anatom_site_general_challenge="<i>"
    )
    table.loc[:20, "anatom_site_general_challenge"] = "torso"
    table.to_csv(tmp_path / "table.csv", index=False)
    scores = np.random.default_rng(0).normal(table["target"])
    api.evaluate(predictions=scores, table=table, resamples=100, report=tmp_path / "a.html")
    api.predict(
        trained.path,
        images=cohort / "images",
        table=tmp_path / "table.csv",
        fold=0,
        report=tmp_path / "b.html",
    )
    first, second = ((tmp_path / name).read_text() for name in ("a.html", "b.html"))
    assert "site: &lt;i&gt;" in first and "<i>" not in first
    assert "Patient &lt;b id=" in second and "<b id" not in second


@pytest.mark.parametrize(("positives", "digits"), [(12, 2), (300, 3)])
def test_the_text_has_fewer_digits_on_fewer_melanomas_and_the_data_has_all(positives, digits):
    given = scored(positives, 5 * positives)
    result = api.evaluate(**given)
    expected = roc_auc_score(given["table"]["target"], given["predictions"])
    assert result["auc"] == pytest.approx(expected, abs=1e-12)
    shown = tables.evaluation_tables(result)
    assert shown["controls"].rows[0][1].startswith(f"{expected:.{digits}f} (")
    assert not re.search(r"\.\d{4}", str([table.rows for table in shown.values()]))


@pytest.mark.parametrize("name", ["r.pdf", "r.PDF", "r.html.txt", "r.png"])
@pytest.mark.parametrize("command", ["evaluate", "compare", "predict"])
def test_a_report_under_another_formats_ending_is_refused_before_any_work(command, name, tmp_path):
    # Work would begin with these inputs, and would end in another message.
    absent = tmp_path / "absent"
    inputs = {"run": STORED / "run", "images": absent} if command == "predict" else {"run": absent}
    with pytest.raises(api.InputError, match=r"--report writes HTML.* Give --report .*\.html\. "):
        getattr(api, command)(**inputs, report=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_one_patient_is_counted_in_the_singular():
    result = api.evaluate(**FILE | {"table": pd.read_csv(FILE["table"]).assign(patient_id="p")})
    assert "12 images of 1 patient," in tables.headline(result)
