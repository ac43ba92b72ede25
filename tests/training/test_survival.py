import errno
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest

from ciffnet import api
from ciffnet.runs.folder import Run
from ciffnet.training.step import TrainStep
from experiments import faults
from tests.making import SMALL
from tfrecords_tools._support.program import run_command

LIGHT = SMALL | {"mksa": False, "phase": 1, "fold": 0}


def test_kills_in_each_phase_change_nothing(tmp_path):
    difference, phases = faults.survive(tmp_path, kills=3, epochs=4, patients=40, seed=0)
    assert difference <= 1e-5 and len(phases) == 3


def test_a_stop_one_epoch_before_a_reduction_keeps_the_schedule(cohort, tmp_path):
    def stop(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    # At this learning rate the loss stands still, so the schedule halves it after every second epoch.
    still = {"learning_rates": (1e-9,) * 3, "epochs": (6, 0, 0), "monitor": "fold", "freeze_backbone": True}
    with pytest.raises(KeyboardInterrupt):
        stopper = keras.callbacks.LambdaCallback(on_epoch_begin=stop)
        api.train(cohort / "records", tmp_path / "run", callbacks=[stopper], **LIGHT | still)
    rates = api.train(run=tmp_path / "run", phase=1, fold=0).history(0, 1)["learning_rate"]
    np.testing.assert_allclose(rates * 1e9, [1, 1, 1, 0.5, 0.5, 0.25], rtol=1e-5)


def test_a_nan_and_a_full_disk_keep_the_last_good_state(cohort, tmp_path, monkeypatch, capsys):
    run = api.train(cohort / "records", tmp_path / "run", epochs=(1, 0, 0), **LIGHT)
    good = run.checkpoint(0, 1).read_bytes()

    def longer():
        api.train(run=run.path, phase=1, fold=0, epochs=(2, 0, 0))

    def full(path, **arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    for target, fault, message in [
        (
            (TrainStep, "run_epoch"),
            lambda *args: float("nan"),
            "NaN or infinite. The state after epoch 1 is kept",
        ),
        ((np, "savez"), full, "the disk is full"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
            patch.setattr(*target, fault)
            patch.setattr(sys, "argv", ["longer"])
            patch.setattr(signal, "signal", lambda *args: None)
            run_command(longer)
        assert message in capsys.readouterr().err
        assert run.checkpoint(0, 1).read_bytes() == good and not list(run.path.rglob(".draft*"))
    longer()
    assert run.summary(0, 1)["epochs"] == 2


def test_two_folds_train_at_once_and_signals_stop_them_cleanly(cohort, tmp_path):
    command = [
        sys.executable,
        "-m",
        "ciffnet.train",
        "--records",
        cohort / "records",
        "--run",
        tmp_path / "run",
    ]
    command += ["--backbone", "tiny", "--epochs", "9999,0,0", "--set", "mksa=false", "--fold"]
    processes = [subprocess.Popen([*command, fold], stderr=subprocess.PIPE, text=True) for fold in "01"]
    try:
        for process in processes:
            assert any("epoch 2/" in line for line in process.stderr)
        for process, number in zip(processes, (signal.SIGINT, signal.SIGTERM), strict=True):
            process.send_signal(number)
            rest = process.communicate(timeout=60)[1]
            assert process.returncode == 128 + number, rest
            assert "Stopped." in rest and "Traceback" not in rest, rest
    finally:
        for process in processes:
            process.kill()
    assert all(Run(tmp_path / "run").checkpoint(fold, 1).exists() for fold in (0, 1))
