"""Each hint for a control that is missing or unequal is followed, and must end in a verdict."""

import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from ciffnet import api, cli
from tests.making import odd_vectors
from tfrecords_tools._support.program import make_app


@pytest.fixture(scope="module")
def without_control(tmp_path_factory):
    folder, (table, vectors) = tmp_path_factory.mktemp("uncontrolled"), odd_vectors(40, 4)
    api.prepare(features=vectors, table=table, out=folder / "records", folds=2)
    api.train(folder / "records", folder / "run", phase=2, epochs=(0, 1, 0))
    return folder


@pytest.fixture
def run(without_control, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(without_control, tmp_path / "a copy"))
    return tmp_path / "a copy/run"


def follow(result):
    assert result["verdict"]["answer"] == "untested"
    advice = " ".join([result["verdict"]["sentence"], *result["notes"]])
    for folder in re.findall(r"Remove (.+?), and run", advice):
        shutil.rmtree(folder)
    for command in re.findall(r"`ciffnet (train .+?)`", advice):
        done = CliRunner().invoke(make_app(*cli.COMMANDS), shlex.split(command))
        assert done.exit_code == 0, done.output


def new_records():
    table, vectors = odd_vectors(40, 4, seed=1)
    table = table.assign(image_name="new_" + table["image_name"], patient_id=table["patient_id"] + 100)
    return api.prepare(features=vectors, table=table, out="new", folds=2).path


def evaluate(run):
    return api.evaluate(run, resamples=100)


def test_a_missing_control_and_then_one_that_was_trained_for_longer(run):
    follow(evaluate(run))
    fair = evaluate(run)["verdict"]
    assert fair["answer"] != "untested"
    api.train(run=run / "no-context", fold=0, phase=2, epochs=(0, 2, 0))
    unfair = evaluate(run)
    assert "its phase 2 was set to 2 epochs, and the model's 1" in unfair["verdict"]["sentence"]
    follow(unfair)
    assert evaluate(run)["verdict"] == fair


def test_a_model_whose_batch_size_changed_midway_is_trained_afresh(run):
    api.train(run=run, phase=2, epochs=(0, 2, 0), batch_size=16)
    follow(evaluate(run))
    assert evaluate("NEW")["verdict"]["answer"] != "untested"


def test_a_batch_size_that_was_changed_before_the_control_began_leaves_it_equal(run):
    api.train(run=run, epochs=(0, 1, 0), accumulate=2, phase=1)
    api.train(run=run, accumulate=1, controls=True, phase=2)
    assert evaluate(run)["verdict"]["answer"] != "untested"


def test_a_fine_tuned_model_needs_a_control_that_was_fine_tuned_alike(run):
    api.train(run=run, phase=2, controls=True)
    tuned = api.train(new_records(), "tuned", fine_tune=run, phase=2)
    api.train("new", "tuned/no-context", init_from="tuned", phase=2, cff=False, ccff=False)
    unfair = evaluate("tuned")
    assert "it was not fine-tuned from the control of" in unfair["verdict"]["sentence"]
    follow(unfair)
    assert evaluate("tuned")["verdict"]["answer"] != "untested"

    # Older runs did not store which model of the parent they took, which is then found by its weights.
    fair = evaluate("tuned")["verdict"]
    for file in list(tuned.path.rglob("start.json")):
        file.unlink()
    assert evaluate("tuned")["verdict"] == fair
    api.train(run=run, fold=0, phase=2, epochs=(0, 2, 0))  # Only its phase 1 is still as the run took it.
    assert tuned.started_from(0).phase == 2
