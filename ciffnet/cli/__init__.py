"""The `ciffnet` program. Commands import their work only when they run, so that `--help` is quick."""

from ciffnet import __version__
from ciffnet.backend import process
from ciffnet.cli import ablate, baselines, blend, compare, demo, evaluate, export, predict, recipes, train
from tfrecords_tools._support.program import run_command
from tfrecords_tools.command import prepare

COMMANDS = (
    demo.demo, prepare, recipes.recipes, train.train, predict.predict, export.export, evaluate.evaluate,
    compare.compare, blend.blend, baselines.baselines, ablate.ablate,
)  # fmt: skip


def main() -> None:
    process.take_over()
    about = "Melanoma detection with patient context. Research software, not a medical device."
    run_command(*COMMANDS, about=about, version=f"ciffnet {__version__}")


def run_alone(command: str) -> None:
    """Run one command as the program `python -m ciffnet.COMMAND`, and exit."""
    process.take_over()
    run_command(*(one for one in COMMANDS if one.__name__ == command))
