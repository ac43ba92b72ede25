import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api, cli
from tests.making import odd_vectors
from tfrecords_tools._support.program import make_app


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two seeds on features. A third of the patients have no id, and their images share a lesion id."""
    folder, (table, vectors) = tmp_path_factory.mktemp("oof"), odd_vectors(90, 8)
    ids = table["patient_id"].astype(str)
    has_no_id = (table["patient_id"] % 3 == 0) & (table["target"] == 0)
    table = table.assign(
        patient_id=("=p" + ids).mask(has_no_id, ""), lesion_id=("L" + ids).where(has_no_id, "")
    )
    records = api.prepare(features=vectors, table=table, out=folder / "records", folds=2).path
    return [
        api.train(records, folder / f"seed{n}", seed=n, epochs=(0, 2, 0), monitor="train") for n in (0, 1)
    ]


def test_the_file_gives_the_runs_own_figures_and_intervals(runs, tmp_path):
    files = [run.path / "oof.csv" for run in runs]
    stored, of_run, of_file = (
        pd.read_csv(files[0]),
        api.evaluate(runs[0].path),
        api.evaluate(predictions=files[0]),
    )
    assert "target" not in stored and of_run["auc"] == pytest.approx(
        roc_auc_score(stored["label"], stored["score"])
    )
    for key in "auc", "auc_ci", "auc_within_folds", "patients", "images":
        assert of_file[key] == pytest.approx(of_run[key]), key

    folders = [run.path for run in runs]
    gains = [
        api.compare(*given, **named)["models"][1]["gain"]
        for given, named in (([folders], {}), ([], {"predictions": files}))
    ]
    assert gains[0] == pytest.approx(gains[1])
    blends = api.blend(folders, out=tmp_path / "a"), api.blend(predictions=files, out=tmp_path / "b")
    np.testing.assert_allclose(*([one["auc"] for one in blend["blends"]] for blend in blends))


def test_an_older_run_gets_the_file_but_a_users_own_is_kept(runs):
    run = shutil.copytree(runs[0].path, runs[0].path.with_name("copy"))
    (run / "oof.csv").write_text("mine\n")
    with pytest.warns(api.CiffnetWarning, match=r"oof\.csv"):
        api.train(run=run)
    assert (run / "oof.csv").read_text() == "mine\n"
    (run / "oof.csv").unlink()
    api.train(run=run)
    assert (run / "oof.csv").read_bytes() == (runs[0].path / "oof.csv").read_bytes()


def test_evaluate_fits_one_screen_and_hides_a_phase_without_epochs(runs, capsys):
    def printed(*flags):
        make_app(*cli.COMMANDS)(["evaluate", str(runs[0].path), *flags], standalone_mode=False)
        return capsys.readouterr().out

    short, full = printed(), printed("--full")
    assert len(short.splitlines()) <= 24 and "fold 1" in short and "Calibration" not in short
    assert "\nphase 2 " in short and "\nphase 3" not in full and "Calibration" in full
