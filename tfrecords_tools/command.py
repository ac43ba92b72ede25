"""The `prepare` command. It imports its work only when it runs, so that `--help` is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tfrecords_tools._support.errors import InputError

ColumnFlags = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=NAME",
        help="Name a table's column. Roles: image_name, patient_id, target, diagnosis, lesion_id, fold, sex, "
        "age, site.",
    ),
]
DiagnosisFlags = Annotated[
    list[str] | None,
    Option(
        metavar="WORD=KNOWN", help="Map a table's word to a known diagnosis, as in Melanom=MEL. Repeatable."
    ),
]
PositiveFlag = Annotated[Literal["melanoma", "malignant"], Option(help="What counts as positive.")]


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    """Read `--column ROLE=NAME` flags."""
    return _parse_pairs(
        [pair.split("=", 1) for pair in pairs], "--column", "ROLE=NAME, such as patient_id=subject"
    )


def parse_diagnoses(pairs: Sequence[str]) -> dict[str, str]:
    """Read `--diagnosis WORD=KNOWN` flags."""
    return _parse_pairs(
        [pair.rsplit("=", 1) for pair in pairs], "--diagnosis", "WORD=KNOWN, such as Melanom=MEL"
    )


def _parse_pairs(pairs: Sequence[list[str]], flag: str, form: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs:
        if len(pair) != 2 or not all(pair):
            raise InputError(f"{flag} needs {form}, not {'='.join(pair)!r}.")
        if parsed.setdefault(pair[0], pair[1]) != pair[1]:
            raise InputError(f"{flag} gives {pair[0]} both {parsed[pair[0]]} and {pair[1]}. Keep one.")
    return parsed


def prepare(
    out: Annotated[Path, Option(help="The folder to write.")],
    table: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="The table, as CSV, .xlsx or Parquet. Repeat it to join labels and metadata. Images in a "
            "folder for each class need none.",
        ),
    ] = None,
    images: Annotated[
        Path | None, Option(help="A folder of images (nested or not), or a zip, TFRecord or HDF5 file.")
    ] = None,
    features: Annotated[Path | None, Option(help="Or your own model's vectors, as .npz or a table.")] = None,
    masks: Annotated[
        Path | None,
        Option(help="A folder or zip of lesion masks, named like their images, with or without _mask."),
    ] = None,
    size: Annotated[int, Option(help="Side of the stored images, in pixels.")] = 384,
    folds: Annotated[int, Option(help="Number of folds, unless the table has a fold column.")] = 5,
    seed: Annotated[int, Option(help="Seed of the folds.")] = 0,
    geometry: Annotated[Literal["crop", "squash"], Option(help="Centre square, or whole frame.")] = "crop",
    positive: PositiveFlag = "melanoma",
    column: ColumnFlags = None,
    skip_bad: Annotated[
        bool,
        Option("--skip-bad", help="Leave out missing and broken images, and copies with opposite labels."),
    ] = False,
    diagnosis: DiagnosisFlags = None,
    image_type: Annotated[
        str | None, Option(help="Keep only the rows with this image_type, such as dermoscopic.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Store this column too, or all that match, as in 'tbp_*'. Repeatable."),
    ] = None,
) -> None:
    """Turn a table and its images or features into patient-grouped TFRecords with fixed folds.

    Without --images or --features, the records hold only the columns of --keep.

    \b
    Example:
      ciffnet prepare --images data/jpeg/train --table data/train.csv --out records/train
    """
    from tfrecords_tools.prepare import prepare
    from tfrecords_tools.summary import show_summary

    records = prepare(
        images,
        table or (),
        out,
        features=features,
        masks=masks,
        size=size,
        folds=folds,
        seed=seed,
        geometry=geometry,
        positive=positive,
        columns=parse_columns(column or []),
        diagnoses=parse_diagnoses(diagnosis or []),
        skip_bad=skip_bad,
        image_type=image_type,
        keep=keep or [],
    )
    show_summary(records, out)
