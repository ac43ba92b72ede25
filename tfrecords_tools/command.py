"""The `prepare` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ciffnet_support.errors import counted, listing
from ciffnet_support.terminal import say, show_table

if TYPE_CHECKING:
    from tfrecords_tools.records import Records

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
    table: Annotated[list[Path], Option(help="The CSV table. Repeat it to join labels and metadata.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    images: Annotated[
        Path | None, Option(help="A folder of images (nested or not), or a zip, TFRecord or HDF5 file.")
    ] = None,
    features: Annotated[Path | None, Option(help="Or your own model's vectors, as .npz or CSV.")] = None,
    masks: Annotated[
        Path | None, Option(help="A folder or zip of lesion masks, named NAME or NAME_segmentation.")
    ] = None,
    size: Annotated[int, Option(help="Side of the stored images, in pixels.")] = 384,
    folds: Annotated[int, Option(help="Number of folds, unless the table has a fold column.")] = 5,
    seed: Annotated[int, Option(help="Seed of the folds.")] = 0,
    geometry: Annotated[Literal["crop", "squash"], Option(help="Centre square, or whole frame.")] = "crop",
    positive: PositiveFlag = "melanoma",
    column: ColumnFlags = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out missing and broken images.")] = False,
    diagnosis: DiagnosisFlags = None,
) -> None:
    """Turn a table and its images or features into patient-grouped TFRecords with fixed folds."""
    from tfrecords_tools import preparation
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
    )
    _summarise(records, out)


def _summarise(records: "Records", out: Path) -> None:
    from tfrecords_tools.preparation import MARKED

    rows, manifest = records.rows, records.manifest
    lines = []
    for name, part in [*rows.groupby("fold"), ("all", rows)]:
        sizes = part["patient"].value_counts()
        positives = (part["target"] == 1).sum() if records.labelled else "-"
        lines.append([name, len(sizes), len(part), positives, f"{sizes.median():g}", sizes.max()])
    header = ["fold", "patients", "images", manifest.positive, "median lesions", "most lesions"]
    content = (
        counted(manifest.features, "feature")
        if manifest.features
        else f"{manifest.size} px, {manifest.geometry}"
    )
    show_table(header, lines, f"{out}: {content}")
    if records.labelled:
        say(f"Labels ({manifest.positive}) are from column {manifest.label_source}.")
        if manifest.diagnoses:
            counts = [[word[:70], code or "unknown", *rest] for word, code, *rest in manifest.diagnoses]
            show_table(["diagnosis", "read as", "negative", manifest.positive], counts)
        empty = [fold for fold, part in rows.groupby("fold") if part["target"].nunique() < 2]
        if empty:
            say(f"Warning: with one class only, the AUC will be undefined in fold {listing(empty)}.")
    else:
        say("No labels: found no target or diagnosis column (name one with --column target=NAME).")
    anonymous = (rows["patient_id"] == "image:" + rows["image_name"]).sum()
    if anonymous == len(rows):
        say(
            "Warning: the table has no patient ids (column patient_id), so each image is a patient of its "
            "own and context cannot be learnt. Name the column with --column patient_id=NAME."
        )
    elif anonymous:
        say(
            f"Found no patient id for {counted(anonymous, 'image')}; each such image is a patient of its own."
        )
    if twins := rows["lesion"].duplicated(keep=False).sum():
        say(f"{twins} images are duplicates: twins share a fold and are never each other's context.")
    marked = [name for name, reason in manifest.skipped.items() if reason == MARKED]
    if marked:
        say(f"Left out {counted(len(marked), 'duplicate')} with tfrecord = -1: {listing(marked)}.")
    if bad := [name for name, reason in manifest.skipped.items() if reason != MARKED]:
        say(f"Skipped {counted(len(bad), 'image')}, which the manifest lists: {listing(bad)}.")
    if manifest.masks:
        say(f"Found a mask for {manifest.masks:,} of {counted(len(rows), 'image')}.")
    if manifest.unnamed_files:
        unnamed = counted(manifest.unnamed_files, "vector" if manifest.features else "image file")
        say(f"Left out {unnamed} that no row names.")
    if manifest.features and records.labelled:
        say("If a model was fitted on these labels, its features must be out of fold, on these very folds.")
    step = (
        "train --run runs/default --phase all --fold all"
        if records.labelled
        else "predict --run RUN --out submission.csv"
    )
    say(f"Next: ciffnet {step} --records {out}")
