"""Shuffling the rows and columns of the inputs changes no label, fold or figure."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api

ROWS = 90


def made_up(rng, layout):
    """A table, and which of its rows are melanomas."""
    diagnosis = pd.Series(rng.choice(["MEL", "NV", "BCC"], ROWS))
    labels = {
        "verdict": {"target": (diagnosis == "MEL").astype(int)},
        "both": {"dx": diagnosis, "target": (diagnosis != "NV").astype(int)},
        "one-hot": pd.get_dummies(diagnosis, dtype=int),
    }[layout]
    patient = rng.integers(0, 30, ROWS)
    table = pd.DataFrame(
        {
            "image_name": [f"img{n}" for n in range(ROWS)],
            "patient_id": patient,
            "age": rng.integers(20, 90, 30)[patient],
            "sex": rng.choice(["male", "female"], 30)[patient],
        }
    )
    return table.assign(**labels), (diagnosis == "MEL").to_numpy()


def shuffled(frame, rng):
    return frame.iloc[rng.permutation(len(frame)), rng.permutation(frame.shape[1])]


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(["verdict", "both", "one-hot"])))
def test_prepare(tmp_path, seed, layout):
    rng = np.random.default_rng(seed)
    table, melanoma = made_up(rng, layout)
    features = table[["image_name"]].assign(a=rng.normal(size=ROWS), b=rng.normal(size=ROWS))
    first = api.prepare(features=features, table=table, out=tmp_path / "first")
    again = api.prepare(features=shuffled(features, rng), table=shuffled(table, rng), out=tmp_path / "again")
    assert first.rows["target"].iloc[first.in_table_order()].tolist() == melanoma.tolist()
    kept = ["image_name", "patient_id", "target", "fold", "diagnosis", "age", "sex"]
    pd.testing.assert_frame_equal(again.rows[kept], first.rows[kept])
    np.testing.assert_array_equal(again.with_features(["a", "b"]).vectors, first.vectors)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(["verdict", "both", "one-hot"])))
def test_evaluate(seed, layout):
    rng = np.random.default_rng(seed)
    table, melanoma = made_up(rng, layout)
    tied = (rng.normal(size=ROWS) + melanoma).round(1)
    scores = table[["image_name"]].assign(pred=tied, fold=table["patient_id"] % 3)
    first = api.evaluate(predictions=scores, table=table, resamples=100)
    again = api.evaluate(predictions=shuffled(scores, rng), table=shuffled(table, rng), resamples=100)
    assert first["auc"] == pytest.approx(roc_auc_score(melanoma, tied))
    np.testing.assert_equal(again, first)
