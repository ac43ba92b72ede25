"""From tables, and images or their features, to a record set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from tfrecords_tools import limits
from tfrecords_tools._support.arguments import is_path
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.outputs import guard_outputs
from tfrecords_tools.features import Vectors, read_features
from tfrecords_tools.folds import check_given_folds
from tfrecords_tools.images.in_memory import Images, as_files
from tfrecords_tools.images.pixels import Geometry
from tfrecords_tools.images.sources import ImageFile, encoding_hint, open_source
from tfrecords_tools.labels import Positive
from tfrecords_tools.links.groups import with_groups
from tfrecords_tools.names import UNREAD_FORMATS, image_key
from tfrecords_tools.records import Records
from tfrecords_tools.records.building import Options, build
from tfrecords_tools.records.contents import FeatureContent, ImageContent, NoContent
from tfrecords_tools.tables.columns import ALIASES, column_key
from tfrecords_tools.tables.files import Tables, TableSource, as_sources
from tfrecords_tools.tables.frames import RowNames
from tfrecords_tools.tables.metadata import Facts
from tfrecords_tools.tables.table import Table, of_class_folders, one_patient, read_table

_SKIP_HINT = "--skip-bad leaves such images out, and records that it did."


def prepare(
    images: Images | None = None,
    table: Tables = (),
    out: PathLike | None = None,
    *,
    features: Vectors | None = None,
    masks: PathLike | None = None,
    size: int = 384,
    folds: int = 5,
    seed: int = 0,
    geometry: Geometry = "crop",
    positive: Positive = "melanoma",
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    skip_bad: bool = False,
    image_type: str | None = None,
    keep: str | Sequence[str] = (),
) -> Records:
    """Write patient-grouped TFRecords with fixed folds.

    Args:
        images: A folder, or a zip, TFRecord or HDF5 file; or PIL images or arrays.
        table: The images' labels, patients and metadata, as one or more files or frames. A blank label
            makes a lesion context only. Images in a folder for each class need no table.
        out: The folder to write.
        features: Your own model's vectors, in the place of `images`. With neither, only `keep` is stored.
        masks: Lesion masks, for MB-DCNN.
        size: The side of the stored images, in pixels.
        folds: The number of folds, unless the table has a fold column.
        seed: The seed of the folds.
        geometry: "crop" keeps the centre square, and "squash" the whole frame.
        positive: "melanoma", or "malignant" for any cancer.
        columns: The table's own headings, by role.
        diagnoses: Known diagnoses for the table's own words.
        skip_bad: Whether to leave out missing and broken images, and copies with opposite labels.
        image_type: Keep only the rows with this `image_type`, such as "dermoscopic".
        keep: Further columns to store, by name or by a pattern.

    Returns:
        The records, with `path`, `manifest` and `rows`.

    Example:
        >>> records = api.prepare("data/jpeg/train", "data/train.csv", "records/train", size=256)
    """
    is_table_only = images is None and features is None
    if (images is not None and features is not None) or out is None:
        raise InputError("Give either --images or --features, with --table and --out.")
    if is_table_only and isinstance(keep, Sequence) and not keep:
        raise InputError(
            "Give either --images or --features, with --table and --out. For a model on the table's own "
            "columns alone, name those with --keep."
        )
    if images is None and (size, geometry, masks) != (384, "crop", None):
        beside = "without --images" if is_table_only else "with --features"
        raise InputError(f"--size, --geometry and --masks have no use {beside}. Leave them out.")
    options = Options(positive, folds, seed, skip_bad, _SKIP_HINT)
    _check_values(size, geometry, options)
    guard_outputs(folders={"--out": out})
    tables = as_sources(table, "table")
    with ExitStack() as opened:
        files = None
        if tables or images is None:
            parsed = read_table(
                tables,
                positive,
                columns,
                diagnoses=diagnoses,
                drop_marked=True,
                image_type=image_type,
                keep=keep,
            )
        elif columns or image_type or keep:
            raise InputError("--column, --keep and --image-type name columns of a --table. Give one.")
        else:
            files = _image_files(images, None, opened)
            parsed = of_class_folders([file.path for file in files], positive, diagnoses)
        _check_name_column(parsed, columns or {})
        if "fold" in parsed.rows:
            # The table alone shows most faults in its folds, so they are found before the slow resizing.
            check_given_folds(with_groups(parsed.rows))
        elif not parsed.label_source:
            options = options._replace(folds=1)
        if features is not None:
            return build(parsed, _feature_content(features, parsed, columns), Path(out), options)
        if images is None:
            return build(parsed, NoContent(parsed), Path(out), options)
        files = files or _image_files(images, parsed, opened)
        mask_files = opened.enter_context(open_source(Path(masks), "--masks")) if masks else None
        return build(parsed, ImageContent(files, size, geometry, mask_files), Path(out), options)


def prepare_for_scoring(
    images: Images | None,
    features: Vectors | None,
    tables: Sequence[TableSource],
    out: Path,
    size: int,
    geometry: Geometry,
    columns: Mapping[str, str],
    inputs: Sequence[str] = (),
    facts: Facts | None = None,
) -> Records:
    """Records without labels or folds. With no table, all the images are one patient's.

    `inputs` are the headings of further columns that a table must have. `facts` hold for all the images.
    """
    parsed = read_table(tables, None, columns, keep=inputs, keep_flag="The run's input") if tables else None
    if parsed and images is None and features is None:
        _check_name_column(parsed, columns)
        return build(parsed, NoContent(parsed), out, Options())
    with ExitStack() as opened:
        content: ImageContent | FeatureContent
        if features is not None:
            content = _feature_content(features, parsed, columns)
        else:
            content = ImageContent(_image_files(images, parsed, opened), size, geometry)
        if not content.files:
            raise InputError(f"Found no JPEG, PNG, BMP, TIFF, WebP or DICOM images in {images}.")
        if parsed:
            _check_name_column(parsed, columns)
        elif images is not None:
            names = _own_names(content.files)
            parsed = one_patient(sorted(names) if is_path(images) else names)
        else:
            parsed = one_patient([str(file.path) for file in content.files])
        return build(parsed._replace(rows=parsed.rows.assign(**facts or {})), content, out, Options())


def _check_values(size: int, geometry: Geometry, options: Options) -> None:
    for flag, value in ("--size", size), ("--folds", options.folds), ("--seed", options.seed):
        if not isinstance(value, Integral):
            raise InputError(f"{flag} must be a whole number, not {value!r}.")
    if not limits.SMALLEST_SIZE <= size <= limits.LARGEST_SIZE:
        raise InputError(f"--size must be from {limits.SMALLEST_SIZE} to {limits.LARGEST_SIZE}, not {size}.")
    if options.folds < 1 or options.seed < 0:
        raise InputError(
            f"--folds must be 1 or more and --seed 0 or more, not {options.folds} and {options.seed}."
        )
    if geometry not in get_args(Geometry) or options.positive not in get_args(Positive):
        raise InputError("--geometry must be crop or squash, and --positive melanoma or malignant.")


def _image_files(images: Any, table: Table | None, opened: ExitStack) -> list[ImageFile]:
    if is_path(images):
        return opened.enter_context(open_source(Path(images)))
    return as_files(images, table.row_names if table else RowNames())


def _feature_content(
    given: Vectors, table: Table | None, columns: Mapping[str, str] | None
) -> FeatureContent:
    # Of the columns that have a role in the table, only the age is a measurement.
    named = (columns or {}).items()
    describing = {column_key(name) for role, name in named if column_key(role) not in ALIASES["age"]}
    if table:
        features = read_features(given, table.row_names, table.name_columns[0], describing)
        features = features.without_labels(table.rows)
    else:
        features = read_features(given, not_features=describing)
    return FeatureContent(features.files(), features.vectors.shape[1], features.columns)


def _check_name_column(table: Table, columns: Mapping[str, str]) -> None:
    for role, name in columns.items():
        if column_key(role) in ALIASES["image_name"] and column_key(name) not in table.name_columns:
            raise InputError(f"--column {role}={name}: no table has such a column.")


def _own_names(files: Sequence[ImageFile]) -> list[str]:
    """Name images that have no table: by their stems, or by their paths where stems are alike."""
    if hint := encoding_hint(files):
        raise InputError(f"--images: {hint}")
    paths = [file.path for file in files if file.path.suffix.lower() not in UNREAD_FORMATS]
    if len(paths) < len(files):
        unread = listing(file.path for file in files if file.path.suffix.lower() in UNREAD_FORMATS)
        fault = f"ciffnet does not read the format of {unread}. Convert such files to JPEG or PNG."
        if not paths:
            raise InputError(f"--images: {fault}")
        warn(f"left out {counted(len(files) - len(paths), 'file')}, since {fault}")
    namesakes = Counter(image_key(path.stem) for path in paths)
    return [path.stem if namesakes[image_key(path.stem)] == 1 else str(path) for path in paths]
