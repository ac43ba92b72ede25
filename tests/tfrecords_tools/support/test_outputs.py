import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ciffnet import api, cli
from tests.making import textured
from tfrecords_tools._support.errors import InputError, counted
from tfrecords_tools._support.files import atomic_write, partial_folder, write_text
from tfrecords_tools._support.outputs import Output, guard_outputs, holds
from tfrecords_tools._support.program import make_app

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a `run`, its `records`, some inputs and links to them."""
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in "images/deep/a.jpg", "images/scores.csv", "images.zip", "table.csv":
        write_text(Path(name), "content")
    Path("images/loop").symlink_to(tmp_path / "images")
    for name, target in ("zip", "images.zip"), ("image", "images/deep/a.jpg"), ("index", "records/index.csv"):
        Path(f"soft_{name}").symlink_to(target)
        Path(f"hard_{name}").hardlink_to(target)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "table.csv"}, "--out: table.csv is an input"),
        ({"features_out": "images/../table.csv"}, "--features-out: .* is an input"),
        ({"out": "images/deep/a.jpg"}, "is not replaced"),
        ({"out": "soft_image"}, "is not replaced"),
        ({"out": "hard_image"}, "is not replaced"),
        *(
            ({"out": n, "images": "images.zip"}, "is an input")
            for n in ("images.zip", "soft_zip", "hard_zip")
        ),
        ({"out": "hard_index", "records": "records", "images": None, "table": ()}, "is not replaced"),
        ({"out": "soft_index"}, "among the files of the records"),
        ({"out": "records/new/scores.csv"}, "among the files of the records"),
        ({"out": "run/run.json"}, "is not replaced"),
        ({"out": "a", "report": "./a"}, "--out and --report would both write"),
        ({"out": "a", "report": "a/b"}, "--out and --report would both write"),
        ({"out": "table.csv/a"}, "which is not a folder"),
    ],
)
def test_predict_refuses_a_harmful_output(here, options, message):
    with pytest.raises(InputError, match=message):
        api.predict("run", **{"images": "images", "table": "table.csv"} | options)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", ["v1", "v3", "v4"])
def test_no_output_replaces_a_file_of_records_or_a_run(tmp_path, version):
    stored = shutil.copytree(FIXTURES / version, tmp_path / "stored")
    before = contents(stored)
    for path in before:
        if path.parent != stored:
            for flag in "out", "report", "features_out":
                with pytest.raises(InputError):
                    api.predict(stored / "run", records=stored / "records", **{flag: path})
    assert contents(stored) == before


@pytest.mark.parametrize(
    "text",
    [
        "image_name,target\na,0\nb,1\n",
        "image_name,target\na,0.0\nb,1.0\n",
        "image_name,target\na,melanoma\n",
        "image_name,target,notes\na,0.5,call back\n",
        "<!doctype html><p>My own page</p>",
    ],
)
def test_a_users_file_is_never_replaced(here, text):
    for name in "notes", "notes.npz", "notes.keras", "notes.onnx":
        Path(name).write_text(text)
    before = contents(".")
    for command in (
        lambda: api.predict("run", records="records", out="notes"),
        lambda: api.predict("run", records="records", report="notes"),
        lambda: api.predict("run", records="records", features_out="notes.npz"),
        lambda: api.evaluate("run", report="notes"),
        lambda: api.compare(["run", "run"], report="notes"),
        lambda: api.export("run", "notes.keras", format="keras"),
        lambda: api.export("run", "notes.onnx", format="onnx"),
    ):
        with pytest.raises(InputError, match="is not replaced"):
            command()
    assert contents(".") == before


def test_each_output_replaces_an_earlier_one_of_its_kind_also_beside_a_runs_files(here):
    np.savez("own.npz", image_name=["a"], features=[[1.0]])
    with pytest.raises(InputError, match="is not replaced"):
        api.predict("run", images=[textured(0)], features_out="own.npz")
    Path("run/scores.csv").touch()
    outputs = {"out": "run/scores.csv", "report": "run/patient.html", "features_out": "run/vectors.npz"}
    for count, details in (1, False), (2, True), (3, False):
        api.predict("run", images=[textured(n) for n in range(count)], details=details, **outputs)
        assert len(pd.read_csv(outputs["out"])) == len(np.load(outputs["features_out"])["features"]) == count
    for _ in range(2):
        api.evaluate("run", report="run/report.html", out="run/paper", resamples=100)
        api.export("run", "run/model.keras", format="keras")


@pytest.mark.parametrize("command", ["evaluate", "blend", "baselines"])
def test_a_folder_of_results_keeps_what_a_user_wrote_or_edited(here, command):
    labels = pd.read_csv("records/index.csv")[["image_name", "patient_id", "target"]]
    noise = np.random.default_rng(0).random((2, len(labels)))
    members = {name: labels[["image_name"]].assign(score=own) for name, own in zip("ab", noise, strict=True)}
    name, write = {
        "evaluate": ("cohort.tex", lambda: api.evaluate("run", out="out", resamples=100)),
        "blend": ("oof.csv", lambda: api.blend(predictions=members, table=labels, out="out")),
        "baselines": ("SVM.csv", lambda: api.baselines(records="records", out="out")),
    }[command]

    def assert_refused():
        before = contents("out")
        with pytest.raises(InputError, match=name):
            write()
        assert contents("out") == before

    write_text(Path("out", name), "my own")
    assert_refused()
    Path("out", name).rename("out/notes.txt")
    write()
    write()
    write_text(Path("out", name), Path("out", name).read_text() + "my edit")
    assert_refused()
    assert Path("out/notes.txt").read_text() == "my own"


@pytest.mark.parametrize("out", ["records/new", "run/fold0/new", "run/fold0/phase1"])
def test_export_and_baselines_keep_out_of_records_and_runs(here, out):
    before = contents(".")
    with pytest.raises(InputError, match="among the files of"):
        api.export("run", out)
    with pytest.raises(InputError, match="among the files of"):
        api.baselines(records="records", out=out)
    assert contents(".") == before


def test_an_empty_folder_is_filled_and_not_replaced_since_it_may_be_a_mount_point(tmp_path):
    (out := tmp_path / "mount").mkdir()
    (out / "lost+found").mkdir()
    partial_folder(out).mkdir()
    before = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    with pytest.raises(ZeroDivisionError), atomic_write(out) as draft:
        write_text(draft / "a", "half")
        raise ZeroDivisionError
    with atomic_write(out) as draft:
        write_text(draft / "deep/b", "whole")
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == before
    assert sorted(path.name for path in out.iterdir()) == [".mount.partial", "deep", "lost+found"]
    with pytest.raises(InputError, match="not empty"), atomic_write(out):
        pass
    assert (out / "deep/b").read_text() == "whole"


def test_a_fifo_and_standard_output_are_written_to(tmp_path, capfd):
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_text(fifo, "scores")
        assert reader.read() == b"scores"
    assert fifo.is_fifo() and list(tmp_path.iterdir()) == [fifo]
    os.write(1, b"before ")  # pytest has redirected it to a file, as a shell's `>` would.
    guard_outputs(files={"--out": Output("/dev/stdout", "a file of scores", holds(b"scores"))})
    write_text(Path("/dev/stdout"), "scores")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before scores after"


def test_drafts_of_dead_processes_go_and_those_of_live_ones_stay(tmp_path):
    dead, live = ".draft-99999999-a[1].csv", f".draft-{os.getppid()}-a[1].csv"
    for name in dead, live, f".draft-{os.getpid()}-a[1].csv/x", "out/.draft-99999999-out/x":
        write_text(tmp_path / name, "half")
    write_text(tmp_path / "a[1].csv", "whole")
    with atomic_write(tmp_path / "out") as draft:
        write_text(draft / "b", "whole")
    assert {path.name for path in tmp_path.rglob("*")} == {live, "a[1].csv", "out", "b"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict --run a --records b --run=c", "--run takes one value, and was given 2 times"),
        ("predict --run run --images=", "--images is empty"),
        ("prepare --images a --table b --table= --out d", "--table is empty"),
        ("baselines --records a --records b", "--records takes one value"),
        ("prepare --images a --images b --table c --out d", "--images takes one value"),
        ("prepare --images a --table b --table c --out d --skip-bad --skip-bad", "b does not exist"),
        ("predict --run run --records records --column age=x", "--column names a column of --table"),
        ("predict --run run --images images --column age=x", "--column names a column of --table"),
        ("predict --run run --records records --name-column target", "--name-column needs a plain name"),
        ("predict --run run --records records --name-column =A1", "--name-column needs a plain name"),
        ("baselines --run run --repeats 3", "--repeats goes with --ph2"),
        ("baselines --records records --out records", "among the files of the records"),
    ],
)
def test_no_flag_is_dropped_in_silence(here, arguments, message):
    with pytest.raises(InputError, match=message):
        make_app(*cli.COMMANDS)(arguments.split(), standalone_mode=False)


def test_plurals():
    assert [counted(n, "patient") for n in (0, 1, 2056)] == ["0 patients", "1 patient", "2,056 patients"]
