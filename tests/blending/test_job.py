import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from ciffnet import api
from tests.blending.making import cohort, written_auc


def test_a_blend_nears_the_best_possible_on_unseen_images_and_metadata_adds_to_it(tmp_path):
    (train, labels), (test, unseen) = (cohort(tmp_path, [1, 1, 0], n, name) for n, name in enumerate("ab"))
    plain = api.blend(**train, out=tmp_path / "plain", no_metadata=True, submission=test["predictions"])
    # Two independent signals of one standard deviation allow an AUC of Φ(1).
    assert written_auc(tmp_path / "plain/submission.csv", unseen) == pytest.approx(0.841, abs=0.025)
    assert written_auc(tmp_path / "plain/oof.csv", labels) == pytest.approx(plain["blends"][-1]["auc"])
    assert abs(plain["weights"]["a2"]) < plain["weights"]["a0"] / 5 and plain["blends"][-1]["gain_ci"][0] > 0
    api.blend(**train, out=tmp_path / "all", submission=test["predictions"], test_table=test["table"])
    assert written_auc(tmp_path / "all/submission.csv", unseen) > 0.02 + written_auc(
        tmp_path / "plain/submission.csv", unseen
    )
    for options, message in [
        ({"submission": test["predictions"]}, "--test-table, or --no-metadata"),
        ({"submission": test["predictions"][:2]}, "one --submission for each"),
        (
            {"submission": [*test["predictions"][:2], train["predictions"][2]], "no_metadata": True},
            "differ in",
        ),
        ({}, "earlier blend"),
    ]:
        with pytest.raises(api.InputError, match=message):
            api.blend(**train, out=tmp_path / "all", **options)


def test_pure_noise_blends_to_chance(tmp_path):
    """Fitted on all rows, 40 such members would reach about 0.59."""
    result = api.blend(**cohort(tmp_path, [0] * 40)[0], out=tmp_path / "out", no_metadata=True)
    assert all(one["auc"] < 0.54 for one in result["blends"])


def test_compare_gives_each_models_gain_within_folds_over_the_first(tmp_path):
    given, labels = cohort(tmp_path, [0.5, 1.5])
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


def test_a_run_is_a_member_and_scores_the_test_records_itself(trained, tmp_path):
    records = trained.find(trained.description.records)
    other = trained.predictions(1)[["image_name", "target"]]
    other.to_csv(tmp_path / "other.csv", index=False)
    trained.images.to_csv(tmp_path / "table.csv", index=False)
    given = {"predictions": tmp_path / "other.csv", "table": tmp_path / "table.csv", "out": tmp_path / "out"}
    given |= {"submission": tmp_path / "other.csv", "test_records": records.path, "allow_missing": True}
    assert list(api.blend(trained.path, **given)["weights"]) == ["run", "other"]
    assert (
        pd.read_csv(tmp_path / "out/submission.csv")["image_name"].tolist()
        == other["image_name"].sort_values().tolist()
    )
