"""Nothing is compiled twice, and sharing a compiled step changes no result."""

import re

import numpy as np
import pytest

from ciffnet import api, backend
from ciffnet.backend.backbone_pass import BackbonePass
from tests.making import ENGINE, SMALL, environment_of, make_records, python


@pytest.fixture
def encodings(monkeypatch):
    """Whether each pass through a backbone was one of training. In a run, only tracing makes such a call."""
    calls, read = [], BackbonePass.block_function

    def noted(self, block, mode, summaries):
        if block is self.blocks[-1]:
            calls.append(mode.training)
        return read(self, block, mode, summaries)

    monkeypatch.setattr(BackbonePass, "block_function", noted)
    return calls


def test_five_folds_share_each_step_and_one_pass_and_score_as_if_trained_apart(tmp_path, encodings):
    records = make_records(tmp_path, 15, folds=5)
    recipe = SMALL | {"epochs": (1, 1, 1), "imbalance": "weights", "dropout": 0.2, "mksa": False}
    run = api.train(records.path, tmp_path / "run", **recipe)
    assert {run.history(fold, phase)["traces"].item() for fold in run.folds for phase in run.phases} == {1}
    assert sorted(encodings) == [False, True, True, True]  # Phase 1 has one role, and phase 3 two.
    encodings.clear()
    api.predict(run.path, records=records.path, tta=2)
    assert encodings == [False]
    alone = api.train(records.path, tmp_path / "alone", fold=4, **recipe)
    for phase in run.phases:
        assert alone.summary(4, phase)["weights_digest"] == run.summary(4, phase)["weights_digest"]


def test_prediction_takes_a_precision_and_is_float32_on_a_cpu(trained, cohort, capsys):
    inputs = {"records": cohort / "records", "fold": 0}
    assert not backend.start().accelerators
    full = api.predict(trained.path, **inputs)["target"]
    assert ": float32," in capsys.readouterr().err
    half = api.predict(trained.path, precision="mixed_bfloat16", **inputs)["target"]
    # bfloat16 keeps 8 bits. Its error depends on the CPU's kernels: 0.022 with oneDNN, 0.014 without.
    assert 1e-5 < np.abs(half - full).max() < 0.05
    assert np.corrcoef(half, full)[0, 1] > 0.999
    with pytest.raises(api.InputError, match="precision"):
        api.predict(trained.path, precision="half", **inputs)


@pytest.mark.skipif(ENGINE != "jax", reason="TensorFlow keeps no compiled steps.")
def test_a_second_process_finds_its_steps_in_the_cache(cohort, tmp_path):
    environment = environment_of("jax") | {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = ["-m", "ciffnet.train", "--records", cohort / "records", "--backbone", "tiny", "--phase", 1]
    command += ["--epochs", "2,0,0", "--set", "mksa=false", "--run"]
    first, second = (python(*command, tmp_path / name, env=environment, check=True).stderr for name in "ab")
    compiled, found = r"Finished XLA compilation of jit\((\w+)\)", r"cache hit for 'jit_(\w+)'"
    assert re.findall(compiled, first).count("step") == 1 and "step" not in re.findall(found, first)
    assert re.findall(compiled, first).count("forward") == 3  # the inputs, the extractor and the classifier
    assert re.findall(found, second) == re.findall(compiled, second) and "step" in re.findall(found, second)
    assert any((tmp_path / "ciffnet/jax").iterdir())
