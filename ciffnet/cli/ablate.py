"""The `ablate` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ciffnet.cli import flags
from tfrecords_tools._support.stopping import writes_nothing
from tfrecords_tools._support.terminal import say


def ablate(
    study: Annotated[Literal["table1", "table2", "context", "phases"], Argument(show_default=False)],
    records: Annotated[Path, Option(help="Labelled records.")],
    out: Annotated[Path, Option(help="The folder for the runs and the tables, which studies can share.")],
    config: flags.ConfigFile = None,
    backbone: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A backbone, as in train. Repeat it for a table of each."),
    ] = None,
    fold: flags.HeldOutFold = "all",
    weights: flags.Weights = None,
    size: flags.Size = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    extra: flags.Extra = None,
    seed: flags.Seed = None,
    shared_extractor: flags.SharedExtractor = False,
    dry_run: flags.DryRun = False,
    tensorboard: flags.TensorBoard = False,
    plugin: flags.Plugins = None,
    settings: flags.Settings = None,
) -> None:
    """Reproduce a table of the paper, with its figures beside yours. The same command again resumes.

    table1 turns MKSA, CFF and CCFF on and off, table2 trains the rival methods, context varies the number of
    context images, and phases gives the gain from each phase.

    \b
    Example:
      ciffnet ablate table1 --records records/train --out ablation --config paper_b5
    """
    if dry_run:
        writes_nothing()
    chosen = flags.chosen_settings(
        settings, epochs, shared_extractor, weights=weights, size=size, batch_size=batch_size, seed=seed
    )
    flags.import_plugins(plugin)
    from ciffnet.ablate import ablate
    from ciffnet.reporting.terminal import show_ablation

    of_set = chosen.pop("backbone", ())
    result = ablate(
        study,
        records,
        out,
        backbone=backbone or of_set,
        fold=fold,
        config=config,
        extra=extra,
        dry_run=dry_run,
        tensorboard=tensorboard,
        **chosen,
    )
    if dry_run:
        say(
            "That is for one run of the whole model. table1 trains phase 1 twice, and the later phases nine "
            "times. table2 costs about eight runs. context and phases cost one run with its control."
        )
    else:
        show_ablation(result)
        say(f"The table is in {out / study}.csv, .tex and .json.")
