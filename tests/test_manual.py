"""The manual's links lead somewhere, and its reference is whole."""

import re
from pathlib import Path

import pytest
import typer

import ciffnet
from ciffnet import api, cli
from ciffnet.config import recipe_files
from experiments.settings_table import settings_table
from tests.making import python
from tfrecords_tools._support.program import make_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(make_app(*cli.COMMANDS)).commands


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.S)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page_and_the_code_names_no_other():
    names = {page.name for page in PAGES[3:]}
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", text_of("README.md"))) == names
    for package in "ciffnet", "tfrecords_tools", "experiments", "examples", "notebooks":
        for path in (ROOT / package).rglob("*"):
            if path.suffix in (".py", ".toml", ".j2", ".ipynb"):
                assert set(re.findall(r"docs/([\w-]+\.md)", text_of(path))) <= names, path


def test_the_reference_has_each_flag_under_its_command_and_the_settings_as_declared():
    reference = text_of("docs/reference.md")
    for name, command in COMMANDS.items():
        section = reference.split(f"### {name}\n")[1].split("\n#")[0]
        assert flags_of(command) <= set(re.findall(r"`(--[\w-]+)", section)), name
    assert settings_table() in reference
    assert [name for name in api.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_that_is_shown_has_those_flags(page):
    for name, arguments in re.findall(r"ciffnet ([a-z]+) (--[^`\n]*)", text_of(page)):
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags_of(COMMANDS[name]), arguments


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_it_accepts(name):
    _, shown, *arguments = COMMANDS[name].help.split("Example:")[1].split()
    assert shown == name
    COMMANDS[name].make_context(name, arguments)


def test_each_recipe_is_listed():
    page = text_of("docs/training.md")
    assert [name for name in recipe_files() if f"`{name}`" not in page] == []


def test_the_program_and_the_citation_give_the_packages_version():
    done = python("-m", "ciffnet", "--version")
    assert (done.returncode, done.stdout) == (0, f"ciffnet {ciffnet.__version__}\n")
    assert f"\nversion: {ciffnet.__version__}\n" in text_of("CITATION.cff")
