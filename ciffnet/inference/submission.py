"""What `predict` scores, and what the user should know about it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ciffnet.runs.folder import Run, describe_choice
from ciffnet_support.paths import PathLike
from ciffnet_support.terminal import note
from tfrecords_tools.preparation import prepare_for_scoring
from tfrecords_tools.records import Records


@contextmanager
def open_inputs(
    run: Run,
    records: PathLike | None,
    images: PathLike | None,
    tables: Sequence[Path],
    columns: Mapping[str, str],
) -> Iterator[Records]:
    """The given records, or temporary ones that hold the images just as the run's own records would."""
    known = run.description.records
    if records:
        known.check_compatible(inputs := Records(records))
        yield inputs
    else:
        with TemporaryDirectory() as scratch:
            place = Path(scratch, "records")
            yield prepare_for_scoring(Path(images or ""), tables, place, known.size, known.geometry, columns)


def remark(run: Run, inputs: Records, chosen: Mapping[int, int]) -> None:
    known, manifest = run.description.records, inputs.manifest
    note(f"Scoring {manifest.images} images of {manifest.patients} patients with {describe_choice(chosen)}.")
    if manifest.size != known.size:
        note(f"Warning: these records are {manifest.size} px, and the run trained on {known.size} px ones.")
    if inputs.fingerprint == known.fingerprint:
        note("Warning: the run trained on these images. Judge it by `evaluate`, not by these scores.")
    if manifest.skipped:
        note(f"Warning: {len(manifest.skipped)} images were skipped by `prepare`, and get no row.")
    if run.uses_context(chosen) and manifest.patients == manifest.images > 1:
        note("Warning: no patient has two images (does the table have patient ids?), so none has context.")
