from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.runs.folder import Run

RUN = Path(__file__).parents[1] / "fixtures/v2/run"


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
