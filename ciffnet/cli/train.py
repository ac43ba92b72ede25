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
    fold: Annotated[str, Option(metavar="K|all", help="The fold to hold out, from 0.")] = "all",
    config: Annotated[
        Path | None, Option(help="A TOML file of settings, or a recipe such as cpu_best. Flags override it.")
    ] = None,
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
    weights: Annotated[str | None, Option(metavar="imagenet|noisy-student|none|PATH")] = None,
    size: Annotated[int | None, Option(help="The model's image size.  [default: the records']")] = None,
    epochs: Annotated[
        str | None, Option(metavar="A,B,C", help="Epochs per phase.  [default: 15,20,5]")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Lesions per step, over all devices.  [default: 32]")
    ] = None,
    extra: Annotated[
        list[Path] | None,
        Option(metavar="RECORDS", help="More labelled records, for phase 1 only. Repeatable."),
    ] = None,
    seed: Annotated[int | None, Option(help="Seed of weights, order and augmentation.")] = None,
    init_from: Annotated[Path | None, Option(help="Start from this run's phase 1.")] = None,
    fine_tune: Annotated[
        Path | None, Option(help="Start from this run's weights and settings, on other records.")
    ] = None,
    controls: Annotated[
        bool, Option("--controls", help="Also train the same recipe with no context.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate memory, disk space and time, and write nothing.")
    ] = False,
    shared_extractor: Annotated[
        bool, Option("--shared-extractor", help="Use one backbone for a lesion and its context.")
    ] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log each epoch in RUN/tensorboard.")] = False,
    plugin: flags.Plugins = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
) -> None:
    """Train CIFF-Net's three phases, or a rival's. The same command again resumes."""
    if dry_run:
        writes_nothing()
    from ciffnet.config import Config, parse_settings
    from ciffnet.train import train

    pairs = list(settings or [])
    if epochs is not None:
        pairs.append(f"epochs={epochs}")
    chosen = parse_settings(pairs)
    named = {
        "backbone": backbone,
        "weights": weights,
        "size": size,
        "batch_size": batch_size,
        "seed": seed,
        "architecture": architecture,
    }
    chosen |= {name: value for name, value in named.items() if value is not None}
    if shared_extractor:
        chosen["shared_extractor"] = True
    # Check the settings first, or an unknown one such as `run` would be passed below as an argument.
    Config().updated(chosen)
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
    say(f"Next: ciffnet evaluate --run {run} --report report.html, or predict, or export.")
