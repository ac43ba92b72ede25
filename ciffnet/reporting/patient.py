"""The page of one patient: all their lesions by risk, what a flag means, and what context changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from ciffnet.evaluation.calibration import Calibration, log_odds
from ciffnet.evaluation.formatting import shown
from ciffnet.evaluation.operating_point import calibration_at, held_out_accuracy
from ciffnet.evaluation.run_scores import Attention
from ciffnet.reporting.gallery import Gallery, Lesion, patient_name
from ciffnet.reporting.pages import write_page
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.errors import counted, listing

if TYPE_CHECKING:
    from ciffnet.inference.ensemble import Ensemble, Scored


_MOST_LESIONS = 1000
_MOST_HEAT_MAPS = 50
_MOST_CHANGES = 3
_SIBLINGS_OF_A_CHANGE = 4
_NOTABLE_ODDS_RATIO = 1.25  # Context counts as having changed a risk from this factor on its odds.
_NOUNS = {"melanoma": "melanoma", "malignant": "malignant lesion"}


class Scoring(NamedTuple):
    """How the lesions were scored."""

    run: Run
    chosen: Mapping[int, int]
    siblings: int  # the most siblings that a lesion was given
    calibration: Calibration | None


class Card(NamedTuple):
    """What the page says of one lesion. Figures are text: risks, or scores where the run gives no risks."""

    lesion: Lesion
    rank: int
    site: str
    figure: str
    score: float
    flagged: bool
    alone: str  # the figure without context, or "" if context did not change it
    change: float  # in its log-odds
    warning: str
    siblings_with_warnings: list[str]


def write_patient_page(
    scoring: Scoring,
    ensemble: "Ensemble",
    found: "Scored",
    warnings: Mapping[int, str],
    heat_maps: bool,
    path: Path,
) -> None:
    """Write the page of `predict --report`.

    Args:
        scoring: The run, models and calibration that scored the lesions.
        ensemble: The loaded models and the records.
        found: The scores of one patient's lesions, with and without context.
        warnings: The image quality warnings, by row in the records.
        heat_maps: Whether to add heat maps.
        path: The file to write.
    """
    gallery, rows = Gallery(ensemble.records), ensemble.records.rows.iloc[found.rows]
    order = np.argsort(-found.mean(), kind="stable")[:_MOST_LESIONS]
    cards = _cards(scoring, gallery, found, warnings, order)
    if heat_maps:
        gallery.add_heat(ensemble.predictor, ensemble.networks, found.rows[order[:_MOST_HEAT_MAPS]])

    changed = [index for index in order if cards[index].alone]
    changes = []
    for index in sorted(changed, key=lambda index: -abs(cards[index].change))[:_MOST_CHANGES]:
        attention = Attention(found.siblings[index], found.attention[index])
        changes.append((cards[index], gallery.siblings(attention)[:_SIBLINGS_OF_A_CHANGE]))
    run, chosen, most_siblings, calibration = scoring
    write_page(
        "patient.html.j2",
        path,
        rows,
        patient=patient_name(rows["patient_id"].iloc[0]),
        facts=_facts(rows),
        lesions=len(rows),
        flagged=int((found.mean() >= calibration.threshold).sum()) if calibration else None,
        flags=calibration and held_out_accuracy(run, chosen, calibration, most_siblings),
        noun=_NOUNS[run.description.records.positive],
        cards=list(cards.values()),
        has_context=bool((found.siblings >= 0).any()),
        changed=len(changed),
        changes=changes,
        has_attention=gallery.has_attention,
        quality_warnings=_quality_warnings(rows, found, warnings),
        thumbnails=gallery.thumbnails,
        heat=gallery.heat,
        calibration=calibration,
        model=f"{run.path.resolve().name}, {describe_choice(chosen)}",
    )


def _cards(
    scoring: Scoring, gallery: Gallery, found: "Scored", warnings: Mapping[int, str], order: np.ndarray
) -> dict[int, Card]:
    """Make a card for each lesion in `order`, by the lesion's index in `found`."""
    run, chosen, _, calibration = scoring
    scores, rows = found.mean(), gallery.records.rows
    figures, alone = scores, found.mean("masked")
    as_text = percent if calibration else shown
    if calibration:
        # Scores without context have a calibration of their own.
        without = calibration_at(run, chosen, calibration.sensitivity, calibration.prevalence, context=0)
        figures, alone = calibration.risk(scores), (without or calibration).risk(alone)
    has_context = np.asarray((found.siblings >= 0).any(axis=1))
    change = np.where(has_context, log_odds(figures) - log_odds(alone), 0)
    ranks = pd.Series(scores).rank(method="min", ascending=False)

    cards = {}
    for index in order:
        row, figure, figure_alone = found.rows[index], as_text(figures[index]), as_text(alone[index])
        is_changed = abs(change[index]) >= np.log(_NOTABLE_ODDS_RATIO) and figure != figure_alone
        siblings = found.siblings[index]
        cards[index] = Card(
            lesion=gallery.lesion(row),
            rank=int(ranks[index]),
            site=rows["site"][row] if rows["site"][found.rows].nunique() > 1 else "",
            figure=figure,
            score=scores[index],
            flagged=bool(calibration and scores[index] >= calibration.threshold),
            alone=figure_alone if is_changed else "",
            change=float(change[index]),
            warning=warnings.get(row, ""),
            siblings_with_warnings=[rows["image_name"][one] for one in siblings if one in warnings],
        )
    return cards


def percent(risk: float) -> str:
    """Format a risk with no more digits than a calibration on a few hundred positives supports."""
    if risk < 0.001:
        return "under 0.1%"
    if risk > 0.99:
        return "over 99%"
    return f"{risk:.1%}" if risk < 0.0995 else f"{risk:.0%}"


def _facts(rows: pd.DataFrame) -> list[str]:
    """The patient's sex and ages, and the site if all lesions share it."""
    ages = sorted(rows["age"].dropna().unique())
    facts = [value for name in ("sex", "site") if rows[name].nunique() == 1 and (value := rows[name].iloc[0])]
    if ages:
        facts.insert(0, f"age {ages[0]:g}" if len(ages) == 1 else f"age {ages[0]:g} to {ages[-1]:g}")
    return facts


def _quality_warnings(
    rows: pd.DataFrame, found: "Scored", warnings: Mapping[int, str]
) -> list[tuple[str, str, str]]:
    """For each image with a warning: its name, the reasons, and the lesions for which it was context."""
    names, entries = rows["image_name"], []
    for row in found.rows:
        if row in warnings:
            served = names[(found.siblings == row).any(axis=1)].tolist()
            context_for = f"{counted(len(served), 'lesion')}: {listing(served, 4)}" if served else ""
            entries.append((names[row], warnings[row], context_for))
    return entries
