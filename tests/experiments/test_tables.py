import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet.config import RECIPES, Config, read_settings
from ciffnet.runs.folder import Run
from experiments import published, tables
from experiments.study import Study


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_recipes_are_valid(path):
    config = Config().updated(read_settings(path))
    assert config.residual != path.stem.startswith("paper")


def test_table_1_has_nine_different_rows():
    assert len({Config().updated(tables.modules(row)) for row in published.TABLE_1}) == 9
    assert tables.modules("CCFF with 1 BFU") == {"mksa": False, "cff": False, "ccff": True, "bfus": 1}


def test_a_tables_gains_ignore_each_folds_calibration_and_the_order_of_rows(tmp_path):
    rows = pd.DataFrame({"image_name": np.arange(400), "patient_id": np.arange(400) // 2})
    rows = rows.assign(fold=rows["patient_id"] % 2, label=(rows.index % 5 == 0).astype(int))
    first = rows.assign(target=np.random.default_rng(0).normal(rows["label"]))
    shifted = first.assign(target=first["target"] + 9 * first["fold"])[::-1]
    study = Study(tmp_path, None, tmp_path, "all", {})
    study.write("t", "", {"a": first, "b": shifted}, {"b": "a"}, {"a": {"auc": 0.9}})
    found = pd.read_csv(tmp_path / "t.csv", index_col="row").loc["b"]
    assert found["auc"] == pytest.approx(roc_auc_score(shifted["label"], shifted["target"]))
    assert found[["gain", "gain_low", "gain_high"]].tolist() == [0, 0, 0]


def test_rows_share_phase_1_and_its_cache_and_resume(cohort, tmp_path, capsys):
    options = {"backbone": "tiny", "fold": "0", "settings": ["epochs=1,1,0", "width=8", "views=1"]}
    tables.tables("phases", cohort / "records", tmp_path, **options)
    assert (
        capsys.readouterr().err.count("phase 1 epoch") == 1 and len(list(tmp_path.glob("cache/*.npy"))) == 1
    )
    tables.tables("phases", cohort / "records", tmp_path, **options)
    assert " epoch " not in capsys.readouterr().err
    run, table = Run(tmp_path / "mksa-cff-ccff"), pd.read_csv(tmp_path / "phases.csv", index_col="row")
    first, second = (roc_auc_score(run.predictions(n)["label"], run.predictions(n)["target"]) for n in (1, 2))
    assert table.loc["phase 2", ["gain", "published_gain"]].tolist() == pytest.approx([second - first, 0.02])
