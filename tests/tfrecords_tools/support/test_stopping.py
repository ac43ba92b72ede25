"""A signal lands at each kind of place where library code mistreats the exception that it raises."""

import signal

import pytest

from tests.making import python, without_progress

PROGRAM = """
import signal, sys, threading, weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tfrecords_tools._support import stopping
from tfrecords_tools._support.files import atomic_write
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.program import run_command

def land(*unused):
    signal.raise_signal({number})

def plain():
    land()

def replaced(kind=SystemError):
    try:
        land()
    except SystemExit as error:
        raise kind("returned a result with an exception set") from error

def blamed_on_the_input():
    replaced(InputError)

def swallowed_near_the_end():
    doomed = set()
    watcher = weakref.ref(doomed, land)
    del doomed

def swallowed():
    stopping.GRACE_SECONDS = 0.5  # This case and the next hang until the timer ends them.
    swallowed_near_the_end()
    threading.Event().wait()

def lock_left_held():
    stopping.GRACE_SECONDS = 0.5
    lock = threading.Lock()
    lock.acquire()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.acquire)
        land()

def command():
    with atomic_write(Path(sys.argv[0])) as draft:
        draft.write_text("new")
        {place}()

sys.argv = sys.argv[1:]
run_command(command)
"""


@pytest.mark.parametrize(
    ("place", "number", "left"),
    [
        ("plain", signal.SIGINT, ["old"]),
        ("replaced", signal.SIGTERM, ["old"]),
        ("blamed_on_the_input", signal.SIGINT, ["old"]),
        ("swallowed_near_the_end", signal.SIGTERM, ["new"]),
        ("swallowed", signal.SIGINT, ["new", "old"]),  # a draft stays, as after a kill
        ("lock_left_held", signal.SIGTERM, ["new", "old"]),
    ],
)
def test_a_signal_stops_a_command_wherever_it_lands(tmp_path, place, number, left):
    (tmp_path / "result").write_text("old")
    program = PROGRAM.format(place=place, number=int(number))
    done = python("-c", program, tmp_path / "result", timeout=60)
    assert done.returncode == 128 + number, done.stderr
    assert [line.split(".")[0] for line in without_progress(done.stderr.strip())] == ["Stopped"]
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == left


def test_a_stopped_dry_run_says_that_nothing_was_written():
    program = (
        "import signal, sys; import ciffnet.train; from ciffnet import cli;"
        "ciffnet.train.train = lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM);"
        "sys.argv = ['ciffnet', 'train', '--dry-run']; cli.main()"
    )
    ended = python("-c", program)
    assert (ended.returncode, without_progress(ended.stderr.strip())) == (
        143,
        ["Stopped. Nothing was written."],
    )
