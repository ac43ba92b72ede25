"""The `train` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ciffnet.cli import flags
from tfrecords_tools._support.stopping import writes_nothing
from tfrecords_tools._support.terminal import say


def train(
    records: Annotated[
        Path | None, Option(help="Labelled records.  [default: the run's, or records/train]")
    ] = None,
    run: Annotated[Path, Option(help="The run folder, new or to be continued.")] = Path("runs/default"),
    phase: Annotated[str, Option(metavar="1|2|3|all", help="Train up to this phase.")] = "all",
    fold: flags.HeldOutFold = "all",
    config: flags.ConfigFile = None,
    architecture: Annotated[
        str | None, Option(metavar="ciff-net|ci-net|taxonomies|l-cnn|mb-dcnn", help="[default: ciff-net]")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(
            help="efficientnet-b0 to -b7, efficientnetv2-b0 to -b3|s|m|l, "
            "convnext-tiny|small|base|large|xlarge, densenet121, resnet50, vgg16, tiny, "
            "hf://OWNER/NAME, a folder, or your own FILE.keras."
        ),
    ] = None,
    weights: flags.Weights = None,
    size: flags.Size = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    extra: flags.Extra = None,
    seed: flags.Seed = None,
    init_from: Annotated[Path | None, Option(help="Start from this run's phase 1.")] = None,
    fine_tune: Annotated[
        Path | None, Option(help="Start from this run's weights and settings, on other records.")
    ] = None,
    controls: Annotated[
        bool, Option("--controls", help="Also train the same recipe with no context.")
    ] = False,
    dry_run: flags.DryRun = False,
    shared_extractor: flags.SharedExtractor = False,
    tensorboard: flags.TensorBoard = False,
    plugin: flags.Plugins = None,
    settings: flags.Settings = None,
) -> None:
    """Train CIFF-Net, or a method that its paper compares it with. Repeat the command to resume.

    \b
    Example:
      ciffnet train --records records/train --run runs/first --config b0_frozen --controls
    """
    if dry_run:
        writes_nothing()
    from ciffnet.train import train

    chosen = flags.chosen_settings(
        settings,
        epochs,
        shared_extractor,
        backbone=backbone,
        weights=weights,
        size=size,
        batch_size=batch_size,
        seed=seed,
        architecture=architecture,
    )
    flags.import_plugins(plugin)
    trained = train(
        records,
        run,
        phase=phase,
        fold=fold,
        config=config,
        extra=extra,
        init_from=init_from,
        fine_tune=fine_tune,
        controls=controls,
        dry_run=dry_run,
        tensorboard=tensorboard,
        **chosen,
    )
    if dry_run:
        return
    from ciffnet.reporting.terminal import show_run

    show_run(trained)
    say(f"Next, for intervals and the verdict on context: ciffnet evaluate {run} --report report.html")
