"""Figures as text, with as many decimals as their uncertainty supports. JSON keeps every digit."""

import math
from collections.abc import Mapping
from typing import Any

from ciffnet.evaluation.intervals import Interval
from ciffnet.evaluation.metrics import shown

_WITHOUT_INTERVAL = 2  # An interval is withheld where there are very few patients.
_MOST = 4
_MANY_IMAGES = 100  # From about here, an AUC's interval is narrower than 0.1.


def decimals(bounds: Interval) -> int:
    """Those that give the interval's width two significant digits."""
    if not bounds or bounds[1] <= bounds[0]:
        return _WITHOUT_INTERVAL
    return min(max(1 - math.floor(math.log10(bounds[1] - bounds[0])), 0), _MOST)


def decimals_for(positives: int, images: int) -> int:
    """Those of an AUC or a share that has no interval of its own. The rarer class limits its precision."""
    return 3 if min(positives, images - positives) >= _MANY_IMAGES else 2


def bounded(figures: Mapping[str, Any], name: str = "auc") -> str:
    """A figure as text, with its interval if it has one."""
    bounds = figures[f"{name}_ci"]
    digits = decimals(bounds)
    if not bounds:
        return shown(figures[name], digits)
    return f"{shown(figures[name], digits)} ({shown(bounds[0], digits)} to {shown(bounds[1], digits)})"


def signed(gain: float | None, bounds: Interval, digits: int | None = None) -> str:
    """A gain and its interval as text, such as "+0.012 (-0.003 to +0.027)"."""
    if gain is None:
        return "undefined"
    digits = _decimals_of_gain(bounds) if digits is None else digits
    if not bounds:
        return f"{gain:+.{digits}f}"
    return f"{gain:+.{digits}f} ({bounds[0]:+.{digits}f} to {bounds[1]:+.{digits}f})"


def _decimals_of_gain(bounds: Interval) -> int:
    """A verdict rests on the side of 0 on which an interval ends, so neither end is rounded to 0."""
    digits = decimals(bounds)
    while digits < _MOST and any(end and not round(end, digits) for end in bounds or ()):
        digits += 1
    return digits
