"""`--init-from` and `--fine-tune`, from the runs that earlier releases stored."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ciffnet import api

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "stored")


def has_a_fair_control(run):
    return "no_context" in api.evaluate(run, resamples=100)["controls"]


# Version 1 numbered its weights, and version 3 had other names for them.
@pytest.mark.parametrize("stored", ["v1", "v3"], indirect=True)
def test_a_variant_and_its_control_start_where_the_stored_phase_1_ended(stored):
    options = {"fold": 0, "phase": 2, "epochs": (2, 0, 0), "controls": True}
    run = api.train(run=stored / "variant", init_from=stored / "run", bfus=1, **options)
    expected = pd.read_csv(stored / "run/fold0/phase1/predictions.csv")["target"]
    for folder in run.path, run.control:
        found = pd.read_csv(folder / "fold0/phase2/predictions.csv")["target"]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert has_a_fair_control(run.path)


@pytest.mark.parametrize("stored", ["v1", "v3"], indirect=True)
def test_a_stored_run_gains_a_control_and_both_are_fine_tuned(stored):
    parent = api.train(run=stored / "run", fold=0, controls=True)
    options = {"fold": 0, "epochs": (0, 0, 0), "controls": True}
    run = api.train(stored / "records", stored / "tuned", fine_tune=parent.path, **options)
    for theirs, ours in (parent.path, run.path), (parent.control, run.control):
        expected = api.predict(theirs, records=stored / "records").set_index("image_name")["target"]
        found = pd.read_csv(ours / "fold0/phase3/predictions.csv")
        np.testing.assert_allclose(found["target"], expected[found["image_name"]], atol=1e-5)
    assert has_a_fair_control(parent.path) and has_a_fair_control(run.path)
    shutil.rmtree(parent.path)
    assert has_a_fair_control(run.path)


def weights_by_layer(run):
    layers = [layer for layer in api.load(run).layers if layer.weights]
    return {layer.name: np.concatenate([np.ravel(one) for one in layer.get_weights()]) for layer in layers}


@pytest.mark.parametrize("stored", ["v1"], indirect=True)
def test_in_fine_tuning_the_context_extractor_follows_the_primarys_and_the_fusion_is_kept(stored):
    api.train(stored / "records", stored / "tuned", fine_tune=stored / "run", fold=0, epochs=(1, 0, 0))
    before, after = weights_by_layer(stored / "run"), weights_by_layer(stored / "tuned")
    moved = {name: after[name] - before[name] for name in before}
    for name in "backbone", "mksa":
        assert np.abs(moved[name]).max() > 1e-5
        np.testing.assert_allclose(moved.pop(f"context_{name}"), moved.pop(name), atol=1e-6)
    assert "ccff" in moved and [name for name in moved if moved[name].any()] == ["classifier"]
