"""Which of some new images are linked to those that a run trained on.

A run stores the ids and signatures of all its training images, so that this needs none of their records.
"""

import io
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from ciffnet.runs import weights
from ciffnet.runs.folder import Run
from ciffnet.runs.records_note import RecordsNote
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.delimited import from_csv, to_csv
from tfrecords_tools.links import overlap
from tfrecords_tools.links.overlap import ID_COLUMNS, Identities, Overlap
from tfrecords_tools.records import Records


def store_identities(run: Run, sets: Sequence[Records], earlier: Run | None) -> None:
    """Store how to recognise a run's training images, where that is not stored yet.

    Args:
        run: The run.
        sets: Its records, and then those of `--extra`.
        earlier: The run that it starts from, if any, which knows the images of any runs before that.
    """
    described = run.description
    at_hand = dict(
        zip((one.fingerprint for one in (described.records, *described.extras)), sets, strict=True)
    )
    for noted in described.records, *described.extras, *described.ancestors:
        if run.identities(noted).exists():
            continue
        records = at_hand.get(noted.fingerprint)
        found = (
            records.identities(run.config.inputs).compact() if records else _identities(earlier or run, noted)
        )
        if found:
            arrays = {"rows": np.frombuffer(to_csv(found.rows).encode(), np.uint8)}
            if found.signatures is not None:
                arrays["signatures"] = found.signatures
            if found.numbers is not None:
                arrays |= {
                    "numbers": found.numbers.to_numpy(),
                    "columns": np.array(found.numbers.columns, str),
                }
            weights.save(run.identities(noted), arrays)


def _identities(run: Run, noted: RecordsNote) -> Identities | None:
    """As the run stored them. A run from before version 4 stored none, and needs its records."""
    if (path := run.identities(noted)).exists():
        arrays = weights.load(path)
        numbers = pd.DataFrame(arrays["numbers"], columns=arrays["columns"]) if "numbers" in arrays else None
        rows = from_csv(io.BytesIO(arrays["rows"].tobytes()), ID_COLUMNS)
        return Identities(rows, arrays.get("signatures"), numbers)
    try:
        return run.find(noted).identities(run.config.inputs).compact()
    except (InputError, OSError):
        return None


class TrainingOverlap:
    """Compares new records with a run's own, its `--extra` and those of any run that it fine-tunes.

    Attributes:
        gaps: Sentences on what could not be checked.
        details: Sentences that let a person check the links. They hold names and ids.
    """

    def __init__(self, run: Run, new: Records) -> None:
        self.run, described = run, run.description
        self.gaps: list[str] = []
        self._overlaps: list[tuple[str, Overlap, int]] = []
        identities, group = new.identities(run.config.inputs), new.rows["group"].to_numpy()
        sets = [("its records", described.records)]
        sets += [("its --extra", noted) for noted in described.extras]
        sets += [("the run that it fine-tunes", noted) for noted in described.ancestors]
        for where, noted in sets:
            if noted.fingerprint == new.fingerprint:
                itself = np.arange(len(new)).repeat(2).reshape(-1, 2)
                self._overlaps.append((where, Overlap(group, {overlap.CONTENT: itself}), len(new)))
                continue
            known = _identities(run, noted)
            if known is None:
                self.gaps.append(
                    f"an earlier ciffnet trained this run, and {where} cannot be found, so renamed "
                    "copies of those images would not be noticed. `ciffnet train --run RUN --records FOLDER` "
                    "stores what the run needs to know them."
                )
                if noted is not described.records:
                    continue
                known = Identities(run.images.reindex(columns=ID_COLUMNS, fill_value=""))
            self._overlaps.append((where, overlap.between(known, identities, group), len(known.rows)))
        self.details = [line for _, found, _ in self._overlaps for line in found.details]

    def by(self, folds: Collection[int]) -> list[tuple[np.ndarray, str]]:
        """Find the new images that are linked to those that some of the run's models trained on.

        Args:
            folds: The folds of those models.

        Returns:
            For each of the run's record sets that has any links, a mask of the new rows, and a sentence.
        """
        found = []
        for number, (where, links, size) in enumerate(self._overlaps):
            rows = np.arange(size)
            # One model alone never saw its own fold.
            if number == 0 and len(folds) == 1 and self.run.config.monitor != "fold":
                rows = np.flatnonzero(~self.run.images["fold"].isin(list(folds)))
            if ((reasons := links.reasons(rows)) != "").any():
                found.append(
                    (reasons != "", f"They were seen in training, in {where}: {overlap.tally(reasons)}.")
                )
        return found
