import shutil

import numpy as np
import pytest
import tensorflow as tf

from ciffnet import api
from ciffnet.config import Config
from ciffnet.models.backbones import fetch_backbone
from ciffnet.runs.folder import Run
from ciffnet.runtime import devices, memory, process
from ciffnet.runtime.backbone_pass import BackbonePass, Plan
from ciffnet.runtime.devices import Gpu
from ciffnet.training.tasks import Task
from tests.making import SMALL


def test_less_memory_gives_the_plain_step_then_recomputed_blocks_then_chunks_then_a_refusal():
    tuned = BackbonePass(fetch_backbone("efficientnet-b0", "none", 384)[0])
    footprint, load = memory.Footprint(tuned, 4), memory.Load((32,), 4_000_000)
    budgets = 40, 8, 3
    plain, recomputed, chunks = (footprint.choose_plan(load, gb) for gb in budgets)
    assert plain.plan == Plan() and recomputed.plan.recomputed > 0 and recomputed.plan.chunks == 1
    assert chunks.plan.chunks > 1 and "BatchNorm sees" in chunks.words
    assert all(one.gb <= gb for one, gb in zip((plain, recomputed, chunks), budgets, strict=True))
    with pytest.raises(api.InputError, match="even with one image at a time.*smaller --backbone"):
        footprint.choose_plan(load, 1)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([], ("float32", False)),
        ([Gpu("Tesla P100", (6, 0), 15.9)], ("float32", True)),
        ([Gpu("Tesla T4", (7, 5), 14.6), Gpu("Tesla T4", (7, 5), 7.0)], ("mixed_float16", True)),
    ],
)
def test_auto_follows_the_devices_and_a_given_value_stays(gpus, expected):
    config = devices.resolve(Config(), gpus)
    assert (config.precision, config.xla) == expected
    assert not gpus or config.memory_gb == gpus[-1].free_gb
    line = devices.describe(config, gpus, max(len(gpus), 1), 1)
    assert expected[0] in line and (gpus[0].name if gpus else "CPU") in line
    given = Config(precision="mixed_bfloat16", xla=False, memory_gb=3)
    assert devices.resolve(given, gpus) == given


def test_gpus_get_memory_growth_before_their_memory_is_read(monkeypatch):
    grown = []

    class Session(tf.compat.v1.Session):
        def list_devices(self):
            card = type("Device", (), {"device_type": "GPU", "memory_limit_bytes": 15e9 * len(grown)})
            return [*super().list_devices(), card]

    details = {"device_name": "Tesla T4", "compute_capability": (7, 5)}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["card"])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *args: grown.append(args))
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda card: details)
    monkeypatch.setattr(tf.compat.v1, "Session", Session)
    assert devices.find_gpus() == [Gpu("Tesla T4", (7, 5), 15)] and grown == [("card", True)]


def test_a_gpu_that_only_the_driver_sees_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.unusable_gpu_warning() is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "Tesla T4, but" in devices.unusable_gpu_warning() and "[gpu]" in devices.unusable_gpu_warning()


def test_after_running_out_of_memory_a_run_resumes_in_chunks_with_the_same_result(
    trained, tmp_path, monkeypatch, capsys
):
    whole = Run(shutil.copytree(trained.path, tmp_path / "a"))
    short = shutil.copytree(trained.path, tmp_path / "b")
    api.train(run=whole.path, fold=1)

    def exhausted(*args):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    with monkeypatch.context() as patch, pytest.raises(api.RunError, match="--set memory_gb=N"):
        patch.setattr(Task, "run_epoch", exhausted)
        api.train(run=short, fold=1)
    monkeypatch.setattr(memory, "_SLACK", 3000)  # so that tiny images need gigabytes
    resumed = api.train(run=short, fold=1, memory_gb=10)
    summary = resumed.summary(1, 3)
    assert "Running on the CPU, with no GPU: float32, XLA off, 10 GB" in capsys.readouterr().err
    assert "chunks" in summary["memory_plan"] and (summary["precision"], summary["xla"]) == ("float32", False)
    assert whole.summary(1, 3)["memory_plan"] == "the plain step"
    np.testing.assert_allclose(resumed.predictions(3)["target"], whole.predictions(3)["target"], atol=1e-5)
    assert np.abs(whole.predictions(3)["target"] - whole.predictions(2)["target"]).max() > 1e-4


def test_a_dry_run_estimates_each_phase_and_writes_nothing(cohort, tmp_path, capsys):
    api.train(cohort / "records", tmp_path / "run", dry_run=True, **SMALL)
    printed = capsys.readouterr().out
    assert all(f"phase {n}" in printed for n in (1, 2, 3)) and "the plain step" in printed
    assert not list(tmp_path.iterdir())


def test_a_cache_is_checked_against_the_disk_keeps_only_what_is_read_and_is_rebuilt_if_cut(
    cohort, tmp_path, monkeypatch
):
    options = SMALL | {"freeze_backbone": True, "mksa": False, "fold": 0, "phase": 1, "epochs": (1, 0, 0)}
    options |= {"flip": False, "rotation": 0, "shift": 0, "zoom": 0}
    with monkeypatch.context() as patch, pytest.raises(api.InputError, match="GB are free.*cache_dir"):
        patch.setattr("ciffnet.data.cache.free_bytes", lambda place: 100)
        api.train(cohort / "records", tmp_path / "run", **options)
    run = api.train(cohort / "records", tmp_path / "run", **options)
    [cache] = run.cache.glob("*.npy")
    whole = cache.read_bytes()
    cache.write_bytes(whole[:-100])
    api.train(run=run.path, fold=1, phase=1)
    assert cache.read_bytes() == whole
    assert np.load(cache).shape == (1, len(run.images) + 1, 1, 1, 48)
    both = (
        run.predictions(1)
        .query("fold == 0")
        .merge(api.predict(run.path, records=cohort / "records", fold=0), on="image_name")
    )
    np.testing.assert_allclose(both["target_x"], both["target_y"], atol=1e-3)


def test_tensorflow_imported_first_and_without_onednn_gets_a_warning(monkeypatch, capsys):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(process, "_has_onednn", lambda: False)
    process.start.__wrapped__()
    assert "Import ciffnet first" in capsys.readouterr().err
