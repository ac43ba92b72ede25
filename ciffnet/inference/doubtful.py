"""What `predict` says of the pictures that its check doubts."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import counted, listing

_MOST_NAMED = 20
_MOST_SIBLINGS_NAMED = 4


def about_doubtful(names: pd.Series, warnings: Mapping[int, str], contexts: Mapping[int, np.ndarray]) -> str:
    """All three are by the records' rows. `contexts` has the rows for which each was context."""
    lines = []
    for row, reasons in list(warnings.items())[:_MOST_NAMED]:
        line = f"{names[row]}: {reasons}."
        if len(served := contexts.get(row, ())):
            siblings = listing(names[served], _MOST_SIBLINGS_NAMED)
            line += f" It was context for {counted(len(served), 'lesion')}: {siblings}."
        lines.append(line)
    if len(warnings) > _MOST_NAMED:
        lines.append(
            f"And {len(warnings) - _MOST_NAMED:,} more, which --details marks in its column warning."
        )
    verb, scores = ("is", "its score") if len(warnings) == 1 else ("are", "their scores")
    opening = f"{len(warnings):,} of {counted(len(names), 'picture')} {verb} doubtful, and so {verb}"
    if any(map(len, contexts.values())):
        lines.append("A doubtful picture can move its siblings' scores too. Replace it, or leave it out.")
    return "\n  ".join([f"{opening} {scores}:", *lines])


def served_by(doubtful: np.ndarray, rows: np.ndarray, siblings: np.ndarray) -> dict[int, np.ndarray]:
    """For each of the `doubtful` rows, those of `rows` that have it among their `siblings`."""
    return {row: rows[(siblings == row).any(axis=1)] for row in doubtful.tolist()}
