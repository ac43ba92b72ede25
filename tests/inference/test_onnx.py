import ast
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.data.synthetic import draw_lesion
from tests.making import SMALL, environment_of, icc_profile, odd_measurements, odd_vectors, python

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

GUIDE = (Path(__file__).parents[2] / "docs/study.md").read_text(encoding="utf-8")
EXAMPLE = GUIDE.split("```python")[1].split("```")[0]
ALONE = "import sys; sys.modules.update(ciffnet=None, keras=None, tensorflow=None, jax=None, onnx=None)"
SIZES = [1, 3, 30]
PATIENTS = np.repeat([f"of_{size}" for size in SIZES], SIZES)
NAMES = [f"{patient}_{n:02}" for n, patient in enumerate(PATIENTS)]
QUICK = {"epochs": (1, 2, 0), "learning_rates": (1e-2, 1e-2, 1e-3)}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """`predict`'s arguments for patients of 1, 3 and 30 lesions, whose photographs are not square."""
    folder, rng = tmp_path_factory.mktemp("new"), np.random.default_rng(0)
    for n, name in enumerate(NAMES):
        image = draw_lesion(rng.uniform(0, 7), n % 3 == 0, np.array([226, 188, 168]), 60, rng)
        exif = Image.Exif()
        exif[0x0112] = 6 if n % 4 == 1 else 1
        camera = {"exif": exif, "icc_profile": icc_profile() if n % 5 == 2 else None}
        image.crop((0, 8, 60, 52)).resize((183, 131)).save(folder / f"{name}.jpg", quality=95, **camera)
    table = pd.DataFrame({"image_name": NAMES, "patient_id": PATIENTS})
    table["age"] = np.repeat([120, np.nan, 45], SIZES)
    table["sex"] = np.repeat(["", "female", "m"], SIZES)
    table["site"] = np.resize(["torso", "face", ""], len(table))
    table["width"] = np.resize([3.5, np.nan, 7, 4.25], len(table))
    table["skin"] = np.repeat(["II", "", "I"], SIZES)
    return {"images": folder, "table": table}


@pytest.fixture(scope="module")
def elaborate(cohort, tmp_path_factory):
    """Two folds on one frozen backbone, with metadata, `inputs`, black context and a size of their own."""
    folder, rng = tmp_path_factory.mktemp("elaborate"), np.random.default_rng(0)
    table = pd.read_csv(cohort / "table.csv")
    table = table.assign(width=rng.normal(5, 2, len(table)), skin=rng.choice(["I", "II"], len(table)))
    records = api.prepare(cohort / "images", table, folder / "set", size=32, folds=2, keep=["width", "skin"])
    recipe = {"metadata": True, "inputs": ("width", "skin"), "missing_context": "black", "size": 24}
    recipe |= {"comparator": "cbam", "mksa": False}  # Its maximum needs an operator to be replaced.
    run = api.train(
        records.path, folder / "run", fold="all", freeze_backbone=True, **recipe, **QUICK, **SMALL
    )
    return run.path, api.export(run.path, folder / "model.onnx", format="onnx")


@pytest.fixture(scope="module")
def without_context(trained, tmp_path_factory):
    file = tmp_path_factory.mktemp("alone") / "model.onnx"
    return api.export(trained.path, file, format="onnx", fold=0, phase=1)


def assert_scores_as_predict(file, run, **arguments):
    session = onnxruntime.InferenceSession(str(file))
    details = api.predict(run, details=True, **arguments).set_index("image_name")
    assert details["target"].std() > 1e-3  # Else any constant would do.
    patients = api.model_inputs(run, **arguments)
    assert sorted(len(names) for names, _ in patients) == SIZES
    for names, inputs in patients:
        probability, risk, flagged = session.run(["probability", "risk", "flagged"], inputs)
        np.testing.assert_allclose(probability, details["target"][names], atol=1e-4)
        np.testing.assert_allclose(risk, details["risk"][names], atol=1e-4)
        np.testing.assert_array_equal(flagged, details["flagged"][names])
    return session, patients


def test_folds_at_different_phases_score_as_predict(trained, new, tmp_path):
    assert_scores_as_predict(
        api.export(trained.path, tmp_path / "m.onnx", format="onnx"), trained.path, **new
    )


def test_a_model_without_context_scores_as_predict(trained, without_context, new):
    session, _ = assert_scores_as_predict(without_context, trained.path, fold=0, phase=1, **new)
    assert [one.name for one in session.get_inputs()] == ["primary"]


def test_metadata_columns_and_black_context_score_as_predict(elaborate, new):
    run, file = elaborate
    assert_scores_as_predict(file, run, **new)


@pytest.mark.parametrize("source", ["features", "table"])
def test_runs_without_images_score_as_predict_with_the_keras_models_outputs(source, tmp_path):
    lesions = {"image_name": NAMES, "patient_id": PATIENTS}
    if source == "features":
        table, vectors = odd_vectors(30, 5)
        records = api.prepare(table=table, features=vectors, out=tmp_path / "set", folds=2)
        new = {"table": pd.DataFrame(lesions), "features": vectors[: len(NAMES)] + 0.1}
    else:
        table, keep = odd_measurements(30), ["Size (mm)", "lv_noise", "Skin Type"]
        records = api.prepare(table=table, out=tmp_path / "set", folds=2, keep=keep)
        new = {"table": table[keep].head(len(NAMES)).assign(**lesions)}
    run = api.train(records.path, tmp_path / "run", fold=0, width=8, missing_context="black", **QUICK).path
    file = api.export(run, tmp_path / "m.onnx", format="onnx")
    session, patients = assert_scores_as_predict(file, run, **new)
    inputs, names = patients[1][1], [one.name for one in session.get_outputs()]
    expected = api.load(run)(inputs)
    assert set(names) == set(expected) >= {"logit", "attention", "context_logit"}
    for name, found in zip(names, session.run(names, inputs), strict=True):
        np.testing.assert_allclose(found, expected[name], atol=1e-4, err_msg=name)


def test_the_file_is_standard_onnx_and_holds_a_shared_backbone_once(elaborate):
    model = onnx.load(elaborate[1])
    onnx.checker.check_model(model, full_check=True)
    assert [one.domain for one in model.opset_import] == [""]
    assert [tuple(one.dims) for one in model.graph.initializer].count((16, 3, 3, 3)) == 1
    # For each of the two roles, the backbone has three convolutions, and each fold's CBAM has one.
    assert sum(node.op_type == "Conv" for node in model.graph.node) == 2 * (3 + 2)


def test_its_description_is_enough_to_encode_metadata(elaborate, new):
    run, file = elaborate
    about = onnxruntime.InferenceSession(str(file)).get_modelmeta().custom_metadata_map
    expected = {"size": "24", "records_size": "32", "geometry": "crop", "context": "10"}
    assert {key: about[key] for key in expected} == expected and "Research software" in about["notice"]
    assert 0 < json.loads(about["calibration"])["threshold"] < 1

    def encoded(cell, holds, words=(), at_most=np.inf, minus=0, over=1, column=None):
        if holds == "class":
            return cell in words
        return not np.isnan(cell) and (holds == "known" or (min(cell, at_most) - minus) / over)

    table, places = new["table"].set_index("image_name"), json.loads(about["metadata"])
    for names, inputs in api.model_inputs(run, **new):
        rows = [[encoded(table.loc[name, one["column"]], **one) for one in places] for name in names]
        np.testing.assert_allclose(inputs["primary_metadata"], np.float32(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("with_context", "patient"), [(True, "of_1"), (True, "of_3"), (True, "of_30"), (False, "of_30")]
)
def test_the_manuals_example_equals_predict_with_onnxruntime_alone(
    trained, elaborate, without_context, new, tmp_path, with_context, patient
):
    run, file = elaborate if with_context else (trained.path, without_context)
    shutil.copy(file, tmp_path / "model.onnx")
    (tmp_path / "patient").mkdir()
    names = [name for name, own in zip(NAMES, PATIENTS, strict=True) if own == patient]
    for name in names:
        shutil.copy(new["images"] / f"{name}.jpg", tmp_path / "patient")
    done = python("-c", ALONE + EXAMPLE, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    unknown = pd.DataFrame({"image_name": names, "patient_id": patient, "width": np.nan, "skin": ""})
    choice = {} if with_context else {"fold": 0, "phase": 1}
    arguments = {"images": tmp_path / "patient", "table": unknown, **choice}
    found = list(ast.literal_eval(done.stdout).values())
    np.testing.assert_allclose(found, api.predict(run, **arguments)["target"], atol=1e-4)


def test_under_jax_tensorflow_writes_it_or_its_absence_is_named(
    trained, without_context, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("ciffnet.backend.load", lambda: "jax")
    choice = {"format": "onnx", "fold": 0, "phase": 1}
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", environment_of("jax")["PYTHONPATH"])
        with pytest.raises(api.InputError, match="ONNX model was not written.*pip install tensorflow"):
            api.export(trained.path, tmp_path / "m.onnx", **choice)
    assert not list(tmp_path.iterdir())
    files = without_context, api.export(trained.path, tmp_path / "m.onnx", **choice)
    assert "in a process of its own" in capsys.readouterr().err
    images = {"primary": np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype(np.float32)}
    np.testing.assert_allclose(*(onnxruntime.InferenceSession(str(f)).run(["logit"], images) for f in files))


def change_a_weight(graph):
    kernel = next(one for one in graph.initializer if len(one.dims) == 4)
    kernel.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(kernel), kernel.name))


def leave_an_operator(graph):
    graph.node[0].op_type = "Digamma"


@pytest.mark.parametrize(
    ("fault", "message"),
    [(change_a_weight, "logit differs from Keras's"), (leave_an_operator, "no operator for its Digamma")],
)
def test_a_faulty_conversion_is_refused_and_the_earlier_file_stays(
    trained, without_context, tmp_path, monkeypatch, fault, message
):
    model, out = onnx.load(without_context), tmp_path / "m.onnx"
    fault(model.graph)
    monkeypatch.setattr("ciffnet.inference.onnx_file._converted", lambda *_: model)
    shutil.copy(without_context, out)
    with pytest.raises(api.InputError, match=message):
        api.export(trained.path, out, format="onnx", fold=0, phase=1)
    assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == without_context.read_bytes()


def test_erfc_becomes_standard_operators():
    from scipy.special import erfc

    from ciffnet.inference.onnx_file import OPSET, _replace_erfc

    helper, values = onnx.helper, np.linspace(-3, 3, 7, dtype=np.float32)
    x, z = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [7]) for name in "xz")
    nodes = [helper.make_node("Erfc", [source], [result]) for source, result in ("xy", "yz")]
    graph = helper.make_graph(nodes, "twice", [x], [z])
    _replace_erfc(graph)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
    [found] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})
    np.testing.assert_allclose(found, erfc(erfc(values)), atol=1e-6)


def test_what_cannot_be_written_is_refused_with_a_hint(trained, tmp_path, monkeypatch):
    def refused(name, message, **options):
        with pytest.raises(api.InputError, match=message):
            api.export(trained.path, tmp_path / name, **options)

    refused("model", "must end in .onnx", format="onnx")
    refused("model.onnx", "must end in .keras", format="keras")
    refused("model.onnx", "Add --format onnx")
    refused("model.keras", "Add --format keras")
    monkeypatch.setattr("ciffnet.inference.onnx_file._LARGEST_BYTES", 1000)
    refused("model.onnx", "at most 2 GB.*--fold K", format="onnx")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    refused("model.onnx", r"pip install '\.\[onnx\]'.*tf2onnx", format="onnx")
    assert not list(tmp_path.iterdir())
