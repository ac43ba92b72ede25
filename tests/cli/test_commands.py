import inspect
import json
import re
from typing import get_args

import typer

from ciffnet import cli
from tests.making import python, without_progress

# This does what `python -m` does, for each command line in turn. Libraries write their noise as they are
# imported, so one fresh process shows it as well as one for each command would.
IN_TURN = """
import json, os, runpy, sys
for line in sys.argv[1:]:
    module, *arguments = line.split()
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        print("<end>", json.dumps([end.code, os.listdir()]), "<next>", end="", flush=True)
        print("<next>", end="", file=sys.stderr, flush=True)
"""
BAD_INPUTS = {
    "prepare --images . --table absent.csv --out records": "absent.csv does not exist",
    "train": "Found no records in records/train",
    "train --set run=x": "no setting 'run'",
    "predict --records x": "Found no run in runs/default",
    "export --out x --run y": "Found no run in y",
    "evaluate": "Give either --run",
    "baselines --ph2 . --out x": "found no PH2_dataset.txt",
}


def run_in_turn(lines, folder):
    """For each line, its exit status, its output and errors, and the files then in `folder`."""
    done = python("-c", IN_TURN, *lines, cwd=folder)
    *outputs, last_output = done.stdout.split("<next>")
    *errors, last_errors = done.stderr.split("<next>")
    assert (done.returncode, last_output, last_errors) == (0, "", "") and len(outputs) == len(lines)
    for output, error in zip(outputs, errors, strict=True):
        printed, ending = output.split("<end>")
        status, files = json.loads(ending)
        yield status, printed, error, files


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "ciffnet", "--help")
    assert not re.search(r" (tensorflow|keras|numpy|pandas|sklearn)\n", done.stderr)
    assert all(command.__name__ in done.stdout for command in cli.COMMANDS)


def test_each_command_is_a_module(tmp_path):
    names = [one.__name__ for one in cli.COMMANDS]
    modules = ["tfrecords_tools", *(f"ciffnet.{name}" for name in names if name != "recipes")]
    results = run_in_turn([f"{module} --help" for module in modules], tmp_path)
    for module, (status, printed, _, _) in zip(modules, results, strict=True):
        assert status == 0 and printed.startswith("Usage:"), module


def test_bad_input_exits_2_with_one_message_and_leaves_nothing(tmp_path):
    results = run_in_turn([f"ciffnet {arguments}" for arguments in BAD_INPUTS], tmp_path)
    for (arguments, message), (status, _, errors, files) in zip(BAD_INPUTS.items(), results, strict=True):
        assert (status, files) == (2, []), arguments
        assert message in errors and len(without_progress(errors)) == 1, arguments


def test_no_flag_depends_on_how_typer_reads_its_metavar():
    """Typer 0.27, which Kaggle has, turns `run` with the metavar RUN into --RUN, unless the flag is given."""
    options = [
        (name, option)
        for command in cli.COMMANDS
        for name, parameter in inspect.signature(command).parameters.items()
        for option in get_args(parameter.annotation)
        if isinstance(option, typer.models.OptionInfo) and option.metavar
    ]
    alike = [(name, option) for name, option in options if option.metavar.lower() == name]
    assert alike
    for name, option in alike:
        assert option.default == f"--{name}"  # In `Annotated`, Typer keeps the first flag there.
