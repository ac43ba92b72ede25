"""What a run stored is checked before it becomes a figure."""

import shutil
from pathlib import Path

import pytest

from ciffnet import api


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path / "stored") / "run"


@pytest.mark.parametrize("name", ["fold0/phase3/predictions.csv", "images.csv", "fold0/phase3/history.csv"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-4],
        lambda text: "".join(text.splitlines(True)[: text.count("\n") // 2]),
    ],
    ids=["empty", "within a row", "half the rows"],
)
def test_a_file_that_was_cut_short_is_named(run, name, damage):
    (run / name).write_text(damage((run / name).read_text()))
    with pytest.raises(api.InputError, match=f"{name} is damaged"):
        api.evaluate(run, resamples=100, report=run.parent / "report.html")


def test_a_baseline_that_was_cut_short_is_named(run):
    (run / "baselines").mkdir()
    shutil.copy(run / "fold0/phase1/predictions.csv", run / "baselines/SVM.csv")
    with pytest.raises(api.InputError, match="SVM.csv is damaged"):
        api.evaluate(run, resamples=100)


def test_a_missing_first_phase_is_named(run):
    shutil.rmtree(run / "fold0/phase1")
    with pytest.raises(api.InputError, match="phase1 is missing"):
        api.evaluate(run, resamples=100)
