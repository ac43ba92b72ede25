"""Formats figures as text, with as many decimals as their uncertainty supports. JSON keeps every digit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ciffnet.evaluation.intervals import Interval

_DECIMALS_WITHOUT_INTERVAL = 2  # An interval is withheld where there are very few patients.
_MOST_DECIMALS = 4
_MANY_IMAGES = 100  # From about here, an AUC's interval is narrower than 0.1.


def shown(value: float | None, digits: int = 3) -> str:
    """Format a figure with so many decimals, or as "undefined" if it is None."""
    return "undefined" if value is None else f"{value:z.{digits}f}"


def decimals(bounds: Interval) -> int:
    """The number of decimals that gives the interval's width two significant digits."""
    if not bounds or bounds[1] <= bounds[0]:
        return _DECIMALS_WITHOUT_INTERVAL
    return min(max(1 - math.floor(math.log10(bounds[1] - bounds[0])), 0), _MOST_DECIMALS)


def decimals_for(positives: int, images: int) -> int:
    """The number of decimals for an AUC or a share without an interval, from the rarer class's size."""
    return 3 if min(positives, images - positives) >= _MANY_IMAGES else 2


def bounded(figures: Mapping[str, Any], name: str = "auc") -> str:
    """Format `figures[name]` with its interval `figures[name + "_ci"]`, as in "0.91 (0.71 to 0.98)"."""
    bounds = figures[f"{name}_ci"]
    digits = decimals(bounds)
    if not bounds:
        return shown(figures[name], digits)
    return f"{shown(figures[name], digits)} ({shown(bounds[0], digits)} to {shown(bounds[1], digits)})"


def signed(gain: float | None, bounds: Interval, digits: int | None = None) -> str:
    """Format a gain with its interval, as in "+0.012 (-0.003 to +0.027)"."""
    if gain is None:
        return "undefined"
    digits = _decimals_of_gain(bounds) if digits is None else digits
    if not bounds:
        return f"{gain:+.{digits}f}"
    return f"{gain:+.{digits}f} ({bounds[0]:+.{digits}f} to {bounds[1]:+.{digits}f})"


def gain_column(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Format the gains of a table's rows with one number of decimals: that of the narrowest interval.

    Args:
        rows: Figures with `gain` and `gain_ci`.

    Returns:
        A cell for each row, which is empty if the row has no `gain`.
    """
    digits = max(_decimals_of_gain(row.get("gain_ci")) for row in rows) if rows else None
    return [signed(row["gain"], row["gain_ci"], digits) if "gain" in row else "" for row in rows]


def _decimals_of_gain(bounds: Interval) -> int:
    """A verdict rests on the side of 0 on which an interval ends, so neither end is rounded to 0."""
    digits = decimals(bounds)
    while digits < _MOST_DECIMALS and any(end and not round(end, digits) for end in bounds or ()):
        digits += 1
    return digits
