"""Checks on the real samples in CIFFNET_SAMPLE_DATA, which are skipped without it."""

import io

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from ciffnet import api
from ciffnet.baselines import DCSMIL, MILRL, BagScaler
from tfrecords_tools.folds import assign_folds
from tfrecords_tools.links.groups import with_groups
from tfrecords_tools.tables.table import read_table


def test_lesion_count_alone_scores_0_721(sample_data, tmp_path):
    table = sample_data / "isic2020/tables/train.csv"
    pd.read_csv(table)[["image_name"]].assign(score=0.5).to_csv(tmp_path / "scores.csv", index=False)
    result = api.evaluate(predictions=tmp_path / "scores.csv", table=table, resamples=100)
    assert (round(result["count_only_auc"], 3), result["positives"], result["patients"]) == (0.721, 584, 2056)


def test_the_whole_tables_folds_are_even_and_part_no_duplicates(sample_data):
    rows = with_groups(
        read_table([sample_data / "isic2020/tables/ISIC_2020_Training_GroundTruth_v2.csv"]).rows
    )
    rows["fold"] = assign_folds(rows, 5, 0)
    folds = rows.groupby("fold")
    assert np.ptp(folds["target"].sum()) <= 1 and np.ptp(folds.size()) < 10
    assert rows.groupby("lesion_id")["fold"].nunique().max() == 1


@pytest.mark.parametrize(
    ("names", "column", "melanoma"),
    [
        (["HAM10000_metadata.csv"], "dx", "mel"),
        (["ISIC_2019_Training_GroundTruth.csv", "ISIC_2019_Training_Metadata.csv"], "MEL", "1"),
        (["isic2024_train-metadata.csv"], "iddx_3", "Melanoma"),
        (["isic_archive_metadata.csv"], "diagnosis_3", "Melanoma"),
    ],
)
def test_other_years_tables(sample_data, names, column, melanoma):
    paths = [sample_data / "other_tables" / name for name in names]
    rows = read_table(paths).rows
    expected = pd.read_csv(paths[0], dtype=str)[column].fillna("").str.startswith(melanoma)
    assert rows["target"].tolist() == expected.tolist() and rows["age"].notna().any()


def test_ham10000s_diagnoses_have_their_published_counts(sample_data):
    table = read_table(sample_data / "ham10000/metadata.csv", "malignant")
    counts = {"NV": 6705, "MEL": 1113, "BKL": 1099, "BCC": 514, "AKIEC": 327, "VASC": 142, "DF": 115}
    assert table.diagnoses["code"].value_counts().to_dict() == counts
    assert table.rows["target"].sum() == 1113 + 514 + 327


@pytest.mark.parametrize("name", ["isic2024_train-metadata.csv", "isic_archive_metadata.csv"])
def test_the_archives_diagnoses_agree_with_its_verdicts(sample_data, tmp_path, name):
    cells = pd.read_csv(sample_data / "other_tables" / name).rename(columns={"iddx_1": "diagnosis_1"})
    cells.drop(columns=["target", "diagnosis_1"], errors="ignore").to_csv(tmp_path / name, index=False)
    found = read_table(tmp_path / name, "malignant").rows["target"]
    assert found.tolist() == (cells["diagnosis_1"] == "Malignant").tolist()


def test_a_respelt_cohort_gives_the_same_records(sample_data, tmp_path):
    folder = sample_data / "isic2020"
    clean = pd.read_csv(folder / "cohort.csv", dtype=str)
    shouting = clean.assign(target=clean["target"].map({"0": " FALSE", "1": "True "})).rename(
        columns=str.upper
    )
    words = clean.assign(target=clean["benign_malignant"])
    spellings = [
        clean.to_csv(index=False),
        "\ufeffMy cohort;;\r\n\r\n" + "\r\n;;\r\n".join(shouting.to_csv(index=False, sep=";").splitlines()),
        words.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(index=False, sep="\t"),
        clean.assign(target=clean["target"] + ".0").iloc[:, ::-1].to_csv(quoting=1),
    ]
    found = []
    for n, text in enumerate(spellings):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8", newline="")
        manifest = api.prepare(folder / "images", tmp_path / "table.csv", tmp_path / str(n), size=16).manifest
        found.append((manifest.positives, manifest.index_sha256, manifest.shards))
    assert found[0][0] == 41 and found[1:] == found[:-1]


def test_originals_and_dicoms(sample_data, tmp_path):
    folder = sample_data / "isic2020"
    records = api.prepare(
        folder / "originals", folder / "originals.csv", tmp_path / "r", size=64, folds=1, geometry="squash"
    )
    for row, name in enumerate(records.rows["image_name"]):
        source = next((folder / "originals").glob(f"{name}.*"))
        if source.suffix == ".dcm":  # the JPEG inside it
            source = io.BytesIO(next(pydicom.encaps.generate_frames(pydicom.dcmread(source).PixelData)))
        expected = np.asarray(Image.open(source).resize((64, 64)), float)
        assert np.abs(np.asarray(Image.open(io.BytesIO(records.jpeg(row)))) - expected).mean() < 2.5
    assert records.rows["patient_id"].str.startswith("IP_").all()


@pytest.mark.parametrize("model", [DCSMIL(), MILRL()], ids=repr)
def test_musk1(sample_data, model):
    data = np.load(sample_data / "mil/musk1.npz")
    bags = [data["instances"][data["bag"] == n] for n in range(len(data["label"]))]
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(make_pipeline(BagScaler(), model), bags, data["label"], cv=folds).mean() >= 0.76
