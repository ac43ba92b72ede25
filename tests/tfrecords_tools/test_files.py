"""Tables, features and scores in the formats that users have, and images in a folder for each class."""

import gzip
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook
from sklearn.metrics import roc_auc_score

from ciffnet import api
from tfrecords_tools import command, limits
from tfrecords_tools.tables.files import TableSource, read_cells
from tfrecords_tools.tables.table import read_table

CASES = Path(__file__).parents[1] / "cases"
CLEAN = pd.read_csv(CASES / "tables/labels-utf-8.csv")
SCORES = pd.read_csv(CASES / "scores/usual-headings.csv")
SAVERS = {
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, engine="openpyxl"),
    "a.PARQUET": lambda frame, path: frame.to_parquet(path),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "a.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "a.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
}


def workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    "name", ["labels.xlsx", "labels.parquet", "labels.csv.gz", "labels-windows.csv", "labels-unicode.txt"]
)
def test_each_format_gives_the_clean_tables_records(name, tmp_path):
    found, clean = (
        api.prepare(CASES / "images", CASES / "tables" / one, tmp_path / one, size=16, folds=2)
        for one in (name, "labels-utf-8.csv")
    )
    assert found.manifest.index_sha256 == clean.manifest.index_sha256
    assert found.rows["site"].tolist() == CLEAN["site"].str.lower().tolist()


@pytest.mark.parametrize("name", SAVERS)
def test_features_and_scores_are_read_in_each_format(name, tmp_path):
    features = CLEAN[["image_name"]].assign(größe=np.arange(12) / 8, depth=np.arange(12) % 5 - 2.5)
    SAVERS[name](features, tmp_path / name)
    records = api.prepare(features=tmp_path / name, table=CLEAN, out=tmp_path / "records", folds=2)
    assert records.manifest.feature_names == ["größe", "depth"]
    np.testing.assert_array_equal(records.vectors, features[["größe", "depth"]])
    SAVERS[name](SCORES, tmp_path / name)
    result = api.evaluate(predictions=tmp_path / name, resamples=100)
    assert result["auc"] == pytest.approx(roc_auc_score(SCORES["y_true"], SCORES["y_prob"]))


def test_whole_ids_in_parquet_stay_whole_beside_blanks(tmp_path):
    pd.DataFrame({"image": ["a", "b"], "patient": pd.array([7, None])}).to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").rows["patient_id"].tolist() == ["7", "image:b"]


def test_of_several_sheets_only_one_may_be_a_table_of_images(tmp_path):
    table, path = [["image", "target"], ["a", 1], ["b", 0]], tmp_path / "a.xlsx"
    workbook(path, Notes=[["Exported in May"]], Empty=[], Lesions=table)
    assert read_table(path).rows["target"].tolist() == [1, 0]
    book = workbook(path, Draft=table, Final=table)
    with pytest.raises(api.InputError, match="several sheets.*Draft, Final"):
        read_table(path)
    book["Draft"].sheet_state, book.active = "hidden", 1
    book.save(path)
    assert len(read_table(path).rows) == 2
    workbook(path, Lesions=[["photo", "target"], ["a", 1]])
    with pytest.raises(api.InputError, match="photo, target in sheet Lesions.*--column image_name"):
        read_table(path)


def test_merged_cells_hold_for_all_their_rows_and_an_error_is_no_blank(tmp_path):
    rows = [["image", "patient", "target"], ["a", "p", 1], ["b", None, 0], ["c", "q", None]]
    book = workbook(path := tmp_path / "a.xlsx", Lesions=rows)
    book["Lesions"].merge_cells("B2:B3")
    book.save(path)
    assert read_table(path).rows[["patient_id", "target"]].to_numpy().tolist() == [
        ["p", 1],
        ["p", 0],
        ["q", -1],
    ]
    book["Lesions"]["C4"] = "#REF!"
    book.save(path)
    with pytest.raises(api.InputError, match="c has '#REF!'"):
        read_table(path)


@pytest.mark.parametrize("name", ["a.xlsx", "a.PARQUET", "a.csv.gz"])
def test_the_limit_holds_for_what_a_file_unpacks_to(name, tmp_path):
    SAVERS[name](pd.DataFrame({"image": ["a" * 200] * 5000, "target": 0}), path := tmp_path / name)
    assert path.stat().st_size < 100_000
    with pytest.raises(api.InputError, match="more than the limit"):
        read_cells(TableSource("a", path), ["image"], limit=100_000)


def test_a_sheet_with_one_far_cell_is_refused_before_it_is_filled(tmp_path):
    book = workbook(path := tmp_path / "a.xlsx", Lesions=[["image"], ["a"]])
    book["Lesions"]["XFD1048576"] = "x"
    book.save(path)
    with pytest.raises(api.InputError, match=f"{limits.SHEET_CELLS:,} cells"):
        read_table(path)


@pytest.mark.parametrize("name", ["a.xlsx", "a.PARQUET", "a.csv.gz"])
def test_a_file_that_was_cut_short_is_named(name, tmp_path):
    SAVERS[name](CLEAN, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(api.InputError, match=f"{name} is damaged"):
        read_table(path)


def test_other_formats_are_refused_with_what_to_save(tmp_path):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    (tmp_path / "a.csv").write_bytes(gzip.compress(b"image\na"))
    for name in "a.xls", "a.csv":
        with pytest.raises(api.InputError, match="Save it as"):
            read_table(tmp_path / name)


def in_folders(root, **counts):
    images = iter(sorted((CASES / "images").iterdir()))
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            shutil.copy(next(images), root / folder / f"{number}.jpg")
    return root


def test_a_folder_for_each_class_needs_no_table(tmp_path, capsys):
    images = in_folders(tmp_path / "images", melanoma=4, nevus=8)
    command.prepare(tmp_path / "records", images=images, size=16, folds=2)
    assert "from the folders' names" in capsys.readouterr().out
    rows = api.prepare(images, out=tmp_path / "records", size=16, folds=2).rows
    assert rows["source_hash"].nunique() == 12
    assert (rows["target"] == rows["image_name"].str.startswith("melanoma/")).all()


def test_the_classes_are_found_below_a_root_and_a_split(tmp_path):
    layout = {"train/MEL": 2, "train/Naevi/p1": 3, "test/MEL": 2, "test/bcc": 3, "test/unlabelled": 2}
    in_folders(tmp_path / "melanoma", **layout)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in (tmp_path / "melanoma").rglob("*.jpg"):
            archive.write(file, file.relative_to(tmp_path))
    rows = api.prepare(tmp_path / "all.zip", out=tmp_path / "records", size=16, folds=2).rows
    assert rows["target"].value_counts().to_dict() == {0: 6, 1: 4, -1: 2}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"0": 2, "1": 2}, "folders of --images are: 0, 1.*--diagnosis"),
        ({".": 2}, "Give a --table"),
        ({"melanoma": 2, "Muttermal": 2}, "'Muttermal'.*--diagnosis"),
        ({"malignant": 2, "benign": 2}, "'malignant'.*--positive malignant"),
        ({"melanoma": 2, "nevus": 2, ".": 1}, "in no class's folder: 0.jpg"),
    ],
)
def test_folders_that_do_not_give_the_labels_are_refused(layout, message, tmp_path):
    with pytest.raises(api.InputError, match=message):
        api.prepare(in_folders(tmp_path / "images", **layout), out=tmp_path / "records", size=16, folds=2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image,target;a,1;b,0;c,;d,NA;e,unknown", [1, 0, -1, -1, -1]),
        ("image,dx,target;a,MEL,;b,,0;c,no biopsy,", [1, 0, -1]),
        ("image,MEL,NV;a,X,;b,,X;c,,", [1, 0, -1]),
        ("image,target;a,1;b,0;c,maybe", "c has 'maybe'"),
        ("image,target;a,1;b,0;c,-1", "c has '-1'"),
        ("image,target;a,1;b,0;c,-", "either a negative or no label: c has '-'"),
        ("image,dx;a,MEL;b,NV;c,none", "either a negative or no label: c has 'none'"),
        ("image,dx;a,MEL;b,NV;c,;d,Basaliom", "'Basaliom'"),
        ("image,dx,malignant;a,MEL,1;b,NV,0;c,,;d,,1", "other cancers for d"),
        ("image,melanoma;a,X;b,;c,", "every row is positive or blank"),
    ],
)
def test_only_a_blank_label_makes_a_lesion_unlabelled(read, text, expected):
    if isinstance(expected, list):
        assert read(text.replace(";", "\n")).rows["target"].tolist() == expected
    else:
        with pytest.raises(api.InputError, match=expected):
            read(text.replace(";", "\n"))


def test_the_summary_counts_unlabelled_lesions(tmp_path, capsys):
    command.prepare(
        tmp_path / "records", [CASES / "tables/some-unlabelled.csv"], CASES / "images", size=16, folds=2
    )
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "all 4 12 4 3 3 3" in lines and any(
        line.startswith("Found no label for 3 images") for line in lines
    )


def test_a_column_that_gave_the_labels_is_not_called_unused(read):
    table = read("image,label,note\na,mel,x\nb,nv,y")
    assert (table.label_source, table.unused) == ("label", ["note"])
