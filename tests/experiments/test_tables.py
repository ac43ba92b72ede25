from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet.config import Config, read_settings
from ciffnet.runs.folder import Run
from experiments import published, tables

CONFIGS = sorted((Path(tables.__file__).parent / "configs").glob("*.toml"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_configs_are_valid(path):
    config = Config().updated(read_settings(path))
    assert config.residual != path.stem.startswith("paper")


def test_table_1_has_nine_different_rows():
    assert len({Config().updated(tables.modules(row)) for row in published.TABLE_1}) == 9
    assert tables.modules("CCFF with 1 BFU") == {"mksa": False, "cff": False, "ccff": True, "bfus": 1}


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
