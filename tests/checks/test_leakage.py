"""Images that are linked to a run's own are left out of `--extra` and `--test`, and stop `--fine-tune`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from ciffnet import api
from tests.making import SMALL, odd_vectors, textured

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {**SMALL, "epochs": (1, 0, 0), "phase": 1}
LINKED_TO_FOLD_0 = 6


def prepared(out, rows, folds, size=32):
    """Records of rows of name, patient, lesion and image."""
    table = pd.DataFrame([row[:3] for row in rows], columns=["image_name", "patient_id", "lesion_id"])
    table = table.assign(target=table.index % 2, fold=folds)
    return api.prepare({row[0]: row[3] for row in rows}, table, out, size=size).path


@pytest.fixture(scope="module")
def main(tmp_path_factory):
    """Fold 0 has M0 to M9, and fold 1 M10 to M19."""
    rows = [(f"M{n}", f"{n // 2:04}", f"B{n}", textured(n)) for n in range(20)]
    return prepared(tmp_path_factory.mktemp("main") / "records", rows, np.arange(20) // 10)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    rows = [
        ("content", "", "", textured(0)),
        ("m1_downsampled", "", "", textured(21)),
        ("flipped_and_cropped", "Z", "", ImageOps.mirror(textured(2)).crop((8, 2, 94, 88))),
        ("lesion", "", "b-03", textured(23)),
        ("patient", "2.0", "", textured(24)),
        ("sibling", "Z", "", textured(25)),
        ("of_fold_1", "", "", textured(15).transpose(Image.Transpose.ROTATE_90)),
        ("unrelated", "", "", textured(26)),
        ("unrelated_too", "", "", textured(27)),
    ]
    return prepared(tmp_path_factory.mktemp("other") / "records", rows, [0] * 7 + [1, 1], size=48)


@pytest.fixture(scope="module")
def run(main, tmp_path_factory):
    """Its records are gone."""
    folder = tmp_path_factory.mktemp("run")
    api.train(shutil.copytree(main, folder / "records"), folder / "run", **QUICK)
    shutil.rmtree(folder / "records")
    return folder / "run"


def test_extra_loses_what_each_fold_holds_out(main, other, tmp_path, capsys):
    api.baselines(records=main, extra=other, out=tmp_path / "out")
    choices = pd.read_json(tmp_path / "out/choices.json")["folds"]["SVM"]
    assert [fold["training_images"] for fold in choices] == [10 + 9 - LINKED_TO_FOLD_0, 10 + 9 - 1]
    assert "flipped_and_cropped = M2" in capsys.readouterr().err


def test_a_test_set_loses_what_the_run_saw_even_without_its_records(run, other, tmp_path):
    result = api.evaluate(run, test=other, resamples=100, report=tmp_path / "page.html")
    assert (result["seen_in_training"], result["images"]) == (LINKED_TO_FOLD_0 + 1, 2)
    assert "flipped_and_cropped" not in (tmp_path / "page.html").read_text()


def test_predict_warns_only_of_what_the_chosen_fold_trained_on(run, main, other, capsys):
    for records, fold, words in (
        (main, "all", "these"),
        (main, 0, "10 of these 20"),
        (other, 0, "1 of these 9"),
    ):
        api.predict(run, records=records, fold=fold)
        assert f"trained on {words} images" in capsys.readouterr().err
    api.predict(run, images=[textured(99)])
    assert "trained on" not in capsys.readouterr().err


def test_fine_tuning_is_refused_where_every_model_saw_a_held_out_image(run, other, tmp_path):
    with pytest.raises(api.InputError, match="each model of .* has seen"):
        api.train(other, tmp_path / "tuned", fine_tune=run, fold=0)


def test_a_run_knows_its_extra_and_its_parents_images_without_their_records(run, tmp_path):
    sets = {}
    for name, first in ("own", 100), ("extra", 200):
        rows = [(f"{name}{n}", "", "", textured(first + n)) for n in range(8)]
        sets[name] = prepared(tmp_path / name, rows, np.arange(8) // 4)
    parent = shutil.copytree(run, tmp_path / "parent")
    api.train(sets["own"], tmp_path / "tuned", fine_tune=parent, extra=sets["extra"], phase=1)
    for gone in parent, *sets.values():
        shutil.rmtree(gone)
    rows = [(f"new{n}", "", "", ImageOps.flip(textured(n))) for n in (3, 103, 203, 300, 301)]
    test = prepared(tmp_path / "test", rows, 0)
    assert api.evaluate(tmp_path / "tuned", test=test, resamples=100)["seen_in_training"] == 3


def test_serial_names_alone_link_nothing(tmp_path):
    ours, theirs = ([(str(n), "", "", textured(first + n)) for n in range(8)] for first in (0, 50))
    main, extra = (
        prepared(tmp_path / "main", ours, np.arange(8) // 4),
        prepared(tmp_path / "extra", theirs, 0),
    )
    api.baselines(records=main, extra=extra, out=tmp_path / "out")
    choices = pd.read_json(tmp_path / "out/choices.json")["folds"]["SVM"]
    assert [fold["training_images"] for fold in choices] == [4 + 8, 4 + 8]


def test_a_copy_is_never_its_originals_context(trained):
    images = {"a": textured(0), "a_again": ImageOps.mirror(textured(0)), "b": textured(1)}
    [(names, inputs)] = api.model_inputs(trained.path, images=images, fold=0)
    siblings = {
        name: {names[n] for n in own if n >= 0} for name, own in zip(names, inputs["index"], strict=True)
    }
    assert siblings["a"] == siblings["a_again"] == {"b"}


@pytest.mark.parametrize("kind", ["features", "table"])
def test_rounded_copies_of_rows_are_left_out_of_a_test(tmp_path, kind):
    table, vectors = odd_vectors(40, 12)
    vectors += 30
    new = table.assign(image_name="new_" + table["image_name"], patient_id="")[250:]

    def records(name, rows, values):
        if kind == "features":
            return api.prepare(features=values, table=rows, out=tmp_path / name, folds=2).path
        columns = pd.DataFrame(values, rows.index).add_prefix("x")
        return api.prepare(table=rows.join(columns), keep="x*", out=tmp_path / name, folds=2).path

    api.train(records("train", table[:300], vectors[:300]), tmp_path / "run", phase=1)
    test = records("test", new, vectors[250:].astype("float16").astype(float))
    assert api.evaluate(tmp_path / "run", test=test, resamples=100)["seen_in_training"] == 50


def test_vectors_that_were_fitted_to_an_images_label_are_not_written(run, main, other, tmp_path):
    out = tmp_path / "vectors.npz"
    for records, fold in (main, "all"), (main, 0), (other, "all"):
        with pytest.raises(api.InputError, match="fitted to their labels"):
            api.predict(run, records=records, fold=fold, features_out=out)
    assert not out.exists()
    api.predict(run, images={"held_out": textured(0)}, fold=0, features_out=out)
    api.train(main, tmp_path / "frozen", freeze_backbone=True, mksa=False, **QUICK)
    api.predict(tmp_path / "frozen", records=main, features_out=out)
    assert len(np.load(out)["features"]) == 20


def test_another_folds_weights_are_refused(run, main, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.copy(copy / "fold0/phase1/weights.npz", copy / "fold1/phase1")
    for command in (
        lambda: api.predict(copy, records=main),
        lambda: api.export(copy, tmp_path / "model.keras", format="keras"),
        lambda: api.train(main, tmp_path / "variant", init_from=copy),
        lambda: api.train(main, tmp_path / "tuned", fine_tune=copy),
    ):
        with pytest.raises(api.InputError, match="fold1.phase1.weights.npz is damaged"):
            command()


def test_a_new_run_is_refused_on_old_records_whose_folds_split_copies(tmp_path):
    with pytest.raises(
        api.InputError, match="(?s)one lesion: .* in fold 0, .* in fold 1.*Prepare the records"
    ):
        api.train(FIXTURES / "copies-v3", tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()
