"""`experiments.accelerator` runs on a CPU. Nothing here is timed."""

import json
from pathlib import Path

import pytest

from tests.making import ENGINE, python

ROWS = ["agreement", "phase1", "phase2", "phase3", "shared", "predict"]


def test_the_quick_form_gives_every_figure(tmp_path):
    rows = ROWS if ENGINE == "jax" else ["agreement", "predict"]
    command = ["-m", "experiments.accelerator", "--quick", "--out", tmp_path / "figures.json"]
    done = python(*command, *(f"--row={row}" for row in rows), cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and "agrees with the CPU's" in done.stdout, done.stderr
    found = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert list(found) == rows and {row["engine"] for row in found.values()} == {ENGINE}
    assert found.pop("agreement")["figures"]["float32_gradient_error"] == pytest.approx(0, abs=1e-4)
    for row in found.values():
        assert set(row["figures"]) == {"images_per_second", "waiting_share", "peak_gb", "compile_seconds"}
        assert row["figures"]["images_per_second"] > 0 and 0 <= row["figures"]["waiting_share"] < 1
