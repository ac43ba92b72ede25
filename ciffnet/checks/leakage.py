"""Checks new images for leakage: links to those that a run trained on.

A run stores the ids and signatures of all its training images, so that this needs none of their records.
"""

import io
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import pandas as pd

from ciffnet.runs import migrations, weights
from ciffnet.runs.folder import Run
from ciffnet.runs.record_sets import RecordsInfo
from tfrecords_tools.links import overlap
from tfrecords_tools.links.overlap import ID_COLUMNS, Identities, Overlap
from tfrecords_tools.records import Records
from tfrecords_tools.tables.output import from_csv, to_csv


def store_identities(run: Run, sets: Sequence[Records], earlier: Run | None) -> None:
    """Store how to recognise a run's training images, where that is not stored yet.

    Args:
        run: The run.
        sets: Its records, and then those of `--extra`.
        earlier: The run that it starts from, if any, which knows the images of any runs before that.
    """
    described = run.description
    opened = dict(zip((one.fingerprint for one in (described.records, *described.extras)), sets, strict=True))
    for info in described.records, *described.extras, *described.ancestors:
        if run.identities(info).exists():
            continue
        records = opened.get(info.fingerprint)
        found = (
            records.identities(run.config.inputs).compact() if records else _identities(earlier or run, info)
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
            weights.save(run.identities(info), arrays)


def _identities(run: Run, info: RecordsInfo) -> Identities | None:
    if (path := run.identities(info)).exists():
        arrays = weights.load(path)
        numbers = pd.DataFrame(arrays["numbers"], columns=arrays["columns"]) if "numbers" in arrays else None
        rows = from_csv(io.BytesIO(arrays["rows"].tobytes()), ID_COLUMNS)
        return Identities(rows, arrays.get("signatures"), numbers)
    return migrations.identities_from_records(run, info)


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
        identities, group = cache(lambda: new.identities(run.config.inputs)), new.rows["group"].to_numpy()
        sets = [("its records", described.records)]
        sets += [("its --extra", info) for info in described.extras]
        sets += [("the run that it fine-tunes", info) for info in described.ancestors]
        for where, info in sets:
            if info.fingerprint == new.fingerprint:
                itself = np.arange(len(new)).repeat(2).reshape(-1, 2)
                self._overlaps.append((where, Overlap(group, {overlap.CONTENT: itself}), len(new)))
                continue
            known = _identities(run, info)
            if known is None:
                self.gaps.append(
                    f"an earlier ciffnet trained this run, and {where} cannot be found, so renamed "
                    "copies of those images would not be noticed. `ciffnet train --run RUN --records FOLDER` "
                    "stores what the run needs to recognise them."
                )
                if info is not described.records:
                    continue
                known = migrations.identities_from_names(run)
            self._overlaps.append((where, overlap.between(known, identities(), group), len(known.rows)))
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
