import shutil

import numpy as np
import pytest

from ciffnet import api, backend
from ciffnet.backend import memory
from ciffnet.backend.backbone_pass import Plan
from ciffnet.config import Config
from ciffnet.models.backbones import fetch_backbone, freeze_statistics
from ciffnet.runs.folder import Run
from ciffnet.training.step import TrainStep
from tests.making import ENGINE, SMALL


def test_less_memory_gives_the_plain_step_then_recomputed_blocks_then_chunks_then_a_refusal():
    config = Config(backbone="efficientnet-b0", weights="none", size=384)
    backbone, load = fetch_backbone(config)[0], memory.StepSize((32,), 4_000_000)
    footprint, budgets = memory.Footprint(backend.start().backbone_pass(backbone, config), 4), (40, 8, 3)
    plain, recomputed = (footprint.choose_plan(load, gb) for gb in budgets[:2])
    assert plain.plan == Plan() and recomputed.plan.recomputed > 0 and recomputed.plan.chunks == 1
    with pytest.raises(api.InputError, match="BatchNorm"):
        footprint.choose_plan(load, 3)
    freeze_statistics(backbone)
    fixed = memory.Footprint(backend.start().backbone_pass(backbone, config), 4)
    chunks = fixed.choose_plan(load, 3)
    assert chunks.plan.chunks > 1
    assert all(one.gb <= gb for one, gb in zip((plain, recomputed, chunks), budgets, strict=True))
    among_folds = load._replace(beside_other_steps=True)
    assert footprint.choose_plan(among_folds, recomputed.gb).plan != recomputed.plan
    with pytest.raises(api.InputError, match="memory_gb.*--backbone"):
        fixed.choose_plan(load, 1)


def exhausted(*args):
    if ENGINE == "jax":
        from jax.errors import JaxRuntimeError

        raise JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.")
    from tensorflow.errors import ResourceExhaustedError

    raise ResourceExhaustedError(None, None, "OOM when allocating tensor")


def test_after_running_out_of_memory_a_run_resumes_in_chunks_with_the_same_result(
    trained, tmp_path, monkeypatch, capsys
):
    whole = Run(shutil.copytree(trained.path, tmp_path / "a"))
    short = shutil.copytree(trained.path, tmp_path / "b")
    api.train(run=whole.path, fold=1)

    with monkeypatch.context() as patch, pytest.raises(api.RunError, match="--set memory_gb=N"):
        patch.setattr(TrainStep, "run_epoch", exhausted)
        api.train(run=short, fold=1)
    monkeypatch.setattr(memory, "_SLACK", 3000)  # so that tiny images need gigabytes
    resumed = api.train(run=short, fold=1, memory_gb=10)
    summary = resumed.summary(1, 3)
    how = {"tensorflow": ": float32, XLA off", "jax": " (JAX): float32, XLA on"}[ENGINE]
    assert f"Running on the CPU, with no GPU{how}, 10 GB" in capsys.readouterr().err
    assert "chunks" in summary["memory_plan"] and summary["precision"] == "float32"
    assert whole.summary(1, 3)["memory_plan"] == "whole batches"
    # Chunks add the gradients in another order, and Adam magnifies the difference in rounding.
    atol = {"tensorflow": 1e-5, "jax": 1e-4}[ENGINE]
    np.testing.assert_allclose(resumed.predictions(3)["target"], whole.predictions(3)["target"], atol=atol)
    assert np.abs(whole.predictions(3)["target"] - whole.predictions(2)["target"]).max() > 10 * atol


def test_a_dry_run_estimates_each_phase_and_writes_nothing(cohort, tmp_path, capsys):
    api.train(cohort / "records", tmp_path / "run", dry_run=True, **SMALL)
    printed = capsys.readouterr().out
    assert all(f"phase {n}" in printed for n in (1, 2, 3)) and "whole batches" in printed
    assert not list(tmp_path.iterdir())


def test_a_cache_is_checked_against_the_disk_keeps_only_what_is_read_and_is_rebuilt_if_cut(
    cohort, tmp_path, monkeypatch
):
    options = SMALL | {"freeze_backbone": True, "mksa": False, "fold": 0, "phase": 1, "epochs": (1, 0, 0)}
    options |= {"flip": False, "rotation": 0, "shift": 0, "zoom": 0}
    with monkeypatch.context() as patch, pytest.raises(api.InputError, match="cache_dir"):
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
