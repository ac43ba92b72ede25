"""What an epoch trains and validates on.

The learning rate is too low to move a weight, so each loss follows from the scores that `predict` gives.
"""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ciffnet import api
from tests.making import odd_vectors

STILL = {"fold": 0, "phase": 1, "epochs": (1, 0, 0), "learning_rates": (1e-12,) * 3, "batch_size": 256}


def prepared(folder, table, vectors):
    vectors[:, 0] += table["target"]
    return api.prepare(features=vectors, table=table, out=folder)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """With enough positives for an inner split."""
    table, vectors = odd_vectors(240, 4)
    table["fold"] = np.minimum(table["patient_id"] % 5, 1)
    return prepared(tmp_path_factory.mktemp("vectors") / "records", table, vectors)


def scored(run, records):
    scores = api.predict(run.path, records=records.path).set_index("image_name")["target"]
    return records.rows.assign(score=records.rows["image_name"].map(scores))


def training_and_inner_rows(run, records):
    rows = scored(run, records).merge(pd.read_csv(run.split(0), dtype=str), on="patient_id")
    return rows[rows["use"] == "train"], rows[rows["use"] == "inner"]


def chance_of_the_label(rows):
    return rows["score"].where(rows["target"] == 1, 1 - rows["score"])


def with_positives_at_three_tenths(rows):
    by_class = -np.log(chance_of_the_label(rows)).groupby(rows["target"]).mean()
    return 0.7 * by_class[0] + 0.3 * by_class[1]


def focal_with_exponent_three(rows):
    right = chance_of_the_label(rows)
    return np.mean(-((1 - right) ** 3) * np.log(right))


@pytest.mark.parametrize(
    ("settings", "loss_of"),
    [
        ({"imbalance": "weights", "positive_share": 0.3}, with_positives_at_three_tenths),
        ({"imbalance": "focal", "focal_gamma": 3}, focal_with_exponent_three),
    ],
    ids=["weights", "focal"],
)
def test_the_inner_patients_are_judged_by_the_loss_that_the_others_are_trained_by(
    records, tmp_path, settings, loss_of
):
    run = api.train(records.path, tmp_path / "run", **STILL, **settings)
    (training, inner), epoch = training_and_inner_rows(run, records), run.history(0, 1).iloc[0]
    assert epoch["loss"] == pytest.approx(loss_of(training), rel=1e-4)
    assert epoch["val_loss"] == pytest.approx(loss_of(inner), rel=1e-4)
    assert epoch["val_auc"] == pytest.approx(roc_auc_score(inner["target"], inner["score"]), abs=1e-3)


def test_each_extra_set_counts_in_the_loss_by_its_weight(records, tmp_path):
    extras = []
    for seed, name in enumerate("AB", 1):
        table, vectors = odd_vectors(30, 4, seed)
        table = table.assign(**{key: name + table[key].astype(str) for key in ("image_name", "patient_id")})
        extras.append(prepared(tmp_path / name, table, seed * vectors))
    paths = [extra.path for extra in extras]
    run = api.train(records.path, tmp_path / "run", extra=paths, extra_weights=(0.25, 4), **STILL)
    sets = [training_and_inner_rows(run, records)[0], *(scored(run, extra) for extra in extras)]
    rows, weights = pd.concat(sets), np.repeat([1, 0.25, 4], list(map(len, sets)))
    expected = log_loss(rows["target"], rows["score"], sample_weight=weights)
    assert expected != pytest.approx(log_loss(rows["target"], rows["score"]), rel=1e-2)
    assert run.history(0, 1)["loss"][0] == pytest.approx(expected, rel=1e-4)


def test_each_epoch_has_the_same_rows_in_another_order(records, tmp_path):
    losses = []
    listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(logs["loss"]))
    api.train(records.path, tmp_path / "run", callbacks=[listener], **STILL | {"epochs": (3, 0, 0)})
    running_means = np.reshape(losses, (3, -1))
    np.testing.assert_allclose(running_means[:, -1], running_means[0, -1], rtol=1e-5)
    assert np.diff(np.sort(running_means[:, 0])).min() > 1e-4
