import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks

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
                self.model.get_layer("head").get_layer("logit").bias.assign([9.0])

    def for_each(fold, phase):
        return [Spoil(), callbacks.CSVLogger(tmp_path / f"fold{fold}-phase{phase}.csv")]

    recipe = {"monitor": "fold", "width": 8, "bfus": 1, "fold": 1, "callbacks": for_each}
    api.train(records.path, tmp_path / "run", epochs=(1, 1, 0), **recipe)
    assert "Fold 1 phase 2 keeps its starting weights" in capsys.readouterr().err
    run = api.train(records.path, tmp_path / "run", epochs=(1, 2, 0), **recipe)  # from the checkpoint
    for phase in (1, 2):
        assert pd.read_csv(tmp_path / f"fold1-phase{phase}.csv")[["fold", "phase"]].values.tolist() == [
            [1, phase]
        ]
    assert run.summary(1, 2)["chosen_epoch"] == 0
    np.testing.assert_allclose(run.predictions(2)["target"], run.predictions(1)["target"], atol=1e-6)
