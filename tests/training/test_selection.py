"""Under default settings, phases 2 and 3 do no harm, and find context where there is some."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.training.selection import Gain
from tests.making import SMALL, make_records, odd_vectors, python

CHECKED = SMALL | {"monitor": "auto"}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def scores(run, phase):
    return run.predictions(phase)["target"].to_numpy()


def held_out_auc(run, phase):
    return roc_auc_score(run.predictions(phase)["label"], scores(run, phase))


def odd_records(folder, lesions, positives, noise=0):
    """A melanoma is an ordinary lesion of some other patient."""
    rng, rows = np.random.default_rng(0), np.arange(lesions)
    target = (rng.permutation(lesions) < positives).astype(int)
    vectors = rng.normal(size=(lesions, 16))[rows // 10]
    vectors[target == 1] = rng.normal(size=(positives, 16))
    vectors = np.hstack([vectors + rng.normal(0, 0.3, vectors.shape), rng.normal(size=(lesions, noise))])
    table = pd.DataFrame({"image_name": [f"L{n}" for n in rows], "patient_id": rows // 10, "target": target})
    return api.prepare(features=vectors, table=table, out=folder / "records", folds=2).path


def test_the_gain_is_set_against_the_noise_that_resampling_patients_shows():
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(150), 6)
    labels = (rng.random(900) < rng.uniform(0, 0.5, 150)[patient]).astype(int)
    before = np.round(labels + rng.normal(size=900), 1)  # with ties
    after = before + 0.3 * labels + rng.normal(size=150)[patient]

    moves = np.subtract(*(norm.ppf(pd.Series(one).rank() / 901) for one in (after, before)))

    def difference(rows):
        return moves[rows][labels[rows] == 1].mean() - moves[rows][labels[rows] == 0].mean()

    gain = Gain.of(labels, patient, before, after)
    resampled = [
        difference((6 * rng.integers(150, size=(150, 1)) + np.arange(6)).ravel()) for _ in range(999)
    ]
    assert gain.auc_after == pytest.approx(roc_auc_score(labels, after))
    assert gain.t == pytest.approx(difference(np.arange(900)) / np.std(resampled), rel=0.1)


def test_a_fusion_that_fits_noise_leaves_phase_1s_scores_and_so_does_its_control(tmp_path, capsys):
    rng, rows = np.random.default_rng(0), np.arange(800)
    target, vectors = (rng.random(800) < 0.08).astype(int), rng.normal(size=(800, 40))
    vectors[:, :4] += target[:, None]
    table = pd.DataFrame({"image_name": [f"L{n}" for n in rows], "patient_id": rows // 10, "target": target})
    records = api.prepare(features=vectors, table=table, out=tmp_path / "records", folds=2).path
    overfitting = {"weight_decay": 0, "dropout": 0, "epochs": (0, 8, 0), "learning_rates": (1e-4, 1e-2, 1e-5)}

    unchecked = api.train(records, tmp_path / "unchecked", monitor="train", **overfitting)
    assert held_out_auc(unchecked, 3) < held_out_auc(unchecked, 1) - 0.02
    run = api.train(records, tmp_path / "run", controls=True, **overfitting)
    assert capsys.readouterr().err.count("phase 2 keeps phase 1's scores") == 4
    for one in run, type(run)(run.control):
        np.testing.assert_allclose(scores(one, 3), scores(run, 1), atol=1e-6)
    predicted = api.predict(run.path, records=records, fold=0).merge(run.predictions(1), on="image_name")
    np.testing.assert_allclose(
        *predicted.query("fold == 0")[["target_x", "target_y"]].T.to_numpy(), atol=1e-5
    )
    result = api.evaluate(run.path, report=tmp_path / "report.html")
    assert result["verdict"]["answer"] == "no evidence" and result["controls"]["no_context"]["gain"] == 0
    assert any("kept phase 1's scores" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("lesions", "positives", "noise", "least"),
    [(30_000, 30, 0, 0.95), (2000, 40, 0, 0.85), (1000, 100, 240, 0.95)],
    ids=["rare", "few", "noisy"],
)
def test_context_is_found_with_rare_or_few_positives_and_among_noise(
    tmp_path, lesions, positives, noise, least
):
    run = api.train(
        odd_records(tmp_path, lesions, positives, noise), tmp_path / "run", fold=0, epochs=(0, 6, 0)
    )
    assert held_out_auc(run, 1) < 0.75 and held_out_auc(run, 3) > least
    # Drawing positives more often has not raised the probabilities.
    assert scores(run, 3).mean() < 3 * positives / lesions


def test_a_phase_3_that_ruins_the_model_is_undone(cohort, tmp_path, capsys):
    run = api.train(
        cohort / "records",
        tmp_path / "run",
        fold=0,
        epochs=(2, 1, 1),
        learning_rates=(1e-3, 1e-3, 0.1),
        **CHECKED,
    )
    assert "phase 3 keeps phase 2's scores" in capsys.readouterr().err
    np.testing.assert_allclose(scores(run, 3), scores(run, 2), atol=1e-6)
    assert run.summary(0, 3)["chosen_epoch"] == 0 and len(run.history(0, 3)) == 1
    uses = pd.read_csv(run.split(0))["use"].value_counts()
    assert uses["held out"] == 12 and 2 <= uses["inner"] <= 3, "even a small cohort has a validation split"


class Interrupting(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if logs["phase"] == 2 and epoch == 2:
            raise KeyboardInterrupt


def test_cross_validation_resumes_exactly_and_never_reads_the_held_out_labels(tmp_path):
    table, vectors = odd_vectors(80, 8)
    table["fold"] = table["patient_id"] % 2
    flipped = table.assign(target=np.where(table["fold"] == 0, 1 - table["target"], table["target"]))
    for name, one in ("true", table), ("flipped", flipped):
        api.prepare(features=vectors, table=one, out=tmp_path / name)
    recipe = {"fold": 0, "epochs": (0, 4, 0), "weight_average": 0.5, "dropout": 0.1}
    whole = api.train(tmp_path / "true", tmp_path / "whole", **recipe)
    with pytest.raises(KeyboardInterrupt):
        api.train(tmp_path / "flipped", tmp_path / "broken", callbacks=[Interrupting()], **recipe)
    resumed = api.train(run=tmp_path / "broken", fold=0)
    assert whole.summary(0, 2)["check"]["factor"] > 0.5
    assert resumed.summary(0, 2)["weights_digest"] == whole.summary(0, 2)["weights_digest"]
    assert resumed.history(0, 2)["val_loss"].tolist() == whole.history(0, 2)["val_loss"].tolist()


def test_without_patient_ids_the_later_phases_are_skipped(tmp_path, capsys):
    make_records(tmp_path, 10)
    table = pd.read_csv(tmp_path / "table.csv").drop(columns="patient_id")
    records = api.prepare(tmp_path / "images", table, tmp_path / "alone", size=32, folds=2).path
    run = api.train(records, tmp_path / "run", epochs=(1, 5, 5), controls=True, **CHECKED)
    assert "Phases 2 and 3 are skipped" in capsys.readouterr().err
    assert set(run.history(0)["phase"]) == {1} and not run.control.exists()
    predicted = api.predict(run.path, records=records, fold=0).merge(run.predictions(1), on="image_name")
    np.testing.assert_allclose(
        *predicted.query("fold == 0")[["target_x", "target_y"]].T.to_numpy(), atol=1e-5
    )
    assert "--controls" not in json.dumps(api.evaluate(run.path))
    api.train(run=run.path)
    assert not (run.fold(0) / "superseded").exists()


def test_the_main_command_starts_from_the_hubs_weights_and_the_probe(cohort, tmp_path):
    command = ["-m", "ciffnet.train", "--records", cohort / "records", "--phase", 1, "--fold", 0]
    done = python(*command, "--backbone", "efficientnet-b0", "--epochs", "0,1,1", cwd=tmp_path)
    if "Could not build" in done.stderr:
        pytest.skip("The hub cannot be reached")
    assert done.returncode == 0, done.stderr
    config = json.loads((tmp_path / "runs/default/run.json").read_text())["config"]
    assert (config["weights"], config["probe"], config["learning_rates"][0]) == ("noisy-student", True, 1e-4)
    assert json.loads((tmp_path / "runs/default/fold0/phase1/summary.json").read_text())["training_auc"] > 0.6


def test_a_config_file_or_an_old_run_with_withhold_still_opens(tmp_path, capsys):
    (tmp_path / "old.toml").write_text("withhold = 0.5\nepochs = [0, 1, 0]\n")
    run = api.train(odd_records(tmp_path, 300, 40), tmp_path / "run", fold=0, config=tmp_path / "old.toml")
    assert "sets withhold" in capsys.readouterr().err and run.config.epochs == (0, 1, 0)

    shutil.copytree(FIXTURES / "features-v2", tmp_path / "old")
    path = tmp_path / "old/run/run.json"
    stored = json.loads(path.read_text())
    stored["config"]["withhold"] = 0.05
    path.write_text(json.dumps(stored))
    for _ in range(2):  # The second command reads what the first has stored.
        old = api.train(tmp_path / "old/records", path.parent, fold=1, phase=1)
        assert old.config.monitor == "inner" and old.description.withheld == 0.05
    assert "train, after phase 1" in set(pd.read_csv(old.split(1))["use"])
