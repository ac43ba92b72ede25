"""The `predict` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ciffnet.cli import flags
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.files import is_stream
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import say
from tfrecords_tools.command import ColumnFlags


def predict(
    run: Annotated[Path, Option(help="A trained run.")] = Path("runs/default"),
    records: Annotated[Path | None, Option(help="Records to score.")] = None,
    images: Annotated[Path | None, Option(help="Or images: a folder, a zip file or TFRecords.")] = None,
    features: Annotated[Path | None, Option(help="Or vectors, for a run on features.")] = None,
    table: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="The table, with any columns that the run takes. Without it, all images are one patient's.",
        ),
    ] = None,
    out: Annotated[Path, Option(help="The submission to write.")] = Path("submission.csv"),
    phase: Annotated[int | None, Option(help="The phase to use.  [default: each fold's last]")] = None,
    fold: Annotated[str, Option(metavar="K|all", help="One fold, or the mean of all trained ones.")] = "all",
    tta: Annotated[int, Option(help="Average this many flips and quarter turns, up to 8.")] = 1,
    context: Annotated[int | None, Option(help="Most siblings per lesion.  [default: the run's]")] = None,
    column: ColumnFlags = None,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write a page about one patient.")] = None,
    patient: Annotated[
        str | None, Option(help="The patient for --report.  [default: the one with the highest score]")
    ] = None,
    name_column: Annotated[str, Option(help="The heading of the names, such as isic_id.")] = "image_name",
    details: Annotated[
        bool, Option("--details", help="Add each lesion's risk, flag, rank, spread, metadata and warning.")
    ] = False,
    sensitivity: flags.Sensitivity = None,
    prevalence: flags.Prevalence = None,
    features_out: Annotated[Path | None, Option(metavar="NPZ", help="Write the feature vectors.")] = None,
    precision: Annotated[
        Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"],
        Option(help="auto uses mixed precision on a GPU or TPU, which changes the scores slightly."),
    ] = "float32",
    age: Annotated[float | None, Option(metavar="YEARS", help="With no table, the patient's age.")] = None,
    sex: Annotated[
        str | None, Option(metavar="female|male", help="With no table, the patient's sex.")
    ] = None,
    site: Annotated[str | None, Option(help="With no table, the site of all lesions, such as torso.")] = None,
    heat_maps: flags.HeatMaps = False,
    plugin: flags.Plugins = None,
) -> None:
    """Score images beside their patients' other lesions, and write a Kaggle submission.

    \b
    Example:
      ciffnet predict --run runs/first --records records/test --out submission.csv
    """
    from ciffnet.predict import predict
    from tfrecords_tools.command import parse_columns

    flags.import_plugins(plugin)
    scores = predict(
        run,
        records=records,
        images=images,
        features=features,
        table=table or (),
        out=out,
        phase=phase,
        fold=fold,
        tta=tta,
        context=context,
        columns=parse_columns(column or []),
        report=report,
        patient=patient,
        name_column=name_column,
        details=details,
        sensitivity=sensitivity,
        prevalence=prevalence,
        features_out=features_out,
        precision=precision,
        age=age,
        sex=sex,
        site=site,
        heat_maps=heat_maps,
    )
    page = f", and one patient's page to {report}" if report else ""
    # If a file went to standard output, this message must not be mixed into it.
    tell = logger.info if any(is_stream(path) for path in (out, report, features_out) if path) else say
    tell(f"Wrote {counted(len(scores), 'score')} to {out}{page}.")
