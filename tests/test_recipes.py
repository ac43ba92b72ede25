from pathlib import Path

import pytest

from ciffnet import api, cli
from ciffnet.config import Config, read_settings, recipe_files
from tfrecords_tools._support.program import make_app

OF_EXPERIMENTS = sorted(Path(__file__).parents[1].glob("experiments/recipes/*.toml"))


def printed(capsys, *arguments):
    make_app(*cli.COMMANDS)(["recipes", *arguments], standalone_mode=False)
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("path", [*recipe_files().values(), *OF_EXPERIMENTS], ids=lambda path: path.stem)
def test_recipes_are_valid(path):
    config = Config().updated(read_settings(path))
    assert config.residual != path.stem.startswith("paper")


@pytest.mark.parametrize("name", recipe_files())
def test_a_recipe_is_listed_with_its_cost_and_explains_each_setting(name, capsys):
    purpose, cost = recipe_files()[name].read_text().splitlines()[:2]
    [line] = [line for line in printed(capsys) if line.startswith(f"{name} ")]
    assert cost.startswith("# Cost: ") and purpose[2:] in line and cost[8:] in line
    assert set(read_settings(Path(name))) <= {line.split(" ")[0] for line in printed(capsys, name)}


def test_every_setting_can_be_listed_with_its_default(capsys):
    rows = {words[0]: words[1] for words in map(str.split, printed(capsys, "--settings")) if len(words) > 1}
    assert set(Config.model_fields) <= set(rows) and rows["scoring_context"] == "32"


def test_an_unknown_recipe_is_refused_with_the_known_ones(capsys):
    with pytest.raises(api.InputError, match="b0_frozen"):
        printed(capsys, "b0")
