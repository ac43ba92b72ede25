"""`python -m tfrecords_tools`: the `prepare` command."""

from tfrecords_tools.command import prepare
from tfrecords_tools.terminal import run_command

run_command(prepare)
