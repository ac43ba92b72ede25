import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data import leakage
from ciffnet.data.splits import all_rows, make_split
from ciffnet.data.synthetic import generate
from ciffnet.inference.submission import remark
from ciffnet.runs.folder import Description, Run
from ciffnet.runs.records_note import RecordsNote


def prepared(folder, rows, size=32):
    """Records of rows of name, patient, lesion and a picture's file or image."""
    folder.mkdir()
    for name, _, _, picture in rows:
        if isinstance(picture, Image.Image):
            picture.save(folder / f"{name}.jpg", quality=90)
        else:
            shutil.copy(picture, folder / f"{name}.jpg")
    table = pd.DataFrame([row[:3] for row in rows], columns=["image_name", "patient_id", "lesion_id"])
    table.assign(target=table.index % 2, fold=table.index * 2 // len(table) * (folder.name == "main")).to_csv(
        folder / "table.csv", index=False
    )
    return api.prepare(folder, folder / "table.csv", folder / "records", size=size)


def resized(file):
    return Image.open(file).resize((100, 100), Image.Resampling.LANCZOS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    generate(folder, 6, size=64)
    return sorted((folder / "images").iterdir())


@pytest.fixture
def main(files, tmp_path):
    """Fold 0 has M0 to M9, and fold 1 M10 to M19."""
    return prepared(tmp_path / "main", [(f"M{n}", f"A{n // 2}", f"B{n}", files[n]) for n in range(20)])


@pytest.fixture
def other(files, tmp_path):
    rows = [
        ("content", "", "", files[0]),
        ("m1_downsampled", "", "", files[21]),
        ("picture", "Z", "", resized(files[2])),
        ("lesion", "", "B3", files[23]),
        ("patient", "A2", "", files[24]),
        ("sibling", "Z", "", files[25]),
        ("of_fold_1", "", "", resized(files[15])),
        ("unrelated", "", "", files[26]),
    ]
    return prepared(tmp_path / "other", rows, size=48)


def added(split, main, extra):
    return set(extra.rows["image_name"][split.single_images[split.single_images >= len(main)] - len(main)])


def test_extra_loses_what_the_fold_has_and_pictures_are_read_once(main, other, monkeypatch):
    split = make_split(main, [other], 0, Config())
    assert added(split, main, other) == {"of_fold_1", "unrelated"}
    assert split.remarks[-1] == (
        "--extra adds 2 images to train on, and leaves out 6 that the fold or the validation split has too: "
        "1 by content, 1 by name, 1 by near-duplicate picture, 1 by lesion, 1 by patient, "
        "1 by a patient or lesion shared with one of those. The matches by near-duplicate picture are "
        "content = M0, of_fold_1 = M15, picture = M2."
    )
    monkeypatch.delattr(leakage, "near_duplicates")
    assert added(make_split(main, [other], 1, Config()), main, other) == set(other.rows["image_name"]) - {
        "of_fold_1"
    }


def test_baselines_leave_out_the_same(main, other, tmp_path, capsys):
    api.baselines(records=main.path, extra=other.path, out=tmp_path / "out")
    choices = pd.read_json(tmp_path / "out/choices.json")["folds"]["SVM"]
    assert [fold["training_images"] for fold in choices] == [10 + 2, 10 + 7]
    assert "Fold 1: --extra adds 7 images" in capsys.readouterr().err


def test_serial_numbers_are_one_image_only_where_most_pictures_agree(files, tmp_path):
    main = prepared(tmp_path / "main", [(n, "", "", files[n]) for n in range(8)])
    unrelated = prepared(tmp_path / "unrelated", [(n, "", "", files[n + 8]) for n in range(8)])
    split = make_split(main, [unrelated], 0, Config())
    assert len(added(split, main, unrelated)) == 8 and "8 names such as '0'" in split.remarks[-1]
    turned = [(n, "", "", resized(files[n]).rotate(90 * (n == 1))) for n in range(8)]
    copies = prepared(tmp_path / "copies", turned)
    assert added(make_split(main, [copies], 0, Config()), main, copies) == {"4", "5", "6", "7"}


def test_folders_in_names_and_numbered_patients():
    known = pd.DataFrame(
        {"image_name": ["train/ISIC_1", "a/left", "b/left", "a/1"], "patient_id": list("1234")}
    )
    other = pd.DataFrame(
        {"image_name": ["ISIC_1.jpg", "c/left", "a/left", "c/1", "x"], "patient_id": list("56781")}
    )
    overlap = leakage.by_ids(known, other.assign(lesion_id=""))
    assert overlap.reasons(np.arange(4)).tolist() == ["by name", "", "by name", "", "by patient"]
    assert "patient_id such as '1'" in overlap.caveats[0]


def warnings_on(inputs, records, extra, folds, place, capsys, gone=()):
    notes = {
        name: one and RecordsNote.of(one, place) for name, one in (("records", records), ("extra", extra))
    }
    run = Run(place, Description(config=Config(), **notes))
    run.save(records)
    run.uses_context = lambda chosen: False
    for one in gone:
        shutil.rmtree(one.path)
    capsys.readouterr()
    remark(run, inputs, dict.fromkeys(folds, 1))
    return capsys.readouterr().err


def test_scoring_warns_of_what_the_chosen_folds_saw(main, other, files, tmp_path, capsys):
    def said(inputs, extra, folds, gone=()):
        return warnings_on(inputs, main, extra, folds, tmp_path / "run", capsys, gone)

    assert "trained on these images" in said(main, None, [0, 1])
    assert "trained on 10 of these 20 images" in said(main, None, [0])
    assert "1 by content, 1 by name, 2 by near-duplicate picture, 1 by lesion, 1 by patient." in said(
        other, None, [0, 1]
    )
    assert "trained on 1 of these 8 images" in said(other, None, [0])
    single = prepared(tmp_path / "single", [("new", "", "", resized(files[26]))])
    assert said(single, None, [0, 1]) == "Scoring 1 image of 1 patient with phase 1 of folds 0, 1.\n"
    assert "in its --extra: 1 by near-duplicate picture." in said(single, other, [0, 1])
    without = said(other, single, [0, 1], gone=[main, single])
    assert "only names and patient ids are checked" in without and ": 1 by name, 1 by patient." in without
    assert "--extra records are no longer in" in without


def test_sets_never_share_a_patient_or_lesion_by_their_numbers(main, other):
    rows = all_rows(main, [other, other])
    for name in "patient", "lesion", "group":
        assert (rows.groupby(name)["record_set"].nunique() == 1).all()
        assert rows[name].nunique() == main.rows[name].nunique() + 2 * other.rows[name].nunique()
