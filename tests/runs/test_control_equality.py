"""A control counts only if it is its model's equal. These edit copies of the released runs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from ciffnet import api
from ciffnet.reporting.terminal import show_run
from ciffnet.runs.folder import Run
from ciffnet.runs.results import control_predictions, has_control

FIXTURES = Path(__file__).parents[1] / "fixtures"
OTHER_RECORDS = {"places": ["other"], "fingerprint": "0", "size": 16, "folds": 2}
OTHER_RECORDS |= {"geometry": "crop", "positive": "melanoma"}


def edit(path, **changes):
    stored = json.loads(path.read_text())
    for key, value in changes.items():
        stored[key] = stored[key] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(stored))


def with_control(folder, version="v2"):
    """A released run, and a control as that release wrote it."""
    run = shutil.copytree(FIXTURES / version, folder / version) / "run"
    control = shutil.copytree(FIXTURES / version / "run", run / "no-context")
    edit(control / "run.json", config={"cff": False, "ccff": False}, init_from=str(run))
    for path in control.glob("fold0/phase*/predictions.csv"):
        pd.read_csv(path)[["image_name", "target", "patient_id", "fold", "label"]].to_csv(path, index=False)
    return run, control


def change_batch_size(run, to, by_phase=None):
    """As a resumed run records it. `by_phase` is what its histories say of each epoch."""
    change = {"setting": "batch_size", "from": 32, "to": to, "at": "2026-01-01T00:00:00+00:00"}
    edit(run / "run.json", config={"batch_size": to}, changes=[change])
    for phase, sizes in (by_phase or {}).items():
        path = run / f"fold0/phase{phase}/history.csv"
        pd.read_csv(path).assign(batch_size=sizes).to_csv(path, index=False)


def evaluate(run):
    return api.evaluate(run, resamples=100)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_control_counts_whatever_hardware_and_threshold_it_had(tmp_path, version):
    run, control = with_control(tmp_path, version)
    edit(control / "run.json", config={"precision": "float32", "memory_gb": 2, "sensitivity": 0.8})
    result = evaluate(run)
    assert result["controls"]["no_context"]["gain"] == 0
    assert "control" not in result["verdict"]["sentence"]


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("run.json", {"config": {"seed": 1}}, "it has seed = 1, and the model 0"),
        ("run.json", {"config": {"learning_rates": [0.001, 0.1, 0.001]}}, "it has learning_rates = "),
        ("run.json", {"config": {"batch_size": 8}}, "phase 2 had batch_size = 8, and the model's 32"),
        ("run.json", {"config": {"accumulate": 2}}, "phase 2 had accumulate = 2, and the model's 1"),
        ("run.json", {"records": {"fingerprint": "0"}}, "other --records"),
        ("run.json", {"records": {"details_fingerprint": "0"}}, "other --records"),
        ("run.json", {"extras": [OTHER_RECORDS]}, "other --extra, other"),
        ("run.json", {"fine_tunes": "elsewhere"}, "it was fine-tuned from elsewhere"),
        ("fold0/phase1/summary.json", {"weights_digest": "0"}, "did not start from the model's phase 1"),
        ("fold0/phase2/summary.json", {"epochs": 3}, "phase 2 was set to 3 epochs, and the model's 2"),
        ("fold0/phase2/summary.json", {"epochs_trained": 1}, "phase 2 ran for 1 epoch, and the model's 2"),
        ("fold0/phase3/summary.json", {"uses_context": True}, "it uses context too"),
    ],
)
def test_an_unequal_control_gives_no_verdict_and_no_figure(tmp_path, capsys, file, changes, reason):
    run, control = with_control(tmp_path)
    edit(control / file, **changes)
    result = evaluate(run)
    assert result["verdict"]["answer"] == "untested" and reason in result["verdict"]["sentence"]
    assert "no_context" not in result["controls"] and "no context, phase 3" not in result["models"]
    assert (
        f"Remove {control}, and run `ciffnet train --run {run} --controls --fold 0`." in result["notes"][-1]
    )
    show_run(Run(run))
    assert reason in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("longer", [2, 3])
def test_a_control_with_more_epochs_in_a_phase_counts_only_for_the_phases_before_it(tmp_path, longer):
    path, control = with_control(tmp_path)
    edit(control / f"fold0/phase{longer}/summary.json", epochs=9)
    run = Run(path)
    for phase in run.phases:
        assert has_control(run, {0: phase}) == (phase < longer)
        assert len(control_predictions(run, phase)) == (len(run.predictions(phase)) if phase < longer else 0)


def test_a_control_of_another_fold_is_missing_and_not_unequal(tmp_path):
    run, control = with_control(tmp_path)
    (control / "fold0").rename(control / "fold1")
    sentence = evaluate(run)["verdict"]["sentence"]
    assert (
        "no control without context for phase 3 of fold 0" in sentence and "--controls --fold 0" in sentence
    )


def test_a_batch_size_that_was_changed_is_compared_epoch_by_epoch(tmp_path):
    run, control = with_control(tmp_path)
    edit(control / "run.json", config={"batch_size": 8})
    change_batch_size(run, 8)
    assert "changed from 32 to 8 midway" in evaluate(run)["verdict"]["sentence"]
    change_batch_size(run, 8, {2: [32, 8], 3: [8]})
    assert "the model's 32, then 8 from epoch 2" in evaluate(run)["verdict"]["sentence"]
    change_batch_size(run, 8, {2: [8, 8], 3: [8]})
    assert "no_context" in evaluate(run)["controls"]
