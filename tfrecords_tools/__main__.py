"""`python -m tfrecords_tools`: the `prepare` command."""

from tfrecords_tools._support.program import run_command
from tfrecords_tools.command import prepare

run_command(prepare)
