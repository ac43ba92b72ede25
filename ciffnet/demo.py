"""The `demo` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from tfrecords_tools.terminal import brief, make_app, run_command, say

_SYNTHETIC = "The data is synthetic: these figures show that the code works, and say nothing about skin."


def demo(out: Annotated[Path, Option(help="The folder to write.")] = Path("demo")) -> None:
    """Run the whole job on generated patients, with no download."""
    from ciffnet import synthetic
    from ciffnet.cli import COMMANDS
    from tfrecords_tools.atomic import require_unused, write_text

    notice = out / "SYNTHETIC.txt"
    if not notice.exists():
        require_unused(out)
        write_text(notice, _SYNTHETIC + "\n")
    say(_SYNTHETIC)
    say("Some of its melanomas look atypical. The rest are odd only for their patient, so they need context.")
    say("This takes a few minutes. Run by themselves, these commands also print each epoch and more tables.")
    for name, patients, seed in ("train", 300, 0), ("test", 10, 1):
        if not (out / name / "table.csv").exists():
            synthetic.generate(out / name, patients, seed=seed, prefix=f"SYNTHETIC_{name.upper()}")
    train, test = (
        ["--images", out / n / "images", "--table", out / n / "table.csv"] for n in ("train", "test")
    )
    run = ["--run", out / "run"]
    recipe = ["--backbone", "tiny", "--epochs", "6,14,1", "--set", "width=64"]
    steps = [
        ["prepare", *train, "--out", out / "records", "--size", 32, "--folds", 2],
        ["train", "--records", out / "records", *run, *recipe, "--controls"],
        ["baselines", *run],
        ["predict", *run, *test, "--out", out / "submission.csv", "--report", out / "patient.html"],
        ["export", *run, "--fold", "all", "--out", out / "saved_model"],
        ["evaluate", *run, "--report", out / "report.html"],
    ]
    for step in steps:
        arguments = list(map(str, step))
        say(f"\n$ ciffnet {shlex.join(arguments)}")
        with brief():
            make_app(*COMMANDS)(arguments, standalone_mode=False)
    say(f"\n{_SYNTHETIC}\nOpen {out / 'report.html'} in a browser.")


if __name__ == "__main__":
    run_command(demo)
