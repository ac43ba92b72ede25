import json
import shutil

import numpy as np
import pytest

from ciffnet import api
from ciffnet.training.opening import holding
from tests.making import make_records


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.path, tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 8}, "width = 16, not 8"),
        ({"epochs": (1, 2, 2)}, "has trained 2 epochs of phase 1"),
        ({"epochs": (1, 2)}, "needs 3 values"),
        ({"widht": 8}, "Did you mean 'width'"),
        ({"fold": 2}, "--fold must be 0, 1 or all"),
        ({"phase": 4}, "--phase must be"),
        ({"config": "absent.toml"}, "does not exist"),
    ],
)
def test_a_run_refuses_what_contradicts_it(run, options, message):
    before = (run / "run.json").read_text()
    with pytest.raises(api.InputError, match=message):
        api.train(run=run, **options)
    assert (run / "run.json").read_text() == before


def test_a_run_refuses_other_records_and_so_does_init_from(run, tmp_path):
    other = make_records(tmp_path, 4).path
    for options in ({"run": run}, {"run": tmp_path / "new", "init_from": run}):
        with pytest.raises(api.InputError, match="other images, labels or folds"):
            api.train(other, **options)


def test_flags_override_the_file_and_init_from_keeps_phase_1(run, trained, tmp_path):
    (tmp_path / "a.toml").write_text("width = 8\nbfus = 1")
    new = api.train(run=tmp_path / "new", init_from=run, phase=1, config=tmp_path / "a.toml", width=4)
    assert (new.config.width, new.config.bfus, new.config.backbone) == (4, 1, "tiny")
    assert new.predictions(1).equals(trained.predictions(1))


@pytest.mark.parametrize("setting", [{"warmup_epochs": 1}, {"rotation": 10}, {"imbalance": "weights"}])
def test_init_from_refuses_a_setting_that_would_have_shaped_phase_1(run, tmp_path, setting):
    with pytest.raises(api.InputError, match=f"{next(iter(setting))} = .* shares these"):
        api.train(run=tmp_path / "new", init_from=run, phase=1, **setting)


def test_init_from_mixes_no_two_models(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    api.train(run=tmp_path / "new", init_from=run, phase=1, fold=0, seed=1)
    summary = other / "fold0/phase1/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"weights_digest": "another"}))
    for path in run, tmp_path / "new":
        with pytest.raises(api.InputError, match="would mix the two models"):
            api.train(run=path, init_from=other, phase=1, fold=1)
    assert api.train(run=tmp_path / "new", init_from=run, phase=1, fold=1).last_phase(1) == 1


def test_stopped_before_its_first_checkpoint_a_run_resumes_what_it_was_told(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("ciffnet.training.folds.train_folds", lambda *args: None)
    extra, path = make_records(tmp_path, 3, seed=5, prefix="EXTRA"), tmp_path / "run"
    api.train(cohort / "records", path, extra=extra.path, backbone="tiny", width=8)
    for again in {}, {"records": cohort / "records", "backbone": "tiny", "epochs": (1, 1, 1)}:
        resumed = api.train(run=path, **again)
        assert resumed.config.width == 8 and resumed.description.extras[0].fingerprint == extra.fingerprint
    anew = api.train(cohort / "records", path, backbone="vgg16")
    assert (anew.config.weights, anew.config.width, anew.description.extras) == ("imagenet", 256, [])


@pytest.mark.parametrize(("imbalance", "share"), [("weights", 1e-300), ("oversample", 0.999999)])
def test_a_positive_share_near_0_or_1_is_refused(cohort, tmp_path, imbalance, share):
    with pytest.raises(api.InputError, match="positive_share must be"):
        api.train(cohort / "records", tmp_path / "run", imbalance=imbalance, positive_share=share)


def test_a_fold_in_training_is_refused_and_another_is_not(run):
    with holding(run, [1]):
        with pytest.raises(api.InputError, match="Another process is training fold 1"):
            api.train(run=run, fold=1)
        assert api.train(run=run, fold=0).last_phase(0) == 3


def test_a_folder_that_is_no_run_is_left_alone(cohort):
    with pytest.raises(api.InputError, match="is not a run"):
        api.train(cohort / "records", cohort / "images", backbone="tiny")


def test_a_newer_format_is_refused_by_name(run):
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(api.InputError, match="run format version 99"):
        api.evaluate(run)


def test_weights_that_hold_pickled_objects_are_refused(run, cohort):
    np.savez(run / "fold0/phase1/weights.npz", **{"backbone/0": np.array([{}], dtype=object)})
    with pytest.raises(api.InputError, match="damaged.*allow_pickle"):
        api.predict(run, records=cohort / "records")
