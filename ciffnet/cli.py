"""The `ciffnet` program. Commands import their work only when they run, so that `--help` is quick."""

from ciffnet.baselines.command import baselines
from ciffnet.demo import demo
from ciffnet.evaluate import evaluate
from ciffnet.export import export
from ciffnet.predict import predict
from ciffnet.train import train
from tfrecords_tools.command import prepare
from tfrecords_tools.terminal import run_command

COMMANDS = demo, prepare, train, predict, export, evaluate, baselines


def main() -> None:
    run_command(
        *COMMANDS, about="Melanoma detection with patient context. Research software, not a medical device."
    )
