"""A run on named features: nothing rests on the order of columns or rows, or on the images' names."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ciffnet import api
from tests.making import odd_vectors

NAMES = ["width", "asymmetry", "colour", "border"]
RECIPE = {"fold": 0, "epochs": (0, 2, 0), "context": 3, "width": 8, "bfus": 1, "metadata": True}


def cohort(seed, prefix):
    table, vectors = odd_vectors(30, 4, seed)
    vectors[:, 0] += 2 * table["target"]
    table["image_name"] = prefix + table["image_name"]
    table["patient_id"] = prefix + table["patient_id"].astype(str)
    table["age"] = np.random.default_rng(seed).integers(30, 56, len(table))
    return table, pd.DataFrame(vectors * [1, 3, 1, 1] + [0, 50, 0, 0], table["image_name"], NAMES)


TABLE, FEATURES = cohort(0, "a")
NEW_TABLE, NEW_FEATURES = cohort(1, "b")


def prepared(place, features, table):
    return api.prepare(features=features, table=table, out=place, folds=2).path


def shuffled(frame, seed):
    return frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    extra = prepared(folder / "extra", *cohort(2, "c")[::-1])
    return api.train(prepared(folder / "records", FEATURES, TABLE), folder / "run", extra=extra, **RECIPE)


def scores(run, features, table):
    return api.predict(run.path, features=features, table=table).set_index("image_name")["target"]


def test_shuffling_rows_and_columns_changes_no_trained_score(run, tmp_path):
    table, features = cohort(2, "c")
    extra = prepared(tmp_path / "extra", shuffled(features, 1), shuffled(table, 1))
    records = prepared(tmp_path / "records", shuffled(FEATURES, 0), shuffled(TABLE, 0))
    again = api.train(records, tmp_path / "run", extra=extra, **RECIPE)
    assert again.description.records.feature_names != NAMES
    pd.testing.assert_frame_equal(again.predictions(2), run.predictions(2), atol=1e-6)


def test_shuffled_and_renamed_inputs_get_the_same_scores_and_figures(run, tmp_path, capsys):
    features = NEW_FEATURES.copy()
    features.iloc[1::3] = features.iloc[:-1:3].to_numpy()[: len(features.iloc[1::3])]
    features.iloc[2::6] = features.iloc[:-2:6].to_numpy()[: len(features.iloc[2::6])]
    expected = scores(run, features, NEW_TABLE)
    for seed in range(2):
        names = pd.Series(np.random.default_rng(seed).permutation(len(features)), features.index).map(
            "n{}".format
        )
        table = NEW_TABLE.assign(image_name=names.to_numpy())
        found = scores(
            run, shuffled(features.rename(index=names, columns=str.upper), seed), shuffled(table, seed)
        )
        np.testing.assert_allclose(found[names], expected, atol=1e-6)
    assert "Warning" not in capsys.readouterr().err

    own = (NEW_TABLE["patient_id"] == NEW_TABLE["patient_id"].mode()[0]).to_numpy()
    assert own.sum() > run.config.scoring_context + 1 and features[own].duplicated().any()
    serve = tf.saved_model.load(api.export(run.path, tmp_path / "model")).signatures["serving_metadata"]
    blank, age = tf.constant([""] * own.sum()), NEW_TABLE["age"][own].to_numpy("float32")
    served = serve(features=features[own].to_numpy("float32"), age=age, sex=blank, site=blank)
    np.testing.assert_allclose(served["probability"], expected[own], atol=1e-5)

    plain = prepared(tmp_path / "plain", NEW_FEATURES, NEW_TABLE)
    other = prepared(tmp_path / "other", shuffled(NEW_FEATURES.rename(index=names), 0), shuffled(table, 0))
    one, two = (api.evaluate(run.path, test=records, resamples=100) for records in (plain, other))
    assert (one["auc"], one["auc_ci"], one["controls"]) == (two["auc"], two["auc_ci"], two["controls"])


def test_fine_tuning_takes_the_columns_by_name_and_so_does_its_run(run, tmp_path, capsys):
    records = prepared(
        tmp_path / "records", NEW_FEATURES[NAMES[::-1]], NEW_TABLE.assign(age=NEW_TABLE["age"] * 12)
    )
    api.train(records, tmp_path / "run", fine_tune=run.path, fold=0, phase=1, epochs=(0, 0, 0), probe=False)
    assert "has ages of 360 to" in capsys.readouterr().err
    tuned = api.train(run=tmp_path / "run", fold=0)
    expected = api.predict(run.path, records=records).set_index("image_name")["target"]
    held_out = tuned.predictions(2).set_index("image_name")["target"]
    np.testing.assert_allclose(held_out, expected[held_out.index], atol=1e-5)


def test_other_names_are_refused_and_spare_or_unnamed_features_are_mentioned(run, capsys):
    with pytest.raises(api.InputError, match="--features lacks these features of the run: colour"):
        scores(run, NEW_FEATURES.rename(columns={"colour": "color"}), NEW_TABLE)
    expected = scores(run, NEW_FEATURES, NEW_TABLE)
    with_more = scores(run, NEW_FEATURES.assign(more=0.5)[["more", *NAMES]], NEW_TABLE)
    pd.testing.assert_series_equal(with_more, expected, atol=1e-6)
    assert "no use for these features of --features: more" in capsys.readouterr().err
    assert scores(run, NEW_FEATURES.to_numpy(), NEW_TABLE).equals(expected)
    said = capsys.readouterr().err
    assert "taken as width, asymmetry, colour, border" in said and "Warning" not in said


def test_the_same_vectors_under_new_names_leak_through_neither_extra_nor_test(run, tmp_path, capsys):
    table = TABLE.assign(image_name="x" + TABLE["image_name"], patient_id="x" + TABLE["patient_id"])
    copies = prepared(
        tmp_path / "copies", FEATURES.round(4).set_axis(table["image_name"])[NAMES[::-1]], table
    )
    held_out = run.images.query("fold == 0")
    assert api.evaluate(run.path, test=copies, resamples=100)["images"] == len(held_out)
    records = run.find(run.description.records).path
    api.train(records, tmp_path / "run", extra=copies, phase=1, **RECIPE)
    said = capsys.readouterr().err
    assert f"leaves out {len(held_out)} that the fold" in said and "xaSYNTHETIC_0 = aSYNTHETIC_0" in said


def test_an_age_that_is_the_label_is_refused_and_the_advice_works(tmp_path):
    records = prepared(
        tmp_path / "records", FEATURES, TABLE.assign(age=np.where(TABLE["target"], 60, np.nan))
    )
    with pytest.raises(api.InputError, match="column age gives the labels away.*metadata=false"):
        api.train(records, tmp_path / "run", **RECIPE)
    assert not (tmp_path / "run").exists()
    assert (
        api.train(records, tmp_path / "run", phase=1, **RECIPE | {"metadata": False}).summary(0, 1)["auc"]
        < 0.98
    )


def test_risks_without_context_are_calibrated_on_the_scores_without_it(run):
    held_out = run.predictions(2)
    found = api.predict(run.path, features=FEATURES, table=TABLE, context=0, details=True).set_index(
        "image_name"
    )
    found = found.loc[held_out["image_name"]]
    positives = np.sort(held_out["masked"][held_out["label"] == 1])
    threshold = positives[len(positives) - int(np.ceil(0.9 * len(positives)))]
    clear = (found["target"] - threshold).abs() > 1e-5
    assert (found["flagged"] == (found["target"] >= threshold))[clear].all()
    assert found["risk"].mean() == pytest.approx(held_out["label"].mean(), abs=0.003)
    with pytest.raises(api.InputError, match="Give --context 0, 1, 2, 3, or leave out"):
        api.predict(run.path, features=FEATURES, table=TABLE, context=4, details=True)


def test_an_exported_keras_model_predicts_with_any_batch_size(run, tmp_path):
    model = keras.saving.load_model(api.export(run.path, tmp_path / "model.keras", format="keras"))
    names, inputs = api.model_inputs(run.path, features=shuffled(NEW_FEATURES, 0), table=NEW_TABLE)[0]
    found = model.predict(inputs, batch_size=2, verbose=0)["probability"]
    np.testing.assert_allclose(found, scores(run, NEW_FEATURES, NEW_TABLE)[names], atol=1e-5)


def test_a_run_of_version_2_takes_a_files_columns_in_their_order_as_it_did(tmp_path, capsys):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/features-v2", tmp_path / "stored")
    inputs = {"features": stored / "features.csv", "table": stored / "table.csv"}
    table, expected = (
        pd.read_csv(inputs["table"]),
        pd.read_csv(stored / "submission.csv", index_col=0)["target"],
    )
    # That release gave each lesion three of its four siblings, so each one is left out in turn.
    place, gaps = table.groupby("patient_id").cumcount(), []
    for left_out in range(5):
        found = api.predict(stored / "run", features=inputs["features"], table=table[place != left_out])
        gaps.append((found.set_index("image_name")["target"] - expected).abs())
    assert (pd.concat(gaps, axis=1).min(axis=1) < 1e-5).sum() == len(expected)
    assert "are taken in their order: width, asymmetry, colour" in capsys.readouterr().err
    api.prepare(**inputs, out=stored / "records", folds=2)
    assert "already prepared" in capsys.readouterr().err
