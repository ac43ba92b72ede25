"""The setting `inputs`, from records to exports."""

import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.api import InputError
from ciffnet.runs import controls
from ciffnet.runs.folder import Run
from tests.making import ENGINE, SMALL, odd_measurements

TABLE = odd_measurements(200)
NEW = odd_measurements(3, seed=1, prefix="NEW").drop(columns="target")
COLUMNS = ["Size (mm)", "lv_noise", "Skin Type"]
ARGUMENTS = {"size_mm": "Size (mm)", "lv_noise": "lv_noise", "skin_type": "Skin Type"}


def prepare(table, out, keep=COLUMNS, **options):
    return api.prepare(table=table, out=out, keep=keep, folds=2, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns")
    return api.train(prepare(TABLE, folder / "records").path, folder / "run", fold=0, controls=True)


def auc_of(run):
    found = run.predictions(2)
    return roc_auc_score(found["label"], found["target"])


def test_only_context_finds_a_measurement_that_differs_from_its_siblings(run):
    assert auc_of(run) > 0.9
    assert auc_of(Run(run.control)) == pytest.approx(0.5, abs=0.1)
    assert controls.is_equal(run, 0, 2)


def test_numbers_are_standardised_on_the_training_rows_that_have_them(run):
    training = TABLE.set_index("image_name").loc[run.images["image_name"][run.images["fold"] != 0]]
    mean, deviation = api.load(run.path).get_layer("columns").get_weights()
    numbers = training[["lv_noise", "Size (mm)"]]
    np.testing.assert_allclose([mean, deviation], [numbers.mean(), numbers.std(ddof=0)], rtol=1e-4)


def test_predict_gives_the_held_out_scores_whatever_the_order_names_and_spelling(run):
    held_out = run.predictions(2).set_index("image_name")["target"]
    table = TABLE[TABLE["image_name"].isin(held_out.index)].sample(frac=1, random_state=0)
    expected = held_out[table["image_name"]]
    table = table.assign(
        image_name=[f"other{n}" for n in range(len(table))], patient_id="x" + table["patient_id"]
    )
    table["Skin Type"] = table["Skin Type"].str.lower()
    table = table.iloc[:, ::-1].rename(columns=str.upper)
    np.testing.assert_allclose(api.predict(run.path, table=table)["target"], expected, atol=1e-5)


def test_a_renamed_copy_of_the_training_rows_is_noticed(run, capsys):
    api.predict(
        run.path,
        table=TABLE.assign(image_name="x" + TABLE["image_name"], patient_id="x" + TABLE["patient_id"]),
    )
    assert "as a copy" in capsys.readouterr().err


def test_missing_columns_and_words_among_numbers_are_refused(run, tmp_path):
    with pytest.raises(InputError, match=r"Size \(mm\).*nearest names are: Size mm"):
        api.predict(run.path, table=NEW.rename(columns={"Size (mm)": "Size mm"}))
    with pytest.raises(InputError, match="has not kept: lv_noise"):
        api.predict(run.path, records=prepare(NEW, tmp_path / "few", keep="s*").path)
    with pytest.raises(InputError, match="lv_noise needs numbers, but has 'high'"):
        api.predict(run.path, table=NEW.assign(lv_noise="high"))


def test_other_records_are_evaluated_with_the_control(run, tmp_path):
    records = prepare(odd_measurements(60, seed=5, prefix="TEST"), tmp_path / "test")
    found = api.evaluate(run.path, test=records.path, resamples=100, report=tmp_path / "report.html")
    assert found["auc"] > 0.9 and found["controls"]["no_context"]["auc"] < 0.65


def served(model, table, signature="serving_default", **more):
    import tensorflow as tf

    kinds = {name: tf.string if name == "skin_type" else tf.float32 for name in ARGUMENTS}
    columns = {name: tf.constant(table[column].tolist(), kinds[name]) for name, column in ARGUMENTS.items()}
    return model.signatures[signature](**columns, **more)["probability"]


def test_the_keras_export_scores_as_predict_does(run, tmp_path):
    expected = api.predict(run.path, table=NEW).set_index("image_name")["target"]
    model = keras.saving.load_model(api.export(run.path, tmp_path / "model.keras", format="keras"))
    for names, inputs in api.model_inputs(run.path, table=NEW):
        np.testing.assert_allclose(model.predict(inputs)["probability"], expected[names], atol=1e-5)


@pytest.mark.skipif(ENGINE != "tensorflow", reason="It loads a SavedModel.")
def test_the_saved_model_takes_columns_by_name(run, tmp_path):
    import tensorflow as tf

    patient = odd_measurements(6, seed=2, prefix="NEW").assign(patient_id="one")
    assert len(patient) > 1.5 * run.config.scoring_context
    patient.loc[10:, COLUMNS] = (
        patient.loc[10:, COLUMNS].assign(lv_noise=-0.0).round(-2)
    )  # These are often equal.
    patient.loc[:3, "Skin Type"] = [" i i", "VI", "", "iii"]
    path = api.export(run.path, tmp_path / "model")
    expected = api.predict(run.path, table=patient)["target"]
    np.testing.assert_allclose(served(tf.saved_model.load(path), patient), expected, atol=1e-5)
    described = json.loads((path / "export.json").read_text())["inputs"]
    assert {one["name"]: one["column"] for one in described} == ARGUMENTS
    assert "| `skin_type` | Skin Type | string | I, II, III |" in (path / "README.md").read_text()


@pytest.mark.skipif(ENGINE != "tensorflow", reason="It loads a SavedModel.")
def test_an_accent_is_one_class_however_unicode_writes_it(tmp_path):
    import tensorflow as tf

    composed, decomposed = {"Skin Type": {"II": "S\u00fcd"}}, {"Skin Type": {"II": "Su\u0308d"}}
    records = prepare(TABLE.replace(decomposed), tmp_path / "records")
    run = api.train(records.path, tmp_path / "run", fold=0, inputs=COLUMNS, epochs=(0, 1, 0))
    model = tf.saved_model.load(api.export(run.path, tmp_path / "model"))
    patient = NEW[NEW["patient_id"] == NEW["patient_id"].iloc[0]].assign(**{"Skin Type": "II"})
    expected = api.predict(run.path, table=patient.replace(decomposed))["target"]
    for spelling in composed, decomposed:
        np.testing.assert_allclose(
            api.predict(run.path, table=patient.replace(spelling))["target"], expected, atol=1e-6
        )
        np.testing.assert_allclose(served(model, patient.replace(spelling)), expected, atol=1e-5)
    assert not np.allclose(served(model, patient), expected, atol=1e-5)  # II is now no class.


def test_other_values_are_noticed_and_more_kept_columns_are_welcome(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    more = prepare(TABLE.assign(clinic="A"), tmp_path / "more", keep=[*COLUMNS, "clinic"])
    assert set(api.train(more.path, copy, fold=0, inputs=["s*", "LV noise"]).kept["clinic"]) == {"A"}
    other = prepare(TABLE.assign(lv_noise=TABLE["lv_noise"] + 1), tmp_path / "other")
    for arguments in {"run": copy}, {"run": tmp_path / "new", "init_from": copy}:
        with pytest.raises(InputError, match="other values in the columns"):
            api.train(other.path, fold=0, **arguments)
    control = Run(run.control)
    control.description.records.inputs_fingerprint = "other"
    assert "other --records" in controls.differences(run, control, 0, 2)[0]


def test_fine_tuning_keeps_the_parents_classes_and_extra_sets_may_lack_columns(run, tmp_path, capsys):
    clinic = odd_measurements(30, seed=3, prefix="CLINIC").replace({"Skin Type": {"I": "VI"}})
    extra = prepare(odd_measurements(10, seed=4, prefix="EXTRA"), tmp_path / "extra", keep="lv_noise")
    records = prepare(clinic.rename(columns=str.lower), tmp_path / "clinic")
    options = {"fine_tune": run.path, "extra": extra.path, "fold": 0, "epochs": (0, 1, 0)}
    tuned = api.train(records.path, tmp_path / "run", **options)
    assert tuned.description.inputs == run.description.inputs
    assert auc_of(tuned) > 0.85
    messages = capsys.readouterr().err
    assert "'VI'. They count as unknown" in messages and "count as unknown: Size (mm), Skin Type" in messages


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("sise", "nearest names are: size"),
        ("patient_id", "names the patients"),
        ("target", "holds labels"),
        ("mel_thick_mm", "only after the diagnosis"),
        ("depth", "by its blanks"),
        ("report", "by its values"),
        ("visit", "as an id has"),
        ("remarks", "free text"),
        ("empty", "no values"),
        ("weight", "needs numbers, but has '>100'"),
    ],
)
def test_columns_that_cannot_be_inputs(tmp_path, inputs, message):
    table = odd_measurements(60).rename(columns={"Size (mm)": "size"})
    positive, numbers = table["target"] == 1, np.arange(len(table))
    depth = table["size"].where(positive & (numbers % 4 == 0))
    table = table.assign(
        mel_thick_mm=depth, depth=depth, report=np.where(positive, "bad", "good"), visit=numbers, empty=""
    )
    table = table.assign(
        remarks="seen " + table["image_name"], weight=table["size"].astype(str).mask(numbers == 5, ">100")
    )
    with pytest.raises(InputError, match=message):
        api.train(prepare(table, tmp_path / "records", keep="*").path, tmp_path / "run", inputs=inputs)
    assert not (tmp_path / "run").exists()


def test_beside_images_and_metadata(cohort, tmp_path, capsys):
    table = pd.read_csv(cohort / "table.csv")
    table[COLUMNS] = TABLE[COLUMNS].iloc[: len(table)]
    records = prepare(table, tmp_path / "records", images=cohort / "images", size=32)
    with pytest.raises(InputError, match="no use for inputs"):
        api.train(records.path, tmp_path / "rival", architecture="l-cnn", inputs="*")
    options = {
        "inputs": "*",
        "metadata": True,
        "epochs": (1, 1, 1),
        "learning_rates": (1e-3,) * 3,
        "context": 3,
    }
    run = api.train(records.path, tmp_path / "run", fold=0, **options, **SMALL)
    held_out = run.predictions(3).set_index("image_name")["target"]
    rows = np.flatnonzero(records.rows["patient_id"] == run.predictions(3)["patient_id"][0])
    patient = table.set_index("image_name").loc[records.rows["image_name"][rows]].reset_index()
    expected, page = held_out[patient["image_name"]], tmp_path / "page.html"
    assert expected.between(0.01, 0.99).any()  # Scores near 0 or 1 would pass any of the tolerances below.
    found = api.predict(run.path, images=cohort / "images", table=patient, report=page, heat_maps=True)
    np.testing.assert_allclose(found["target"], expected, atol=1e-5)
    assert "data:image/png" in page.read_text()
    without = api.predict(
        run.path, images=cohort / "images", table=patient.assign(**dict.fromkeys(COLUMNS, ""))
    )
    assert not np.allclose(without["target"], expected, atol=1e-4)
    api.predict(run.path, images=cohort / "images")
    assert "are not given, and count as unknown" in capsys.readouterr().err
    if ENGINE == "tensorflow":
        import tensorflow as tf

        images = tf.stack([tf.io.decode_jpeg(records.jpeg(row)) for row in rows])
        own = records.rows.iloc[rows]
        fields = {name: tf.constant(own[name].tolist()) for name in ("age", "sex", "site")}
        model = tf.saved_model.load(api.export(run.path, tmp_path / "model"))
        np.testing.assert_allclose(
            served(model, patient, "serving_metadata", images=images, **fields), expected, atol=1e-5
        )


def test_beside_features_that_are_all_equal_names_do_not_choose_the_siblings(tmp_path):
    features = np.ones((len(TABLE), 2))
    records = prepare(TABLE, tmp_path / "records", features=features)
    run = api.train(records.path, tmp_path / "run", fold=0, inputs="size*", context=3, epochs=(0, 2, 0))
    scores = api.predict(run.path, table=NEW, features=features[: len(NEW)])["target"]
    renamed = NEW.assign(image_name=NEW["image_name"].to_numpy()[::-1])
    np.testing.assert_allclose(
        api.predict(run.path, table=renamed, features=features[: len(NEW)])["target"], scores, atol=1e-6
    )
    assert scores.std() > 1e-3
