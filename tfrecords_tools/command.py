"""The `prepare` command. It imports its work only when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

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


def prepare(
    table: Annotated[
        list[Path], Option(metavar="CSV", help="The CSV table. Repeat it to join labels and metadata.")
    ],
    out: Annotated[Path, Option(help="The folder to write.")],
    images: Annotated[
        Path | None, Option(help="A folder of images (nested or not), or a zip, TFRecord or HDF5 file.")
    ] = None,
    features: Annotated[Path | None, Option(help="Or your own model's vectors, as .npz or CSV.")] = None,
    masks: Annotated[
        Path | None, Option(help="A folder or zip of lesion masks, named as in NAME or NAME_mask.")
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
        Option(metavar="COLUMN", help="Store this column too, or all that fit, as in 'tbp_*'. Repeatable."),
    ] = None,
) -> None:
    """Turn a table and its images or features into patient-grouped TFRecords with fixed folds.

    With neither, the records hold only the columns of --keep.
    """
    from tfrecords_tools import preparation
    from tfrecords_tools.summary import show_summary
    from tfrecords_tools.table import parse_columns, parse_diagnoses

    records = preparation.prepare(
        images,
        table,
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
