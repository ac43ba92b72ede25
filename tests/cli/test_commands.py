import re
from pathlib import Path

import pytest
import typer

from ciffnet import cli
from ciffnet_support.program import make_app
from experiments.settings_table import settings_table
from tests.making import python


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "ciffnet", "--help")
    assert not re.search(r" (tensorflow|keras|numpy|pandas|sklearn)\n", done.stderr)
    assert all(command.__name__ in done.stdout for command in cli.COMMANDS)


@pytest.mark.parametrize("module", ["tfrecords_tools", *(f"ciffnet.{one.__name__}" for one in cli.COMMANDS)])
def test_each_command_is_a_module(module):
    assert python("-m", module, "--help").stdout.startswith("Usage:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prepare --images . --table absent.csv --out records", "absent.csv does not exist"),
        ("train", "Found no records in records/train"),
        ("train --set run=x", "no setting 'run'"),
        ("predict --records x", "Found no run in runs/default"),
        ("export --out x --run y", "Found no run in y"),
        ("evaluate", "Give either --run"),
        ("baselines --ph2 . --out x", "found no PH2_dataset.txt"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(tmp_path, arguments, message):
    done = python("-m", "ciffnet", *arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_the_reference_has_each_flag_under_its_command_and_the_settings_as_declared():
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    for name, command in typer.main.get_command(make_app(*cli.COMMANDS)).commands.items():
        section = reference.split(f"### {name}\n")[1].split("\n#")[0]
        assert {parameter.opts[0] for parameter in command.params} <= set(re.findall(r"`(--[\w-]+)", section))
    assert settings_table() in reference
