"""What a run stored is checked before it becomes a figure."""

import json
import shutil
from pathlib import Path

import pytest

from ciffnet import api
from ciffnet.runs.folder import Run
from ciffnet.runs.results import control_predictions


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path / "stored") / "run"


@pytest.mark.parametrize(("phase", "change"), [(1, {"weights_digest": "0"}), (2, {"epochs": 1}), (3, {})])
def test_a_control_counts_only_if_it_has_the_runs_first_phase_and_epochs(run, phase, change):
    shutil.copytree(run, run.parent / "copy")
    control = (run.parent / "copy").rename(run / "no-context")
    for path, changes in (
        (control / "run.json", {"init_from": "run"}),
        (control / f"fold0/phase{phase}/summary.json", change),
    ):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert len(control_predictions(Run(run), 3)) == (0 if change else len(Run(run).predictions(3)))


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
