"""`python -m ciffnet.baselines`."""

from ciffnet.baselines.command import baselines
from tfrecords_tools.terminal import run_command

if __name__ == "__main__":
    run_command(baselines)
