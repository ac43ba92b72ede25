"""The `prepare` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ciffnet_support.errors import listing
from ciffnet_support.terminal import say, show_table

if TYPE_CHECKING:
    from tfrecords_tools.records import Records

ColumnFlags = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=NAME",
        help="Name a table's column. Roles: image_name, patient_id, target, lesion_id, fold, sex, age, site.",
    ),
]
PositiveFlag = Annotated[Literal["melanoma", "malignant"], Option(help="What counts as positive.")]


def prepare(
    images: Annotated[Path, Option(help="A folder of images (nested or not), a zip file, or TFRecords.")],
    table: Annotated[list[Path], Option(help="The CSV table. Repeat it to join labels and metadata.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    size: Annotated[int, Option(help="Side of the stored images, in pixels.")] = 384,
    folds: Annotated[int, Option(help="Number of folds, unless the table has a fold column.")] = 5,
    seed: Annotated[int, Option(help="Seed of the folds.")] = 0,
    geometry: Annotated[Literal["crop", "squash"], Option(help="Centre square, or whole frame.")] = "crop",
    positive: PositiveFlag = "melanoma",
    column: ColumnFlags = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out missing and broken images.")] = False,
) -> None:
    """Turn a table and its images into patient-grouped TFRecords with fixed folds."""
    from tfrecords_tools import preparation
    from tfrecords_tools.table import parse_columns

    records = preparation.prepare(
        images,
        table,
        out,
        size=size,
        folds=folds,
        seed=seed,
        geometry=geometry,
        positive=positive,
        columns=parse_columns(column or []),
        skip_bad=skip_bad,
    )
    _summarise(records, out)


def _summarise(records: "Records", out: Path) -> None:
    rows, manifest = records.rows, records.manifest
    lines = []
    for name, part in [*rows.groupby("fold"), ("all", rows)]:
        sizes = part["patient"].value_counts()
        positives = (part["target"] == 1).sum() if records.labelled else "-"
        lines.append([name, len(sizes), len(part), positives, f"{sizes.median():g}", sizes.max()])
    header = ["fold", "patients", "images", manifest.positive, "median lesions", "most lesions"]
    show_table(header, lines, f"{out}: {manifest.size} px, {manifest.geometry}")
    if records.labelled:
        say(f"Labels ({manifest.positive}) are from column {manifest.label_source}.")
        empty = [fold for fold, part in rows.groupby("fold") if part["target"].nunique() < 2]
        if empty:
            say(f"Warning: fold {listing(empty)} has one class only, so its AUC will be undefined.")
    else:
        say("No labels: found no target or diagnosis column (name one with --column target=NAME).")
    anonymous = (rows["patient_id"] == "image:" + rows["image_name"]).sum()
    if anonymous == len(rows):
        say(
            "Warning: the table has no patient ids (column patient_id), so each image is a patient of its "
            "own and context cannot be learnt. Name the column with --column patient_id=NAME."
        )
    elif anonymous:
        say(f"{anonymous} images have no patient id; each is a patient of its own.")
    if twins := rows["lesion"].duplicated(keep=False).sum():
        say(f"{twins} images are duplicates: twins share a fold and are never each other's context.")
    if manifest.skipped:
        say(f"Skipped {len(manifest.skipped)} images, which the manifest lists: {listing(manifest.skipped)}.")
    step = (
        "train --run runs/default --phase all --fold all"
        if records.labelled
        else "predict --run RUN --out submission.csv"
    )
    say(f"Next: ciffnet {step} --records {out}")
