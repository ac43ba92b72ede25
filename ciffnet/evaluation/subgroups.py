"""Dividing the images into subgroups, and each subgroup's figures."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.evaluation import calibration, intervals, risk
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, with_intervals
from ciffnet.evaluation.decisions import Decisions

UNKNOWN = "unknown"
_OTHER = "other"
_MOST_GROUPS = 12
_MOST_OWN_GROUPS = 30  # in a column that the user asked for
_MOST_GRADES = 10  # A column with no more numbers than this, as skin types have, is not cut into bands.
# Each band's name and its lowest value.
_AGE_BANDS: dict[str, float] = {"under 40": -np.inf, "40-54": 40, "55-69": 55, "70 and over": 70}
_COUNT_BANDS: dict[str, float] = {"1": 1, "2-5": 2, "6-10": 6, "11-30": 11, "over 30": 31}
# The JSON keeps those names. Tables have these, since a spreadsheet would take 2-5 for a date.
BAND_WORDS = {
    (column, name): name.replace("-", " to ")
    for column, bands in {"age": _AGE_BANDS, "lesion_count": _COUNT_BANDS}.items()
    for name in bands
}

Groupings = dict[str, pd.Series]  # by a column's name, each row's subgroup as an ordered category


def usual(rows: pd.DataFrame) -> Groupings:
    """By sex, age, site and the patient's number of lesions."""
    return {
        "sex": _commonest(rows["sex"], _MOST_GROUPS),
        "age": _banded(rows["age"], _AGE_BANDS),
        "site": _commonest(rows["site"], _MOST_GROUPS),
        "lesion_count": _banded(rows["count"], _COUNT_BANDS),
    }


def of_words(words: pd.Series) -> pd.Series:
    return _commonest(words, _MOST_OWN_GROUPS)


def of_numbers(values: pd.Series) -> pd.Series:
    """A group for each of a few grades, and else bands that are cut at the quartiles."""
    distinct = np.unique(values.dropna())
    if not len(distinct):
        return _banded(values, {"any": -np.inf})
    if len(distinct) <= _MOST_GRADES:
        return _banded(values, {_plain(value): value for value in distinct})
    cuts = _cuts(values.dropna().to_numpy())
    bands = {f"under {_plain(cuts[0])}": -np.inf}
    bands |= {f"{_plain(low)} to under {_plain(high)}": low for low, high in pairwise(cuts)}
    return _banded(values, bands | {f"{_plain(cuts[-1])} and over": cuts[-1]})


def _cuts(values: np.ndarray) -> list[float]:
    """The quartiles, with as few digits as leave about as many values below each."""
    above_lowest = values[values > values.min()].min()  # Where most values are 0, so are the quartiles.
    cuts = set()
    for quartile in np.maximum(np.quantile(values, [0.25, 0.5, 0.75], method="higher"), above_lowest):
        for digits in range(2, 18):
            cut = float(f"{quartile:.{digits}g}")
            if cut > values.min() and abs((values < cut).mean() - (values < quartile).mean()) < 0.02:
                break
        cuts.add(cut)
    return sorted(cuts)


def _plain(number: float) -> str:
    return np.format_float_positional(number, trim="-")


def _banded(column: pd.Series, bands: Mapping[str, float]) -> pd.Series:
    banded = pd.cut(column, [*bands.values(), np.inf], right=False, labels=list(bands))
    return banded.cat.add_categories(UNKNOWN).fillna(UNKNOWN)


def _commonest(column: pd.Series, most: int) -> pd.Series:
    """Keep the commonest values, so that a column of free text does not make an endless table."""
    known = column.notna() & (column != "")
    # Sorting by value first keeps the rows' order from deciding among values that are equally common.
    common = column[known].value_counts().sort_index().nlargest(most).index
    groups = column.where(column.isin(common), _OTHER).where(known, UNKNOWN)
    order = [*sorted(set(common) - {_OTHER, UNKNOWN}), _OTHER, UNKNOWN]
    return groups.astype(pd.CategoricalDtype(order, ordered=True))


def breakdown(
    rows: pd.DataFrame,
    groupings: Groupings,
    scores: Mapping[str, np.ndarray],
    decisions: Decisions,
    resamples: int,
    seed: int,
) -> dict[str, Any]:
    """By column and subgroup, the figures of the `model` among `scores`, and its gain over `no_context`.

    No threshold or calibration is fitted to a subgroup: `decisions` are those that were made for all.
    """
    rarer_patients = intervals.patients_of_rarer_class(
        intervals.patient_numbers(rows), rows["label"].to_numpy() == 1
    )

    def measure(chosen: np.ndarray) -> dict[str, Any]:
        own = rows[chosen]
        control = scores["no_context"][:, chosen] if "no_context" in scores else None
        found = with_intervals(own, resamples, seed, scores["model"][:, chosen], control)
        if decisions.flagged is not None:
            found |= risk.calls(own, decisions.flagged[:, chosen], resamples, seed, rarer_patients)
        if decisions.risks is not None:
            risks = decisions.risks[:, chosen]
            found["mean_risk"] = float(risks.mean())
            found |= calibration.slope_and_intercept(own, risks, resamples, seed)
        found["note"] = "" if found["auc_ci"] else f"Too small for an interval of AUC: {WHY_NO_INTERVAL}."
        return found

    found = {}
    for name, groups in groupings.items():
        present = groups.cat.remove_unused_categories().cat.categories
        found[name] = {str(value): measure((groups == value).to_numpy()) for value in present}
    return found
