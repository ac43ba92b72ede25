"""`evaluate --out`."""

import hashlib
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest

from ciffnet import api
from ciffnet.reporting import latex
from ciffnet.reporting.tables import Table
from tests.evaluation.making import FILE, FIXTURES, train_study

STORED = FIXTURES / "v1"
TABLES = "cohort", "flow", "performance", "subgroups"
needs_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    study = train_study(tmp_path_factory.getbasetemp() / "study")
    out = tmp_path_factory.mktemp("paper")
    return out, api.evaluate(sorted(study.glob("runs/*")), by=["skin type", "diam*"], out=out, resamples=100)


def compile_tex(path):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and path.with_suffix(".pdf").exists(), done.stdout
    return done.stdout


def test_the_flow_starts_at_the_table_and_its_counts_add_up(paper, study):
    out, result = paper
    flow, table = pd.read_csv(out / "flow.csv"), pd.read_csv(study / "table.csv")
    assert flow["step"].tolist() == ["in the table", "missing files", "analysed"]
    whole = {"images": len(table), "patients": 80, "positives": table["target"].sum()}
    for count, expected in whole.items():
        assert flow[count][0] == expected
        assert expected - flow[f"excluded_{count}"].sum() == flow[count].iloc[-1] == result[count]
    assert flow["excluded_images"][1] == 2


def test_the_cohort_is_the_tables_and_users_text_is_no_formula(paper, study):
    cohort, table = pd.read_csv(paper[0] / "cohort.csv"), pd.read_csv(study / "table.csv")[2:]
    counted = cohort.dropna(subset="images").groupby("column")[["images", "positives"]].sum()
    assert (counted == [len(table), table["target"].sum()]).all(axis=None)
    cohort = cohort.set_index(["column", "group"])
    assert cohort["images"]["Skin type", "'=1+1"] == (table["Skin type"] == "=1+1").sum()
    assert (
        cohort["positives_median"]["diameter", "median"] == table["diameter"][table["target"] == 1].median()
    )
    assert cohort["images_median"]["lesion_count", "median"] == table["patient_id"].value_counts().median()
    assert "'=1+1" in set(pd.read_csv(paper[0] / "subgroups.csv")["group"])


def test_the_cohort_has_a_models_inputs_with_their_unknowns(study, tmp_path):
    table = pd.read_csv(study / "table.csv")
    table.loc[:6, "diameter"] = None
    records = api.prepare(table=table, out=tmp_path / "records", keep=["diameter", "centre"], folds=2)
    run = api.train(records.path, tmp_path / "run", phase=1)
    api.evaluate(run.path, out=tmp_path, resamples=100)
    cohort = pd.read_csv(tmp_path / "cohort.csv").set_index(["column", "group"]).sort_index()
    assert cohort.loc["diameter"].index.tolist() == ["median", "unknown"]
    assert cohort["images_median"]["diameter", "median"] == table["diameter"].median()
    assert cohort["images"]["diameter", "unknown"] == 7 and cohort["patients"]["centre", "south"] == 2


def test_the_spreadsheets_hold_the_figures_with_every_digit(paper):
    out, result = paper
    figures = pd.read_csv(out / "performance.csv").set_index(["model", "measure"]).sort_index()
    slope = [result["risk"]["calibration_slope"], *result["risk"]["calibration_slope_ci"]]
    assert figures.loc["the model", "calibration slope"].tolist() == pytest.approx(slope, abs=1e-12)
    found = pd.read_csv(out / "subgroups.csv").set_index("group").loc["type_I", ["gain_low", "gain_high"]]
    assert found.tolist() == pytest.approx(result["breakdown"]["Skin type"]["type_I"]["gain_ci"], abs=1e-12)


@pytest.mark.parametrize("name", ["roc", "calibration", "decision"])
def test_figures_are_a_column_wide_with_text_as_text(paper, name):
    svg = ElementTree.parse(paper[0] / f"{name}.svg").getroot()
    assert float(svg.get("width").removesuffix("pt")) * 25.4 / 72 == pytest.approx(85)
    assert svg.findall(".//{*}text") and not svg.findall(".//{*}image")
    pdf = (paper[0] / f"{name}.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_the_provenance_has_the_checksums_and_no_name_or_path(paper, study):
    text = (paper[0] / "provenance.json").read_text()
    found = json.loads(text)
    digest = hashlib.sha256((study / "table.csv").read_bytes()).hexdigest()
    assert found["data"]["records"]["tables"] == {"table.csv": digest} and found["seeds"] == [0, 1, 2]
    run = found["runs"][2]
    assert (run["settings"]["seed"], run["settings"]["width"], len(run["control"])) == (2, 8, 6)
    assert run["phases"][0]["devices"] and "keras" in run["phases"][0]["versions"]
    assert sum(part["images"] for part in run["splits"]["0"].values()) == paper[1]["images"]
    assert str(study) not in text and "SYNTHETIC_" not in text


@needs_tex
def test_the_tables_compile_alone_and_within_a_manuscript(paper, tmp_path):
    for name in TABLES:
        shutil.copy(paper[0] / f"{name}.tex", tmp_path)
        assert "Overfull" not in compile_tex(tmp_path / f"{name}.tex")
    assert r"Skin type: 50\% \& more" in (tmp_path / "subgroups.tex").read_text()
    inputs = "".join(f"\\input{{{name}}}\n" for name in TABLES)
    manuscript = (
        f"\\documentclass{{article}}\\begin{{document}}\n{inputs}\\typeout{{The end}}\\end{{document}}"
    )
    (tmp_path / "manuscript.tex").write_text(manuscript)
    assert "The end" in compile_tex(tmp_path / "manuscript.tex")


@needs_tex
def test_no_character_stops_tex(tmp_path):
    characters = "".join(map(chr, [*range(0x400), *range(0x2000, 0x2070), 0x2265, 0x578B, 0x1F600]))
    names = [r"\input{x}", "[1]", "*", *re.findall(".{1,8}", characters, re.S)]
    table = Table(["", "n"], [[name, 1] for name in names], r"\end{document} 100%")
    (tmp_path / "odd.tex").write_text(latex.document([table], "odd"), encoding="utf-8")
    compile_tex(tmp_path / "odd.tex")


def test_files_and_old_runs_have_a_flow_and_nobodys_files_are_replaced(tmp_path):
    api.evaluate(STORED / "run", out=tmp_path)
    assert pd.read_csv(tmp_path / "flow.csv")["step"][0] == "in the records"
    scores = pd.read_csv(FILE["predictions"])[1:]
    api.evaluate(predictions=scores, table=FILE["table"], allow_missing=True, out=tmp_path)
    flow = pd.read_csv(tmp_path / "flow.csv")
    assert (flow["step"][1], flow["images"].tolist()) == ("no score", [12, 11, 11])
    (tmp_path / "provenance.json").unlink()
    with pytest.raises(api.InputError, match="cohort.csv.* which ciffnet did not write"):
        api.evaluate(STORED / "run", out=tmp_path)
