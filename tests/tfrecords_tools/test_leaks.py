from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from tfrecords_tools.labels import leaks
from tfrecords_tools.summary import show_summary

CASES = Path(__file__).parents[1] / "cases"
RNG = np.random.default_rng(0)
DIAGNOSIS = RNG.choice(6, 600, p=[0.12, 0.05, 0.03, 0.5, 0.2, 0.1])  # 0 is melanoma, and up to 2 malignant
LABELS = (DIAGNOSIS == 0).astype(int)
FAIR = np.column_stack(
    [RNG.normal(LABELS), RNG.random(600) < 0.2 + 0.6 * LABELS, RNG.poisson(1 + 3 * LABELS)]
)


@pytest.mark.parametrize("name", ["is-cancer-inside", "class-number-inside", "id-column"])
@pytest.mark.parametrize("last_heading", [None, "x"])
def test_each_case_gives_its_three_features_and_names_them(name, last_heading, tmp_path, capsys):
    cells = pd.read_csv(CASES / "features" / f"{name}.csv")
    if last_heading and len(cells.columns) == 5:
        cells.columns = [*cells.columns[:4], last_heading]
    cells.to_csv(tmp_path / "f.csv", index=False)
    table = CASES / "tables/labels.csv"
    records = api.prepare(features=tmp_path / "f.csv", table=table, out=tmp_path / "records", folds=2)
    expected = cells[["asymmetry", "border", "colour"]].to_numpy("float32")
    np.testing.assert_array_equal(records.vectors[records.in_table_order()], expected)
    show_summary(records, records.path)
    assert "The features are asymmetry, border, colour." in capsys.readouterr().out


@pytest.mark.parametrize(
    "recoded",
    [
        LABELS,
        7.5 - 2 * LABELS,
        np.array([3, 0, 5, 1, 4, 2])[DIAGNOSIS],
        DIAGNOSIS <= 2,
        LABELS ^ (np.arange(600) % 50 == 0),
        np.eye(6)[DIAGNOSIS],
        np.eye(6)[DIAGNOSIS][:, 1:],
    ],
    ids=[
        "copy",
        "scaled",
        "class numbers",
        "malignancy",
        "a few flipped",
        "one-hot",
        "one-hot less melanoma",
    ],
)
def test_a_recoding_is_found_and_fair_inputs_are_not(recoded):
    inputs = np.column_stack([FAIR, recoded])
    assert leaks.examine(inputs, LABELS) == (list(range(3, inputs.shape[1])), {})


def test_a_measurement_that_separates_the_classes_is_kept_with_a_warning(tmp_path, capsys):
    frame = pd.DataFrame(
        {"fair": FAIR[:, 0], "leaky": RNG.normal(-4 * LABELS), "melanoma_in_family": FAIR[:, 1]}
    )
    table = pd.DataFrame({"image_name": [f"i{n}" for n in range(600)], "target": LABELS})
    records = api.prepare(features=table[["image_name"]].join(frame), table=table, out=tmp_path / "records")
    assert records.manifest.feature_names == list(frame)
    assert f"perfectly: leaky (AUC {roc_auc_score(LABELS, -frame['leaky']):.3f})." in capsys.readouterr().err


def test_noise_is_seldom_taken_for_a_label_however_few_the_rows():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        rows = rng.integers(6, 30)
        inputs = np.column_stack(
            [rng.integers(0, rng.integers(2, 5), (rows, 10)), rng.normal(size=(rows, 10))]
        )
        found = leaks.examine(inputs, rng.permutation(rows) < rows // 3)
        alarms += bool(found.labels or found.suspects)
    assert alarms <= 10
