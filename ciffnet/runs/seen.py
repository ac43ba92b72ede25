"""Which of some records a run's models have seen in training, and how that is known."""

from collections.abc import Collection

import numpy as np

from ciffnet.data import leakage
from ciffnet.runs.folder import Run
from ciffnet.runs.records_note import RecordsNote
from ciffnet_support.errors import InputError
from tfrecords_tools.records import Records


class Seen:
    """Compares `inputs` with a run's records, its `--extra` and what any run that it fine-tunes had.

    Attributes:
        gaps: Sentences on what could not be checked.
    """

    def __init__(self, run: Run, inputs: Records) -> None:
        self.run, self.gaps, known = run, [], run.description
        if inputs.fingerprint == known.records.fingerprint:
            self._own = leakage.with_itself(inputs)
        elif records := self._still_there(known.records):
            self._own = leakage.between(records, inputs, run.config.inputs)
        else:
            self._own = leakage.by_ids(run.images, inputs.rows)
            self.gaps.append(
                f"Warning: the run's records are no longer in {known.records.places[-1]}, so only names and "
                "patient ids are checked against its training images. A renamed copy would not be noticed."
            )
        self._others: list[tuple[str, leakage.Overlap, np.ndarray]] = []
        for kind, where, notes in (
            ("--extra", "its --extra", known.extras),
            ("earlier run's", "the run that it fine-tunes", known.ancestors),
        ):
            for noted in notes:
                if other := self._still_there(noted):
                    overlap = leakage.between(other, inputs, run.config.inputs)
                    self._others.append((where, overlap, np.arange(len(other))))
                else:
                    self.gaps.append(
                        f"Warning: the run's {kind} records are no longer in {noted.places[-1]}, so these "
                        "images are not checked against them."
                    )

    def _still_there(self, known: RecordsNote) -> Records | None:
        """Scoring does not need a run's own records, so their loss or damage must not stop it."""
        try:
            records = self.run.find(known)
            records.verify()
        except (InputError, OSError):
            return None
        return records

    def by(self, folds: Collection[int]) -> list[tuple[np.ndarray, str]]:
        """For each place in which these folds' models saw some inputs: which ones, and a sentence."""
        seen = np.ones(len(self.run.images), bool)
        if len(folds) == 1 and self.run.config.monitor != "fold":  # One model alone never saw its own fold.
            seen = ~self.run.images["fold"].isin(list(folds)).to_numpy()
        found = []
        for where, overlap, rows in ("its records", self._own, np.flatnonzero(seen)), *self._others:
            if ((reasons := overlap.reasons(rows)) != "").any():
                how = f"They were seen in training, in {where}: {leakage.tally(reasons)}."
                found.append((reasons != "", " ".join([how, *overlap.caveats])))
        return found
