import numpy as np
import pytest
import tensorflow as tf
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from ciffnet import api
from ciffnet.evaluation.metrics import auc
from ciffnet.training import probe
from tests.making import odd_vectors

TABLE, VECTORS = odd_vectors(40, 4)
VECTORS[:, 0] += 2 * TABLE["target"]


def train(folder, vectors, **settings):
    api.prepare(features=vectors, table=TABLE, out=folder / "records", folds=2)
    return api.train(folder / "records", folder / "run", fold=0, **settings)


@pytest.mark.parametrize("seed", range(4))
def test_on_noise_each_of_the_probes_biases_is_the_log_odds_of_its_rows(seed):
    rng, labels = np.random.default_rng(seed), (np.arange(110) < 11).astype(float)
    noise = rng.normal(size=(1, 110, 3000)).astype("float32")
    weights, part = np.where(labels, 9.0, 1.0), rng.choice(3, 110, p=[0.2, 0.3, 0.5])
    fitted = probe.fit_probe(noise - noise.mean(axis=1), labels, weights, part)
    shares = [np.average(labels, weights=weights * (part != number)) for number in range(3)]
    np.testing.assert_allclose([fitted.bias, *fitted.without_part[:, -1]], logit([0.5, *shares]), atol=0.02)


def test_the_probe_solves_what_scikit_learn_does():
    labels, weights = TABLE["target"].to_numpy(), np.linspace(0, 2, len(TABLE))
    ours = probe.solve(VECTORS[None].astype("float32"), labels, weights, 4.0, np.zeros(5))
    theirs = LogisticRegression(C=0.25, tol=1e-8).fit(VECTORS, labels, weights)
    np.testing.assert_allclose(ours, [*theirs.coef_[0], *theirs.intercept_], atol=5e-3)


def test_the_probe_shrinks_noise_and_keeps_a_signal():
    rng = np.random.default_rng(0)
    labels, noise = rng.integers(0, 2, 300), rng.normal(size=(1, 300, 200)).astype("float32")
    kernel = probe.fit_probe(noise, labels, np.ones(300), np.arange(300) % probe.PARTS).kernel
    assert np.linalg.norm(kernel) < 0.3
    noise[0, :, :20] += labels[:, None] - 0.5
    kernel = probe.fit_probe(noise, labels, np.ones(300), np.arange(300) % probe.PARTS).kernel
    assert kernel[:20].mean() > 3 * np.abs(kernel[20:]).mean() > 0.1


def test_the_scale_of_each_feature_changes_nothing(tmp_path):
    scaled = VECTORS * [1e-12, 1e9, 1, 1] + [0, 0, 100, 0]
    one, other = (train(tmp_path / n, v, phase=1).predictions(1) for n, v in (("a", VECTORS), ("b", scaled)))
    np.testing.assert_allclose(one["target"], other["target"], atol=1e-3)
    assert auc(one["label"], one["target"]) > 0.8


def test_a_run_on_features_predicts_and_exports_what_it_held_out(tmp_path):
    run = train(tmp_path, VECTORS, epochs=(1, 1, 4), missing_context="black", weight_average=0.9)
    assert run.config.epochs == (1, 1, 0) and run.predictions(3).equals(run.predictions(2))
    scores = api.predict(run.path, features=VECTORS, table=TABLE, report=tmp_path / "patient.html")["target"]
    held_out = run.predictions(3).set_index("image_name")["target"]
    np.testing.assert_allclose(scores.set_axis(TABLE["image_name"])[held_out.index], held_out, atol=1e-5)
    serve = tf.saved_model.load(api.export(run.path, tmp_path / "model")).signatures["serving_default"]
    own = (TABLE["patient_id"] == TABLE["patient_id"].mode()[0]).to_numpy()
    assert own.sum() > run.config.scoring_context + 1
    np.testing.assert_allclose(
        serve(features=VECTORS[own].astype("float32"))["probability"], scores[own], atol=1e-5
    )
    api.evaluate(run.path, resamples=100, report=tmp_path / "report.html")
    with pytest.raises(api.InputError, match="hold 4 features, but --features has 3 features"):
        api.predict(run.path, features=VECTORS[:, :3])
    with pytest.raises(api.InputError, match="holds features, so these have no use: backbone"):
        api.train(tmp_path / "records", tmp_path / "other", backbone="tiny")
