"""`compare` on files of scores and on runs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.runs.folder import Run
from tests.evaluation.making import FIXTURES, score_files

RUN = FIXTURES / "v2/run"


def test_a_run_and_a_file_are_paired_by_image_whatever_their_order(tmp_path):
    held_out = Run(RUN).predictions(3)
    held_out[["image_name", "target"]][::-1].to_csv(tmp_path / "scores.csv", index=False)
    # A file's rows are sorted by the table's patients, so these ids give them an order of their own.
    patients = np.random.default_rng(0).permutation(len(held_out))
    table = pd.DataFrame({"image_name": held_out["image_name"], "patient_id": patients})
    result = api.compare(
        RUN, predictions=tmp_path / "scores.csv", table=table.assign(target=held_out["label"])
    )
    expected = roc_auc_score(held_out["label"], held_out["target"])
    assert [model["auc"] for model in result["models"]] == pytest.approx([expected, expected])
    assert result["rank_correlation"][0][1] == pytest.approx(1)


def test_compare_gives_each_models_gain_within_folds_over_the_first(tmp_path):
    given, labels = score_files(tmp_path, [0.5, 1.5])
    result = api.compare(**given, report=tmp_path / "report.html")
    first, second = (pd.read_csv(path, index_col=0).loc[labels.index] for path in given["predictions"])
    assert result["models"][1]["auc"] == pytest.approx(roc_auc_score(labels, second["score"]))
    folds = [first["fold"] == k for k in range(5)]
    gains = [
        roc_auc_score(labels[k], second["score"][k]) - roc_auc_score(labels[k], first["score"][k])
        for k in folds
    ]
    pairs = [labels[k].sum() * (1 - labels[k]).sum() for k in folds]
    assert [one["gain"] for one in result["models"]] == pytest.approx([0, np.average(gains, weights=pairs)])
    assert result["rank_correlation"][0][1] == pytest.approx(
        spearmanr(first["score"], second["score"])[0], abs=0.01
    )
    assert "train1" in (tmp_path / "report.html").read_text()

    second[5:].to_csv(given["predictions"][1])
    with pytest.raises(api.InputError, match="--allow-missing"):
        api.compare(**given)
    partial = api.compare(**given, allow_missing=True)
    assert partial["images"] == 2995 and "5 images" in partial["notes"][-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: 1 - p, "odd has an AUC under 0.5"),
        (lambda p: p * 0 + 0.5, "odd gives every image one score"),
        (logit, "b3 and odd rank the images identically"),
    ],
)
def test_a_model_that_is_reversed_constant_or_a_copy_is_warned_of(given, change, message):
    predictions = given["predictions"] | {"odd": change(given["predictions"]["b3"])}
    assert message in api.compare(predictions=predictions, table=given["table"])["notes"][0]
