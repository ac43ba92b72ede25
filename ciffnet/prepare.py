"""The `prepare` command, which lives in `tfrecords_tools`."""

from tfrecords_tools.command import prepare
from tfrecords_tools.terminal import run_command

if __name__ == "__main__":
    run_command(prepare)
