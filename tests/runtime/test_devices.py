"""What follows from the machine's devices. There is no accelerator here, so these are stand-ins."""

from types import SimpleNamespace

import pytest
import tensorflow as tf
from ciffnet.training.tasks import Task

from ciffnet import api, backend
from ciffnet.backend import devices, process
from ciffnet.backend.devices import Accelerator
from ciffnet.backend.jax import devices as on_jax
from ciffnet.backend.tensorflow import devices as on_tensorflow
from ciffnet.backend.tensorflow.engine import TensorFlowEngine
from ciffnet.config import Config
from tests.making import SMALL

P100, T4 = Accelerator("Tesla P100", (6, 0), 15.9), Accelerator("Tesla T4", (7, 5), 14.6)
A100, RTX_5090 = Accelerator("A100", (8, 0), 40), Accelerator("RTX 5090", (12, 0), 32)
TPU = Accelerator("TPU v5 lite", (0, 0), 16, "tpu")


@pytest.mark.parametrize(
    ("found", "precision"),
    [
        ([P100], "float32"),
        ([T4, T4._replace(free_gb=7.0)], "mixed_float16"),
        ([A100, T4], "mixed_float16"),
        ([A100], "mixed_bfloat16"),
        ([RTX_5090], "mixed_bfloat16"),
        ([TPU] * 8, "mixed_bfloat16"),
    ],
)
def test_auto_follows_the_devices_and_a_given_value_stays(found, precision):
    config = devices.resolve(Config(), found)
    assert (config.precision, config.xla, config.memory_gb) == (precision, True, found[-1].free_gb)
    given = Config(precision="mixed_bfloat16", xla=False, memory_gb=3)
    assert devices.resolve(given, found) == given


@pytest.fixture
def card(monkeypatch):
    """A function that makes TensorFlow see one card. It returns the calls that set the card's growth."""
    grown = []

    class Session(tf.compat.v1.Session):
        def list_devices(self):
            return [SimpleNamespace(device_type="GPU", memory_limit_bytes=15e9 * len(grown))]

    def plug_in(gpu):
        details = {"device_name": gpu.name, "compute_capability": gpu.capability}
        built = {"cuda_compute_capabilities": ["sm_60", "sm_70", "sm_80", "sm_89", "compute_90"]}
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["card"])
        monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *args: grown.append(args))
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda card: details)
        monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: built)
        monkeypatch.setattr(tf.compat.v1, "Session", Session)
        return grown

    return plug_in


def test_gpus_get_memory_growth_before_their_memory_is_read(card, capsys):
    grown = card(T4)
    assert on_tensorflow.find_gpus() == [T4._replace(free_gb=15)] and grown == [("card", True)]
    assert not capsys.readouterr().err


def test_a_card_without_native_kernels_gets_a_warning_with_jax_as_the_cure(card, capsys):
    card(RTX_5090)
    on_tensorflow.find_gpus()
    warning = capsys.readouterr().err
    assert "RTX 5090" in warning and "30 minutes" in warning and "KERAS_BACKEND=jax" in warning


def test_only_an_old_card_is_refused_a_new_cudnn(card, monkeypatch):
    monkeypatch.setattr(on_tensorflow.metadata, "version", lambda name: "9.11.0.98")
    card(T4)
    on_tensorflow.find_gpus()
    card(P100)
    with pytest.raises(api.InputError, match=r"Tesla P100.*\[gpu-old\]"):
        on_tensorflow.find_gpus()
    monkeypatch.setattr(on_tensorflow.metadata, "version", lambda name: "9.10.2.21")
    on_tensorflow.find_gpus()


def test_the_allocator_is_tuned_only_where_the_cpu_does_the_work(card, monkeypatch, capsys):
    tuned = []
    monkeypatch.setattr(process, "keep_large_buffers", lambda: tuned.append(True))
    TensorFlowEngine(1, False)
    card(A100)
    TensorFlowEngine(1, False).announce(Config())
    assert tuned == [True] and "Running on A100: mixed_bfloat16, XLA on, 15 GB" in capsys.readouterr().err


@pytest.mark.parametrize(("engine", "cure"), [(on_tensorflow, "[gpu]"), (on_jax, "jax[cuda12]")])
def test_a_device_that_the_engine_cannot_use_gets_a_warning(tmp_path, monkeypatch, engine, cure):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not list(engine.warnings_on_cpu())
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    gpu, tpu = engine.warnings_on_cpu()
    assert "Tesla T4, but" in gpu and cure in gpu and "jax[tpu]" in tpu


def test_jax_devices_are_described_by_their_kind_capability_and_free_memory():
    memory = {"memory_stats": lambda: {"bytes_limit": 41e9, "bytes_in_use": 1e9}}
    gpu = SimpleNamespace(platform="gpu", device_kind="A100", compute_capability="8.0", **memory)
    tpu = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite", **memory)
    assert [on_jax.describe(gpu), on_jax.describe(tpu)] == [A100, TPU._replace(free_gb=40)]


def test_a_nan_under_several_gpus_suggests_one(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(backend.start(), "accelerators", [T4, T4])
    monkeypatch.setattr(Task, "run_epoch", lambda *args: float("nan"))
    with pytest.raises(api.RunError, match="each fold on one GPU"):
        api.train(cohort / "records", tmp_path / "run", **SMALL)


def test_tensorflow_imported_first_and_without_onednn_gets_a_warning(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(on_tensorflow, "_has_onednn", lambda: False)
    assert "Import ciffnet first" in list(on_tensorflow.warnings_on_cpu())[-1]
