import json
import shutil
from pathlib import Path

import pytest

from ciffnet.runs.folder import Run
from ciffnet.runs.results import control_predictions, has_control


@pytest.mark.parametrize("longer", [1, 2, 3])
def test_a_control_with_more_epochs_in_a_phase_counts_only_for_the_phases_before_it(tmp_path, longer):
    stored = Path(__file__).parents[1] / "fixtures/v2/run"
    run = Run(shutil.copytree(stored, tmp_path / "run"))
    control = Run(shutil.copytree(stored, run.control))
    summary = control.summary(0, longer)
    summary["epochs"] += 1
    (control.phase(0, longer) / "summary.json").write_text(json.dumps(summary))
    for phase in run.phases:
        assert has_control(run, {0: phase}) == (phase < longer)
        assert len(control_predictions(run, phase)) == (len(run.predictions(phase)) if phase < longer else 0)
