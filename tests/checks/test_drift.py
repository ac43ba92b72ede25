"""The warnings that `predict` gives when its inputs are unlike those that the run trained on."""

import numpy as np
import pandas as pd

from ciffnet import api
from tests.making import odd_measurements, odd_vectors


def test_blank_unseen_and_rescaled_columns_are_warned_of(tmp_path, capsys):
    keep = ["Size (mm)", "lv_noise", "Skin Type"]
    records = api.prepare(table=odd_measurements(60), out=tmp_path / "records", keep=keep, folds=2)
    run = api.train(records.path, tmp_path / "run", fold=0, phase=1)
    new = odd_measurements(3, seed=1, prefix="NEW").drop(columns="target")
    capsys.readouterr()
    blank = api.predict(run.path, table=new.assign(**{"Skin Type": ""}))
    assert "Skin Type is known for 0%" in capsys.readouterr().err
    assert api.predict(run.path, table=new.assign(**{"Skin Type": "VI"})).equals(blank)
    assert "never learnt" in capsys.readouterr().err
    api.predict(run.path, table=new.assign(**{"Size (mm)": new["Size (mm)"] / 10}))
    assert "Check its units" in capsys.readouterr().err


def test_features_in_another_order_and_missing_ages_are_warned_of(tmp_path, capsys):
    (table, vectors), (new, new_vectors) = odd_vectors(30, 4), odd_vectors(30, 4, seed=1)
    table["age"] = np.random.default_rng(0).integers(30, 56, len(table))
    names, offsets = ["width", "asymmetry", "colour", "border"], [0, 50, 0, 0]
    features = pd.DataFrame(vectors + offsets, table["image_name"], names)
    records = api.prepare(features=features, table=table, out=tmp_path / "records", folds=2)
    run = api.train(records.path, tmp_path / "run", fold=0, phase=1, metadata=True)
    new = new.assign(image_name="new_" + new["image_name"], patient_id=new["patient_id"] + 100)
    capsys.readouterr()
    api.predict(run.path, features=(new_vectors + offsets)[:, ::-1], table=new)
    said = capsys.readouterr().err
    assert "2 of 4 features differ far from training: asymmetry is" in said and "0 of" in said
