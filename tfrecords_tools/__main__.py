"""`python -m tfrecords_tools`: the `prepare` command."""

from ciffnet_support.program import run_command
from tfrecords_tools.command import prepare

run_command(prepare)
