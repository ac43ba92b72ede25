"""Programs written against release 0.1 keep working. Never regenerate `fixtures/interface-0.1.json`."""

import inspect
import json
from importlib import import_module
from pathlib import Path
from typing import get_args

import typer

from ciffnet import cli
from ciffnet.config import Config
from ciffnet_support.program import make_app

RELEASED = json.loads((Path(__file__).parent / "fixtures/interface-0.1.json").read_text())


def test_every_name_takes_its_arguments_in_the_same_places_with_the_same_defaults():
    for dotted, before in RELEASED["names"].items():
        module, _, name = dotted.rpartition(".")
        assert name in import_module(module).__all__
        found = getattr(import_module(module), name)
        parameters = inspect.signature(found).parameters.values() if before else ()
        now = [[p.name, p.kind.name, repr(p.default)] for p in parameters]
        if (
            dotted == "ciffnet.api.evaluate"
        ):  # None means the released default for a file, and a run's own for a run.
            now[now.index(["positive", "KEYWORD_ONLY", "None"])][2] = "'melanoma'"
            now[now.index(["sensitivity", "KEYWORD_ONLY", "None"])][2] = "0.9"
        if dotted == "ciffnet.api.prepare":  # These became optional, since `features` can replace `images`.
            now[:3] = [[name, kind, repr(inspect.Parameter.empty)] for name, kind, _ in now[:3]]
        assert [one for one in before if one not in now] == [], dotted
        positional = [one for one in before if one[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, dotted
        assert all("_empty" not in one[2] for one in now if one not in before), dotted


def test_every_flag_and_setting_is_there():
    commands = typer.main.get_command(make_app(*cli.COMMANDS)).commands
    for name, flags in RELEASED["flags"].items():
        assert set(flags) <= {flag for parameter in commands[name].params for flag in parameter.opts}
    assert set(RELEASED["settings"]) <= set(Config.model_fields)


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
