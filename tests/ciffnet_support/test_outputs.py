import os
import shutil
from pathlib import Path

import pytest

from ciffnet import api, cli
from ciffnet.runs.folder import Run, lock_path
from ciffnet_support.atomic import atomic_write, partial_folder, write_text
from ciffnet_support.errors import InputError, counted
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.program import make_app


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a `run`, its `records`, some inputs and links to them."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path, dirs_exist_ok=True)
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
        ({"report": "images/../table.csv"}, "--report: .* is an input"),
        ({"out": "images/deep/a.jpg"}, "is an input"),
        ({"out": "soft_image"}, "is an input of this command, as images/deep/a.jpg"),
        ({"out": "hard_image"}, "is an input"),
        *(
            ({"out": n, "images": "images.zip"}, "is an input")
            for n in ("images.zip", "soft_zip", "hard_zip")
        ),
        ({"out": "hard_index", "records": "records", "images": None, "table": ()}, "is an input"),
        ({"out": "soft_index"}, "among the files of the records"),
        ({"out": "records/new/scores.csv"}, "among the files of the records"),
        ({"report": "run/run.json"}, "among the files of the run"),
        ({"out": "a", "report": "./a"}, "--out and --report would both write"),
        ({"out": "a", "report": "a/b"}, "--out and --report would both write"),
        ({"out": "table.csv/a"}, "which is not a folder"),
    ],
)
def test_predict_refuses_a_harmful_output(here, options, message):
    with pytest.raises(InputError, match=message):
        api.predict("run", **{"images": "images", "table": "table.csv"} | options)


def test_a_runs_own_files_are_guarded_and_other_names_are_free(here):
    run = Run("run")
    later = [
        run.backbone_weights,
        run.baselines / "a",
        run.cache / "a",
        run.split(1),
        lock_path(run.path, "a"),
    ]
    for path in [*filter(Path.is_file, run.path.rglob("*")), *later]:
        with pytest.raises(InputError, match="among the files of the run"):
            guard_outputs(files={"--out": path})
    write_text(Path("other/run.json"), "{}")  # Another tool's file of this name does not make a run.
    for free in (
        "run/submission.csv",
        "run/report.html",
        "run/fold0.csv",
        "images/scores.csv",
        "other/images.csv",
    ):
        for _ in range(2):
            guard_outputs(files={"--out": free}, inputs=["run", "records", "images", None])
            write_text(Path(free), "scores")
    guard_outputs(folders={"--out": "records", "--run": "run"}, inputs=["."])
    guard_outputs(files={"--out": os.devnull, "--report": os.devnull})


@pytest.mark.parametrize("out", ["records/new", "run/fold1", "run/baselines"])
def test_export_and_baselines_keep_out_of_records_and_runs(here, out):
    with pytest.raises(InputError, match="among the files of"):
        api.export("run", out)
    with pytest.raises(InputError, match="among the files of"):
        api.baselines(records="records", out=out)
    assert not Path(out).exists()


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
    guard_outputs(files={"--out": "/dev/stdout"})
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
