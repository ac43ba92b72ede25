"""What `predict` scores, and what the user should know about it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ciffnet.checks import drift
from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.config import Config
from ciffnet.evaluation.calibration import Calibration
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.arguments import is_path
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.outputs import holds
from tfrecords_tools.features import Vectors
from tfrecords_tools.images.in_memory import Images
from tfrecords_tools.prepare import prepare_for_scoring
from tfrecords_tools.records import Records
from tfrecords_tools.tables.files import Tables, TableSource, as_sources
from tfrecords_tools.tables.metadata import Facts


class Inputs(NamedTuple):
    """The flags that say what to score."""

    records: PathLike | None
    images: Images | None
    features: Vectors | None
    tables: Sequence[TableSource]
    columns: Mapping[str, str]
    facts: Facts

    @classmethod
    def of(
        cls,
        records: PathLike | None,
        images: Images | None,
        features: Vectors | None,
        table: Tables,
        columns: Mapping[str, str] | None,
        facts: Facts,
    ) -> Self:
        tables = as_sources(table, "table")
        if isinstance(table, list) and not tables and records is None:
            raise InputError(
                "`table` is empty. Give it a path, or leave it out if the images are one patient's."
            )
        if facts and (records or tables):
            raise InputError(
                f"{_as_flags(facts)} cannot go with {'--records' if records else '--table'}, where each row "
                "has its own age, sex and site. They describe one patient's --images, with no table."
            )
        return cls(records, images, features, tables, columns or {}, facts)

    @property
    def paths(self) -> list[Any]:
        """Those of the inputs that are files or folders."""
        return list(filter(is_path, [self.images, self.features, *(one.data for one in self.tables)]))

    @property
    def have_a_table(self) -> bool:
        """Whether a table was given, or records, which were made from one."""
        return bool(self.records or self.tables)

    @contextmanager
    def opened_for(self, run: Run) -> Iterator[Records]:
        """The given records, or temporary ones that hold the images just as the run's own records would."""
        known = run.description.records
        given = [one for one in (self.records, self.images, self.features) if one is not None]
        is_table_only = not (known.size or known.features)
        if is_table_only:
            if (
                self.images is not None
                or self.features is not None
                or bool(self.records) == bool(self.tables)
            ):
                raise InputError(
                    f"{run.path} scores a table's columns alone. Give either --table or --records."
                )
        elif len(given) != 1 or (self.records and self.tables):
            raise InputError("Give either --records, or --images or --features with an optional --table.")
        if self.columns and not self.tables:
            raise InputError(
                "--column names a column of --table. Give --images with --table, or leave it out."
            )
        if self.facts and not run.config.metadata:
            warn(
                f"the scores ignore {_as_flags(self.facts)}, since {run.path} was not trained with "
                "--set metadata=true."
            )
        if self.records:
            yield known.conformed(Records(self.records))
            return
        if bool(known.features) != (self.features is not None):
            flag = "--features" if known.features else "--images"
            raise InputError(f"{run.path} scores {flag}, or --records of those.")
        with TemporaryDirectory() as scratch:
            place = Path(scratch, "records")
            records = prepare_for_scoring(
                self.images,
                self.features,
                self.tables,
                place,
                known.size,
                known.geometry,
                self.columns,
                [column.name for column in run.description.inputs],
                self.facts,
            )
            records.called = "--table"
            yield known.conformed(records, "--features")


def _as_flags(facts: Facts) -> str:
    return listing(f"--{name}" for name in facts)


def warn_about_inputs(run: Run, inputs: Records, chosen: Mapping[int, int], have_a_table: bool) -> None:
    known, manifest = run.description.records, inputs.manifest
    scored = f"{counted(manifest.images, 'image')} of {counted(manifest.patients, 'patient')}"
    where, uses_context = "the images to score", run.uses_context(chosen)
    warnings = drift.about_scoring(run, inputs, where, uses_context, have_a_table)
    logger.info(f"Scoring {scored} with {describe_choice(chosen)}.")
    if manifest.size != known.size:
        warn(f"these records are {manifest.size} px, and the run trained on {known.size} px ones.")
    warn(*warnings)
    if manifest.skipped:
        warn(f"`prepare` skipped {counted(len(manifest.skipped), 'image')}, which will have no row.")
    if uses_context and manifest.patients == manifest.images > 1:
        warn("no patient has two images (does the table have patient ids?), so none has context.")


def check_overlap(run: Run, inputs: Records, chosen: Mapping[int, int], writes_vectors: bool) -> None:
    """Warn of images that the chosen models trained on, and refuse to write vectors that hold their labels.

    Args:
        run: The run that scores.
        inputs: What it is to score.
        chosen: The phase of each chosen fold.
        writes_vectors: Whether `--features-out` was given.
    """
    overlap = TrainingOverlap(run, inputs)
    warn(*overlap.gaps)
    for rows, how in overlap.by(chosen):
        which = "these images" if rows.all() else f"{rows.sum():,} of these {len(inputs):,} images"
        fact = " ".join(
            [f"the run trained on {which}, or on their lesions or patients.", how, *overlap.details]
        )
        if writes_vectors and _fits_its_vectors(run.config):
            raise InputError(
                f"--features-out: {fact} Their vectors were fitted to their labels, so any model built on "
                "them would seem better than it is. Give other images, or one --fold with the images that it "
                "held out. With freeze_backbone=true and mksa=false, vectors do not depend on the labels."
            )
        warn(f"{fact} Judge it by `evaluate`, not by these scores.")


def _fits_its_vectors(config: Config) -> bool:
    only_pools = config.architecture == "ciff-net" and not config.mksa and config.comparator == "none"
    return not (config.freeze_backbone and only_pools)


def with_details(
    rows: pd.DataFrame, each: np.ndarray, calibration: Calibration, warnings: Mapping[int, str]
) -> pd.DataFrame:
    """The columns of `--details`, from each fold's probabilities of `rows` and the image check's warnings."""
    score = pd.Series(each.mean(axis=0))
    found = {
        "risk": calibration.risk(score),
        "flagged": (score >= calibration.threshold).astype(int),
        "rank": score.groupby(rows["patient"]).rank(method="min", ascending=False).astype(int),
        "spread": pd.DataFrame(each).std(),
    }
    details = pd.DataFrame(found).join(rows[["patient_id", "sex", "age", "site"]])
    return details.assign(warning=[warnings.get(row, "") for row in rows.index])


def is_submission(path: Path) -> bool:
    """Tell `predict`'s own files from others, such as a table of labels with the same two headings.

    Args:
        path: A file that exists.

    Returns:
        Whether it has just the headings that `predict` writes, and scores that are not all 0 or 1.
    """
    if not holds(rb"[^,\n]+,target(,risk,flagged,rank,spread,patient_id,sex,age,site(,warning)?)?\n")(path):
        return False
    try:
        scores = pd.read_csv(path, usecols=[1], dtype=float).iloc[:, 0]
    except ValueError:
        return False
    return bool(scores.between(0, 1).all() and not scores.isin([0, 1]).all())


def joined_vectors(parts: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Concatenate the folds' vectors, which cannot be averaged. Identical ones are included once."""
    distinct: list[np.ndarray] = []
    for own in map(np.concatenate, zip(*parts, strict=True)):
        if not any(np.array_equal(own, other) for other in distinct):
            distinct.append(own)
    if len(distinct) > 1:
        logger.info(
            f"--features-out has the vectors of {len(distinct)} folds side by side. --fold K gives one's."
        )
    return np.hstack(distinct)
