"""What follows from the machine's devices. There is no accelerator here, so these are stand-ins."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from ciffnet import api, backend
from ciffnet.backend import devices, process
from ciffnet.backend.devices import Accelerator
from ciffnet.backend.jax import devices as on_jax
from ciffnet.backend.tensorflow import devices as on_tensorflow
from ciffnet.backend.tensorflow.engine import TensorFlowEngine
from ciffnet.config import Config
from ciffnet.training.step import TrainStep
from tests.making import SMALL, python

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
    """A function that makes TensorFlow see one card."""

    class Session(tf.compat.v1.Session):
        def list_devices(self):
            return [SimpleNamespace(device_type="GPU", memory_limit_bytes=15e9)]

    def plug_in(gpu):
        details = {"device_name": gpu.name, "compute_capability": gpu.capability}
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["card"])
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda card: details)
        monkeypatch.setattr(tf.compat.v1, "Session", Session)

    return plug_in


def test_a_gpu_is_described_with_its_free_memory(card, capsys):
    card(T4)
    assert on_tensorflow.find_gpus() == [T4._replace(free_gb=15)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("precision", "allowed"), [("float32", False), ("mixed_bfloat16", True)])
def test_float32_runs_without_tf32_and_the_process_keeps_its_own_choice(precision, allowed):
    engine, is_on = backend.start(), tf.config.experimental.tensor_float_32_execution_enabled
    config, batch = engine.resolve(Config(precision=precision)), engine.put({"x": np.zeros(1)}, {})

    def switch(*_):
        return tf.numpy_function(lambda: np.float32([is_on()]), [], tf.float32)

    assert engine.fetch(engine.compile_forward(switch, [], config)([])(batch))[0] == allowed
    assert engine.compile_step(switch, [], config)(batch, np.float32(0), np.array(True))[0] == allowed
    assert is_on()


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


@pytest.mark.parametrize(("engine", "hint"), [(on_tensorflow, "[gpu]"), (on_jax, "jax[cuda12]")])
def test_a_device_that_the_engine_cannot_use_gets_a_warning(tmp_path, monkeypatch, engine, hint):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not list(engine.warnings_on_cpu())
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    gpu, tpu = engine.warnings_on_cpu()
    assert "Tesla T4, but" in gpu and hint in gpu and "jax[tpu]" in tpu


def test_jax_devices_are_described_by_their_kind_capability_and_free_memory():
    memory = {"memory_stats": lambda: {"bytes_limit": 41e9, "bytes_in_use": 1e9}}
    gpu = SimpleNamespace(platform="gpu", device_kind="A100", compute_capability="8.0", **memory)
    tpu = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite", **memory)
    assert [on_jax.describe(gpu), on_jax.describe(tpu)] == [A100, TPU._replace(free_gb=40)]


def test_a_nan_under_several_gpus_suggests_one(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(backend.start(), "accelerators", [T4, T4])
    monkeypatch.setattr(TrainStep, "run_epoch", lambda *args: float("nan"))
    with pytest.raises(api.RunError, match="CUDA_VISIBLE_DEVICES"):
        api.train(cohort / "records", tmp_path / "run", **SMALL)


def test_tensorflow_imported_first_and_without_onednn_gets_a_warning(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(on_tensorflow, "_has_onednn", lambda: False)
    assert "TF_ENABLE_ONEDNN_OPTS=1" in list(on_tensorflow.warnings_on_cpu())[-1]


def test_a_command_takes_gpu_memory_as_it_needs_it_unless_the_user_says_otherwise():
    script = "from ciffnet.backend import process; process.take_over(); import json, os"
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_CLIENT_MEM_FRACTION": "0.5"}
    plain, chosen = (
        json.loads(python("-c", f"{script}; print(json.dumps(dict(os.environ)))", env=env, check=True).stdout)
        for env in ({}, own)
    )
    assert (plain["TF_FORCE_GPU_ALLOW_GROWTH"], plain["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("true", "false")
    assert own.items() <= chosen.items() and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in chosen
