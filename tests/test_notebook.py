"""The Kaggle notebook's cells, run on a CPU that is made to look like each of Kaggle's machines."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from ciffnet.data.synthetic import generate
from tfrecords_tools.prepare import prepare

NOTEBOOK = Path(__file__).parents[1] / "notebooks/kaggle.ipynb"
TRAIN = "--backbone tiny --phase 1 --epochs 1,1,1"
QUICK = {"PREPARE": "--size 16 --folds 2", "TRAIN": TRAIN, "PREDICT": "", "EVALUATE": "--resamples 100"}
TWO_T4, P100 = ["Tesla T4"] * 2, ["Tesla P100-PCIE-16GB"]


class Kaggle:
    """A machine's inputs and output, which notes the commands that the notebook starts."""

    def __init__(self, folder, monkeypatch, gpus=(), tpu=False):
        self.inputs, self.output = folder / "input", folder / "working"
        self.job, self.started = self.output / "ciffnet-job", []
        for path in self.inputs, self.output, folder / "bin":
            path.mkdir()
        program = folder / "bin/nvidia-smi"
        lines = [f"echo 'GPU {n}: {name} (UUID: GPU-{n})'\n" for n, name in enumerate(gpus)]
        program.write_text("#!/bin/sh\n" + "".join(lines))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        for name in "ISTPUVM", "TPU_ACCELERATOR_TYPE", "KERAS_BACKEND":
            monkeypatch.delenv(name, raising=False)
        if tpu:
            monkeypatch.setenv("ISTPUVM", "1")
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        start = subprocess.Popen

        def noting(command, **options):
            process = start(command, **options)
            if "-m" in command:
                self.started.append((command[3:], options["env"], process))
            return process

        monkeypatch.setattr(subprocess, "Popen", noting)

    def run(self, last="evaluate", **settings):
        """Run the cells up to the one named `last`, and return their variables."""
        names = {}
        for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
            if cell["id"] == "settings":
                names |= {"INPUT": self.inputs, "OUTPUT": self.output, **QUICK, **settings}
            if cell["id"] == last:
                return names

    def attach(self, folder, name):
        shutil.copytree(folder, self.inputs / name)

    def trainings(self):
        """The fold and the card of each `ciffnet train`."""
        found = []
        for command, environment, _ in self.started:
            if command[1] == "train":
                fold = command[command.index("--fold") + 1] if "--fold" in command else "all"
                found.append((fold, environment["CUDA_VISIBLE_DEVICES"]))
        return found

    def summary(self, fold):
        return json.loads((self.job / f"run/fold{fold}/phase1/summary.json").read_bytes())


@pytest.fixture(scope="module")
def competition(tmp_path_factory):
    data, scratch = tmp_path_factory.mktemp("competition"), tmp_path_factory.mktemp("generated")
    (data / "jpeg").mkdir()
    for part, patients, unknown in ("train", 12, []), ("test", 2, ["target"]):
        table = pd.read_csv(generate(scratch / part, patients, seed=patients, prefix=part))
        table.drop(columns=unknown).to_csv(data / f"{part}.csv", index=False)
        (scratch / part / "images").rename(data / "jpeg" / part)
    return data


def attach_records(kaggle, competition):
    """An earlier output that ran out of time before it trained anything."""
    kaggle.attach(competition, "melanoma")
    for part in "train", "test":
        out = kaggle.inputs / "earlier/ciffnet-job" / part
        prepare(competition / "jpeg" / part, competition / f"{part}.csv", out, size=16, folds=2)


def assert_submitted(kaggle, competition):
    submission = pd.read_csv(kaggle.output / "submission.csv")
    assert list(submission) == ["image_name", "target"] and submission["target"].between(0, 1).all()
    assert submission["image_name"].equals(pd.read_csv(competition / "test.csv")["image_name"])


def test_two_cards_train_a_fold_each_and_a_p100_goes_on_from_their_zipped_output(
    competition, tmp_path_factory, capsys, monkeypatch
):
    with monkeypatch.context() as patched:
        first = Kaggle(tmp_path_factory.mktemp("t4"), patched, TWO_T4)
        first.attach(competition, "competitions/melanoma")
        report = first.run()["report"]
    assert first.trainings() == [("0", "0"), ("1", "1"), ("all", "0")]
    assert not any("--weights" in command for command, _, _ in first.started)
    printed = capsys.readouterr().out
    assert "\n[fold 0] " in printed and "\n[fold 1] " in printed
    assert "\nFold 0 phase 1 is already done.\nFold 1 phase 1 is already done." in printed
    calibration = json.loads((first.job / "run/calibration.json").read_bytes())
    assert [one["fold"] for one in calibration["folds"]] == [0, 1]
    assert_submitted(first, competition)
    assert "AUC" in (first.output / "report.html").read_text() and "AUC" in report._repr_html_()

    second = Kaggle(tmp_path_factory.mktemp("p100"), monkeypatch, P100)
    second.attach(competition, "melanoma")
    shutil.make_archive(second.inputs / "notebooks/someone/earlier/_output_", "zip", first.output)
    shutil.make_archive(second.inputs / "unrelated/_output_", "zip", competition / "jpeg/test")
    second.run("train", FOLDS=[1], TRAIN=TRAIN.replace("1,1,1", "2,1,1"), WEIGHTS="none")
    assert second.trainings() == [("1", "0")] and len(second.started) == 1
    assert "--weights none" in " ".join(second.started[0][0])
    assert "Fold 1 phase 1: going on to 2 epochs" in capsys.readouterr().out
    assert second.summary(0) == first.summary(0) and second.summary(1)["epochs"] == 2
    assert list(second.output.iterdir()) == [second.job]


def test_a_tpu_trains_under_jax_on_all_cores_in_one_process(competition, tmp_path, monkeypatch):
    kaggle = Kaggle(tmp_path, monkeypatch, tpu=True)
    attach_records(kaggle, competition)
    kaggle.run("predict", TRAIN=f"{TRAIN} --set cpu_replicas=2")
    assert kaggle.trainings() == [("all", "")]
    assert_submitted(kaggle, competition)
    for _, environment, _ in kaggle.started:
        assert environment["KERAS_BACKEND"] == "jax"
        assert Path(environment["JAX_COMPILATION_CACHE_DIR"]).parent == kaggle.job
    assert kaggle.summary(1)["replicas"] == 2
    assert kaggle.summary(1)["engine"] == "jax"


def test_out_of_time_it_stops_both_cards_and_says_how_to_go_on(competition, tmp_path, capsys, monkeypatch):
    kaggle = Kaggle(tmp_path, monkeypatch, TWO_T4)
    attach_records(kaggle, competition)
    assert kaggle.run(HOURS=2 / 3600, TRAIN=TRAIN.replace("1,1,1", "1000,1,1"))["report"] is None
    assert len(kaggle.started) == 2 and all(process.returncode for _, _, process in kaggle.started)
    assert "Out of time" in capsys.readouterr().out and list(kaggle.output.iterdir()) == [kaggle.job]


def test_a_free_card_takes_the_next_command_and_a_failure_stops_the_rest(tmp_path, monkeypatch):
    (tmp_path / "work.py").write_text(
        "import sys, time; time.sleep(int(sys.argv[1])); sys.exit(int(sys.argv[2]))"
    )
    monkeypatch.chdir(tmp_path)
    kaggle = Kaggle(tmp_path, monkeypatch, TWO_T4)
    commands = {"long ": ["work", "60", "0"], "short ": ["work", "0", "0"], "bad ": ["work", "0", "1"]}
    with pytest.raises(RuntimeError, match="bad work 0 failed"):
        kaggle.run("commands")["run_all"](commands | {"never ": ["work", "0", "0"]})
    ends = [(env["CUDA_VISIBLE_DEVICES"], process.returncode) for _, env, process in kaggle.started]
    assert ends == [("0", -signal.SIGTERM), ("1", 0), ("1", 1)]


@pytest.mark.parametrize(
    ("gpus", "setting", "machine", "cards"),
    [
        ([], "auto", "cpu", [""]),
        (TWO_T4, "gpu", "gpu", ["0"]),
        (P100, "cpu", "cpu", [""]),
        ([], "tpu", "tpu", [""]),
    ],
)
def test_the_setting_overrides_what_is_detected(gpus, setting, machine, cards, tmp_path, monkeypatch):
    names = Kaggle(tmp_path, monkeypatch, gpus).run("machine", MACHINE=setting)
    assert (names["machine"], names["cards"]) == (machine, cards)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MACHINE": "T4"}, "must be"),
        ({"MACHINE": "gpus"}, "lists no GPU"),
        ({"TRAIN": "--fold=0"}, "with FOLDS"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, message, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=message):
        Kaggle(tmp_path, monkeypatch).run("machine", **settings)


def write_wheel(folder, name, version, metadata=""):
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.mark.parametrize(
    ("gpus", "shipped", "expected"),
    [
        (TWO_T4, "nvidia_cudnn_cu12-9.11", {"tensorflow-2", "nvidia_cudnn_cu12-9.11"}),
        (P100, "nvidia_cudnn_cu12-9.11", {"tensorflow-2", "nvidia_cudnn_cu12-9.3"}),
        ([], "tensorflow_cpu-2", {"jax-1"}),
    ],
)
def test_installing_leaves_each_machine_libraries_that_run_on_it(
    gpus, shipped, expected, tmp_path, monkeypatch
):
    """pip installs empty packages into a folder, where it would take the newest if it were free to."""
    kaggle = Kaggle(tmp_path, monkeypatch, gpus, tpu=not gpus)
    wheels = kaggle.inputs / "dataset/wheels"
    wheels.mkdir(parents=True)
    write_wheel(
        wheels, "ciffnet", "1", 'Requires-Dist: tensorflow>=2\nRequires-Dist: absent; extra == "hub"\n'
    )
    write_wheel(wheels, "tensorflow", "2", "Requires-Dist: nvidia_cudnn_cu12\n")
    for version in "9.3", "9.11", "9.12":
        write_wheel(wheels, "nvidia_cudnn_cu12", version)
    for name in "jax-1", shipped:
        shutil.unpack_archive(write_wheel(wheels, *name.split("-")), tmp_path / "shipped", "zip")
    monkeypatch.syspath_prepend(tmp_path / "shipped")
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "installed"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    kaggle.run("install", INTERNET=False)
    assert {path.stem for path in (tmp_path / "installed").glob("*.dist-info")} == {"ciffnet-1", *expected}
