"""The flags that several commands share."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ciffnet import backend
from tfrecords_tools._support.errors import InputError

# The flag is spelt out, since Typer 0.27 would take it from the metavar, as --RUN.
Runs = Annotated[
    list[Path] | None, Option("--run", metavar="RUN", help="The same as RUN. Repeat it for more.")
]
ListedRuns = Annotated[
    list[Path] | None, Argument(metavar="RUN", help="Runs, each at its last phase.", show_default=False)
]
ScoreFiles = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A file of out-of-fold scores. Repeat it for more.")
]
LabelTables = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="The labels and patients of --predictions, unless those hold their own."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Positive = Annotated[
    Literal["melanoma", "malignant"] | None,
    Option(help="What counts as positive.  [default: the run's, or melanoma]"),
]
ScoreColumns = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="Say which column holds the score (score=NAME), or another role."),
]
Sensitivity = Annotated[
    float | None, Option(help="The share of positives to flag.  [default: the run's, or 0.9]")
]
Prevalence = Annotated[
    float | None, Option(help="Give risks for a site with this prevalence.  [default: the run's]")
]
HeatMaps = Annotated[
    bool, Option("--heat-maps", help="Add heat maps to --report. They explain little: see the manual.")
]
AllowMissing = Annotated[bool, Option("--allow-missing", help="Leave out the images that lack a score.")]
Plugins = Annotated[
    list[str] | None,
    Option(
        metavar="MODULE",
        help="Import a module or .py file with your Keras classes, as for --set fusion=NAME. Repeatable.",
    ),
]

# The flags of `train` and `ablate`.
ConfigFile = Annotated[
    Path | None,
    Option(help="A recipe, as `ciffnet recipes` lists them, or a TOML file of settings. Flags override it."),
]
HeldOutFold = Annotated[str, Option(metavar="K|all", help="The fold to hold out, from 0.")]
Weights = Annotated[
    str | None, Option(metavar="imagenet|noisy-student|none|PATH", help="The backbone's starting weights.")
]
Size = Annotated[int | None, Option(help="The model's image size.  [default: the records']")]
Epochs = Annotated[str | None, Option(metavar="A,B,C", help="Epochs per phase.  [default: 15,20,5]")]
BatchSize = Annotated[int | None, Option(help="Lesions per step, over all devices.  [default: 32]")]
Extra = Annotated[
    list[Path] | None, Option(metavar="RECORDS", help="More labelled records, for phase 1 only. Repeatable.")
]
Seed = Annotated[int | None, Option(help="Seed of weights, order and augmentation.")]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate memory, disk space and time, and write nothing.")]
SharedExtractor = Annotated[
    bool, Option("--shared-extractor", help="Use one backbone for a lesion and its context.")
]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Log each epoch in RUN/tensorboard.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Any setting: `ciffnet recipes --settings` lists them. Repeatable."
    ),
]


def chosen_settings(
    pairs: list[str] | None, epochs: str | None, shared_extractor: bool, **named: Any
) -> dict[str, Any]:
    """Gather and check the settings that a command's flags give.

    Args:
        pairs: The values of `--set`.
        epochs: The value of `--epochs`.
        shared_extractor: Whether that flag was given.
        **named: The flags that have a setting's name, with None for one that was not given.

    Returns:
        The settings by name.
    """
    from ciffnet.config import Config, parse_settings

    chosen = parse_settings([*(pairs or []), *([] if epochs is None else [f"epochs={epochs}"])])
    chosen |= {name: value for name, value in named.items() if value is not None}
    if shared_extractor:
        chosen["shared_extractor"] = True
    # An unknown setting such as `run` would otherwise be passed on as an argument.
    Config().updated(chosen)
    return chosen


def import_plugins(plugins: list[str] | None) -> None:
    """Import the modules of `--plugin`, which may lie in the current folder."""
    for plugin in plugins or ():
        backend.load()
        folder, name = (
            (Path(plugin).parent, Path(plugin).stem) if plugin.endswith(".py") else (Path(), plugin)
        )
        sys.path.insert(0, str(folder.resolve()))
        try:
            import_module(name)
        except ImportError as error:
            raise InputError(f"--plugin {plugin} cannot be imported: {error}.") from None


def all_runs(flagged: list[Path] | None, listed: list[Path] | None) -> list[Path]:
    """`--run runs/*` gives its first run by the flag and the rest as a list, so the flags come first."""
    return [*(flagged or []), *(listed or [])]


def score_file_options(
    table: list[Path] | None,
    positive: str | None,
    column: list[str] | None,
    diagnosis: list[str] | None,
    allow_missing: bool,
) -> dict[str, Any]:
    """The flags on how to read files of scores, as the keywords of `evaluate`, `compare` and `blend`."""
    from tfrecords_tools.command import parse_columns, parse_diagnoses

    return {
        "table": table or [],
        "positive": positive,
        "allow_missing": allow_missing,
        "columns": parse_columns(column or []),
        "diagnoses": parse_diagnoses(diagnosis or []),
    }
