import shutil
from pathlib import Path

import numpy as np

from ciffnet import api
from ciffnet.runs.folder import Run
from ciffnet.runs.networks import load_network


def weights_by_part(run):
    parts = load_network(run, 0, 3).parts
    return {
        name: np.concatenate([np.ravel(one) for one in part.get_weights()]) for name, part in parts.items()
    }


def test_in_fine_tuning_the_context_extractor_follows_the_primarys_and_the_head_is_kept(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path / "stored")
    parent = Run(stored / "run")
    run = api.train(stored / "records", tmp_path / "run", fine_tune=parent.path, fold=0, epochs=(1, 0, 0))
    before, after = weights_by_part(parent), weights_by_part(run)
    moved = {name: after[name] - before[name] for name in before}
    for name in ("backbone", "neck"):
        assert np.abs(moved[name]).max() > 1e-5
        np.testing.assert_allclose(moved[f"context_{name}"], moved[name], atol=1e-6)
    assert not moved["head"].any()
