"""A run belongs to no engine: what this one stored, the other scores and trains on."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.runs import weights
from ciffnet.runs.folder import Run
from tests.making import ENGINE, OTHER_ENGINE, SMALL, environment_of, python

CALLS = """
import json, sys
from ciffnet import api
for name, arguments in json.loads(sys.argv[1]):
    getattr(api, name)(**arguments)
"""
only_from_jax = pytest.mark.skipif(ENGINE != "jax", reason="Other tests do this under TensorFlow.")


def on_the_other_engine(*calls):
    done = python("-c", CALLS, json.dumps(calls, default=str), env=environment_of(OTHER_ENGINE))
    assert done.returncode == 0, done.stderr


def test_the_other_engine_scores_alike_and_resumes_each_phase_with_the_same_update(cohort, tmp_path):
    recipe = {"batch_size": 256, "metadata": True, "weight_decay": 0.1, "weight_average": 0.5, "size": 24}
    recipe |= {"learning_rates": (1e-3, 1e-2, 1e-4), "colour_jitter": 0.1, "mixup": 0.3}
    run = api.train(cohort / "records", tmp_path / "run", fold=0, epochs=(1, 1, 1), **recipe, **SMALL)
    scoring = {"run": run.path, "records": cohort / "records", "tta": 3}

    def one_more_update(name, phase):
        copy = shutil.copytree(run.path, tmp_path / f"{name}{phase}")
        return {"run": copy, "fold": 0, "phase": phase, "epochs": [2 if n == phase else 1 for n in (1, 2, 3)]}

    resumes = [("train", one_more_update("theirs", phase)) for phase in (1, 2, 3)]
    on_the_other_engine(("predict", scoring | {"out": tmp_path / "scores.csv"}), *resumes)
    scores = api.predict(**scoring)["target"]
    assert scores.std() > 2e-3
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv")["target"], scores, atol=1e-5)
    for phase in 1, 2, 3:
        ours, theirs = api.train(**one_more_update("ours", phase)), Run(tmp_path / f"theirs{phase}")
        assert [one.summary(0, phase)["engine"] for one in (ours, theirs)] == [ENGINE, OTHER_ENGINE]
        expected, found = (weights.load(one.checkpoint(0, phase)) for one in (ours, theirs))
        assert found.keys() == expected.keys() and found["optimizer/iterations"] == 2
        moments = [key for key in found if key.endswith(("momentum", "velocity")) and expected[key].any()]
        errors = [
            np.linalg.norm(found[key] - expected[key]) / np.linalg.norm(expected[key]) for key in moments
        ]
        # Rounding may put one of millions of values on the other side of a ReLU, which the layers below feel.
        assert len(errors) > 30 and np.median(errors) < 1e-5 and max(errors) < 1e-2
        np.testing.assert_allclose(
            theirs.predictions(phase)["target"], ours.predictions(phase)["target"], atol=1e-4
        )


@only_from_jax
def test_every_rival_trains_under_jax_and_tensorflow_scores_it_alike(cohort, tmp_path):
    table = pd.read_csv(cohort / "table.csv").head(70)
    table["diagnosis"] = np.where(table["target"], "melanoma", "nevus")
    (tmp_path / "masks").mkdir()
    for name in table["image_name"]:
        grey = Image.open(cohort / "images" / f"{name}.jpg").convert("L")
        grey.point(lambda level: 255 if level < 150 else 0).save(tmp_path / "masks" / f"{name}.png")
    records = api.prepare(
        cohort / "images", table, tmp_path / "records", size=16, folds=2, masks=tmp_path / "masks"
    )
    runs = {}
    for name, phases in {"ci-net": 2, "l-cnn": 2, "mb-dcnn": 3, "taxonomies": 1}.items():
        recipe = {"architecture": name, "epochs": [3] * phases, "learning_rates": [3e-3] * phases}
        runs[name] = api.train(records.path, tmp_path / name, fold=0, **recipe, **SMALL)
        losses = np.array([runs[name].history(0, phase)["loss"] for phase in runs[name].phases])
        assert losses[:, -1].sum() < losses[:, 0].sum(), name
    on_the_other_engine(
        *(
            ("predict", {"run": tmp_path / n, "records": records.path, "out": tmp_path / f"{n}.csv"})
            for n in runs
        )
    )
    for name, run in runs.items():
        both = run.predictions(run.phases[-1]).merge(pd.read_csv(tmp_path / f"{name}.csv"), on="image_name")
        np.testing.assert_allclose(both["target_x"], both["target_y"], atol=1e-5, err_msg=name)


@only_from_jax
def test_a_savedmodel_is_written_by_tensorflow_or_refused_with_a_hint(trained, cohort, tmp_path, monkeypatch):
    with pytest.raises(api.InputError, match="pip install tensorflow.*--format keras"):
        api.export(trained.path, tmp_path / "model", fold=0)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("PYTHONPATH", "")
    api.export(trained.path, tmp_path / "model", fold=0)
    names, inputs = api.model_inputs(trained.path, records=cohort / "records", fold=0)[0]
    np.save(tmp_path / "images.npy", inputs["primary"].astype("uint8"))
    script = (
        "import numpy as np, tensorflow as tf; model = tf.saved_model.load('model');"
        "print(model.signatures['serving_default'](images=np.load('images.npy'))['probability'].numpy().tolist())"
    )
    served = json.loads(python("-c", script, cwd=tmp_path, check=True).stdout)
    expected = api.predict(trained.path, records=cohort / "records", fold=0).set_index("image_name")["target"]
    np.testing.assert_allclose(served, expected[names], atol=1e-5)
