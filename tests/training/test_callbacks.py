import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.data.loading import Images
from tests.making import ENGINE, SMALL, odd_vectors
from tfrecords_tools.records import Records

LIGHT = SMALL | {"mksa": False, "phase": 1, "fold": 0, "monitor": "fold"}


def test_keras_callbacks_stop_save_and_log_and_the_best_epoch_is_restored(cohort, tmp_path, capsys):
    records, steps = Records(cohort / "records"), []

    class Spoil(callbacks.Callback):
        """Ruins the model in every epoch after the first."""

        def on_epoch_begin(self, epoch, logs=None):
            bias = self.model.get_layer("classifier").get_layer("logit").bias
            bias.assign(bias + 5.0 * epoch)

    listeners = [
        Spoil(),
        callbacks.EarlyStopping(patience=1),
        callbacks.ModelCheckpoint(tmp_path / "epoch{epoch}.keras"),
        callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: steps.append(logs["loss"])),
    ]
    if ENGINE == "tensorflow":  # Keras writes these logs through TensorFlow.
        listeners.append(callbacks.TensorBoard(tmp_path / "logs", update_freq=1))
    run = api.train(records.path, tmp_path / "run", epochs=(9, 0, 0), callbacks=listeners, **LIGHT)
    history, rows = run.history(0, 1), np.flatnonzero(records.rows["fold"] == 0)
    assert history["epoch"].tolist() == [1, 2] and run.summary(0, 1)["chosen_epoch"] == 1
    assert len(steps) == 2 * -(-(len(records) - len(rows)) // 32)
    assert steps[-1] == pytest.approx(history["loss"].iloc[-1])
    if ENGINE == "tensorflow":
        assert list(tmp_path.glob("logs/train/events.*")) and list(tmp_path.glob("logs/validation/events.*"))

    images = {"primary": Images([records], run.config).take(rows, 0 * rows)}
    first, last = (
        keras.ops.sigmoid(keras.saving.load_model(tmp_path / f"epoch{n}.keras")(images)["logit"])
        for n in (1, 2)
    )
    np.testing.assert_allclose(run.predictions(1)["target"], first, atol=1e-5)
    assert np.abs(first - last).min() > 0.1
    api.train(run=run.path, phase=1, fold=0)
    assert "already done" in capsys.readouterr().err


def test_a_batch_hook_sees_each_steps_weights_and_sets_the_next_steps_rate(cohort, tmp_path):
    biases = []

    class EverySecondStep(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate.assign(0.0 if batch % 2 else 0.01)

        def on_train_batch_end(self, batch, logs=None):
            biases.append(self.model.get_layer("classifier").get_layer("logit").bias.numpy().item())

    api.train(cohort / "records", tmp_path / "run", epochs=(1, 0, 0), callbacks=[EverySecondStep()], **LIGHT)
    assert biases[0] == biases[1] != biases[2] == biases[3]


def test_callbacks_learn_the_fold_and_phase_and_a_spoilt_phase_keeps_its_start(tmp_path, capsys):
    table, vectors = odd_vectors(30, 4)
    records = api.prepare(features=vectors, table=table, out=tmp_path / "records", folds=2)

    class Spoil(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if logs["phase"] == 2:
                self.model.get_layer("logit").bias.assign([9.0])

    def for_each(fold, phase):
        return [Spoil(), callbacks.CSVLogger(tmp_path / f"fold{fold}-phase{phase}.csv")]

    recipe = {"monitor": "fold", "width": 8, "bfus": 1, "fold": 1, "callbacks": for_each}
    api.train(records.path, tmp_path / "run", epochs=(1, 1, 0), **recipe)
    assert "Fold 1 phase 2 keeps its starting weights" in capsys.readouterr().err
    run = api.train(records.path, tmp_path / "run", epochs=(1, 2, 0), **recipe)  # from the checkpoint
    for phase, epochs in (1, [0]), (2, [1, 2]):
        logged = pd.read_csv(tmp_path / f"fold1-phase{phase}.csv")
        assert logged[["epoch", "fold", "phase"]].values.tolist() == [[epoch, 1, phase] for epoch in epochs]
    assert run.summary(1, 2)["chosen_epoch"] == 0
    np.testing.assert_allclose(run.predictions(2)["target"], run.predictions(1)["target"], atol=1e-6)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    table, vectors = odd_vectors(40, 4)
    return api.prepare(features=vectors, table=table, out=tmp_path_factory.mktemp("vectors"), folds=2).path


ON_FEATURES = {"monitor": "fold", "width": 8, "bfus": 1, "schedule": "plateau"}


def logged_steps(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.step for event in EventAccumulator(str(folder)).Reload().Tensors(tag)]


def test_each_fold_has_one_history_with_the_validation_auc(features, tmp_path):
    listeners = [callbacks.CSVLogger(tmp_path / "log.csv")]
    if on_tensorflow := ENGINE == "tensorflow":
        listeners.append(callbacks.TensorBoard(tmp_path / "logs"))
    recipe = ON_FEATURES | {"epochs": (2, 3, 0), "callbacks": listeners, "tensorboard": on_tensorflow}
    api.train(features, tmp_path / "run", phase=1, **recipe)
    run = api.train(features, tmp_path / "run", **recipe)
    logged = pd.read_csv(tmp_path / "log.csv")
    assert set(logged) == {"epoch", "fold", "phase", "loss", "val_loss", "val_auc", "learning_rate"}
    for fold, own in logged.astype({"fold": int}).groupby("fold"):
        history = run.history(fold)
        assert own["epoch"].tolist() == [0, 1, 2, 3, 4] and own["phase"].tolist() == [1, 1, 2, 2, 2]
        assert history["epoch"].tolist() == [1, 2, 3, 4, 5]
        np.testing.assert_allclose(own[["loss", "val_auc"]], history[["loss", "val_auc"]])
        for folder in [run.path / "tensorboard", tmp_path / "logs"] if on_tensorflow else []:
            assert logged_steps(folder / f"fold{fold}/validation", "epoch_auc") == [0, 1, 2, 3, 4]
    assert logged["fold"].nunique() == 2 and not listeners[0].append


def test_the_weights_that_early_stopping_restores_are_kept(features, tmp_path):
    """It is told to seek the lowest AUC, so its choice is not the one that ciffnet would make."""
    stopping = callbacks.EarlyStopping("val_auc", mode="min", patience=2, restore_best_weights=True)
    seeking_the_highest = callbacks.EarlyStopping("val_auc", patience=99)
    recipe = ON_FEATURES | {"epochs": (1, 8, 0), "fold": 0, "context": 14, "scoring_context": 14}
    run = api.train(features, tmp_path / "run", callbacks=[stopping, seeking_the_highest], **recipe)
    history, held_out = run.history(0, 2), run.predictions(2)
    assert len(history) < 8 and seeking_the_highest.best == history["val_auc"].max()
    assert (
        run.summary(0, 2)["chosen_epoch"]
        == history["val_auc"].idxmin() + 1
        != history["val_loss"].idxmin() + 1
    )
    assert roc_auc_score(held_out["label"], held_out["target"]) == pytest.approx(history["val_auc"].min())


def test_what_a_callback_changes_after_an_epoch_survives_a_restart(features, tmp_path):
    class Halve(callbacks.Callback):
        def __init__(self, interrupted_at=None):
            super().__init__()
            self.interrupted_at = interrupted_at

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == self.interrupted_at:
                raise KeyboardInterrupt

        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate.assign(logs["learning_rate"] / 2)

    recipe = ON_FEATURES | {"epochs": (3, 0, 0), "fold": 0, "phase": 1, "learning_rates": (0.04, 1, 1)}
    with pytest.raises(KeyboardInterrupt):
        api.train(features, tmp_path / "run", callbacks=[Halve(interrupted_at=1)], **recipe)
    run = api.train(features, tmp_path / "run", callbacks=[Halve()], **recipe)
    assert run.history(0, 1)["learning_rate"].tolist() == pytest.approx([0.04, 0.02, 0.01])
