"""The `demo` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from ciffnet.cli.baselines import baselines
from ciffnet.cli.evaluate import evaluate
from ciffnet.cli.export import export
from ciffnet.cli.predict import predict
from ciffnet.cli.train import train
from tfrecords_tools._support.program import make_app
from tfrecords_tools._support.terminal import brief, say
from tfrecords_tools.command import prepare

_SYNTHETIC = "The data is synthetic: these figures show that the code works, and say nothing about skin."
# This patient has a melanoma of each kind, and the blurred image.
_SHOWN, _BLURRED = "SYNTHETIC_TEST_P0006", 63


def demo(out: Annotated[Path, Option(help="The folder to write.")] = Path("demo")) -> None:
    """Run the whole job on generated patients, with no download.

    \b
    Example:
      ciffnet demo --out demo
    """
    from ciffnet import backend
    from ciffnet.data import synthetic
    from tfrecords_tools._support.files import require_unused, write_text

    backend.start()  # Any fault of the backend is reported before anything is written.
    notice = out / "SYNTHETIC.txt"
    if not notice.exists():
        require_unused(out)
        write_text(notice, _SYNTHETIC + "\n")
    say(_SYNTHETIC)
    say("Some of its melanomas look atypical. The rest are odd only for their patient, so they need context.")
    say("One test image is blurred, for `predict` to find. The demo takes a few minutes.")
    if not (out / "train/table.csv").exists():
        synthetic.generate(out / "train", 300, prefix="SYNTHETIC_TRAIN")
    if not (out / "test/table.csv").exists():
        synthetic.generate(out / "test", 10, seed=1, prefix="SYNTHETIC_TEST", blurred=[_BLURRED])
    app = make_app(prepare, train, baselines, predict, export, evaluate)
    for arguments in _steps(out):
        say(f"\n$ ciffnet {shlex.join(arguments)}")
        with brief():
            app(arguments, standalone_mode=False)
    say(
        f"\n{_SYNTHETIC}\nOpen report.html and patient.html in {out}. A paper's files are in {out / 'paper'}."
    )


def _steps(out: Path) -> list[list[str]]:
    """The arguments of each command that the demo runs."""
    train_inputs = ["--images", out / "train/images", "--table", out / "train/table.csv"]
    test_inputs = ["--images", out / "test/images", "--table", out / "test/table.csv"]
    run = ["--run", out / "run"]
    recipe = ["--backbone", "tiny", "--epochs", "6,14,1", "--set", "width=64"]
    page = ["--report", out / "patient.html", "--patient", _SHOWN]
    steps = [
        [
            "prepare",
            *train_inputs,
            "--out",
            out / "records",
            "--size",
            32,
            "--folds",
            2,
            "--keep",
            "skin_tone",
        ],
        ["train", "--records", out / "records", *run, *recipe, "--controls"],
        ["baselines", *run],
        ["predict", *run, *test_inputs, "--out", out / "submission.csv", *page],
        ["export", *run, "--fold", "all", "--out", out / "saved_model"],
        [
            "evaluate",
            out / "run",
            "--by",
            "skin_tone",
            "--out",
            out / "paper",
            "--report",
            out / "report.html",
            "--gallery",
        ],
    ]
    return [list(map(str, step)) for step in steps]
