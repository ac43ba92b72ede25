"""Whether each submission's scores look like its member's. Ranks would hide that they do not."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from ciffnet.blending.submissions import Submission
from ciffnet.runs.members import Members
from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools.names import image_key

_FEWEST_IMAGES = 30  # With fewer, neither the ranks nor the spread of the scores say much.
_FAR_APART = 0.5  # A gap beyond chance. Averaging the folds' models alone opens one of up to 0.2.
_BY_CHANCE = 1.95  # Kolmogorov's statistic exceeds this once in a thousand times.
_CLEARLY_CLOSER = 1.2
# Averaging the folds' models moves the low scores more than models differ there, so only the high ones count.
_UPPER_HALF = np.linspace(0.5, 0.99, 50)
_CLEAR_CORRELATION = 0.2


def doubts(submissions: Sequence[Submission], scores: pd.DataFrame, members: Members) -> list[str]:
    """`scores` has the `submissions` side by side."""
    found = list(_about_images(submissions[0], members))
    if len(scores) < _FEWEST_IMAGES:
        return found
    trained = {name: np.sort(own.to_numpy()) for name, own in members.scores.items()}
    tested = {name: np.sort(own.to_numpy()) for name, own in scores.items()}
    for one in submissions:
        if doubt := _unlike(one, trained[one.member], tested[one.member]):
            found.append(doubt)
    found += _about_swaps(submissions, trained, tested)
    found += _about_agreement(submissions, members.scores, scores)
    return found


def _about_images(submission: Submission, members: Members) -> Iterator[str]:
    names = submission.scores.index
    if len(names) < _FEWEST_IMAGES:
        yield (
            f"the submissions have only {counted(len(names), 'image')}. Scores are ranked within the test "
            "set, so these can be compared only with each other. Blend the whole test set at once."
        )
    labelled = names[names.map(image_key).isin(members.rows["image_name"].map(image_key))]
    if len(labelled):
        yield (
            f"{len(labelled):,} of {counted(len(names), 'image')} in {submission.source} are named as images "
            f"that the blend is fitted on: {listing(sorted(labelled), 3)}. Give test scores as --submission."
        )


def _unlike(submission: Submission, trained: np.ndarray, tested: np.ndarray) -> str | None:
    where = f"column {submission.column} of {submission.source}"
    if _scale(tested) != _scale(trained):
        return (
            f"{where} has {_scale(tested)} ({_span(tested)}), and its member {submission.member} has "
            f"{_scale(trained)} ({_span(trained)}). Check that the file is that model's. If so, and a higher "
            "score still means positive, the scale does no harm."
        )
    if _gap_beyond_chance(trained, tested) > _FAR_APART:
        return (
            f"{where} has a median of {np.median(tested):.3g}, and its member {submission.member} of "
            f"{np.median(trained):.3g}. Check that the file is that model's, and that the column scores the "
            "positive class."
        )
    return None


def _about_swaps(
    submissions: Sequence[Submission], trained: Mapping[str, np.ndarray], tested: Mapping[str, np.ndarray]
) -> Iterator[str]:
    files = [one for one in submissions if one.by != "run"]
    for one, other in combinations(files, 2):
        ours, theirs = one.member, other.member
        if _fit_better_swapped((trained[ours], trained[theirs]), (tested[ours], tested[theirs])):
            yield (
                f"the scores of {one.source} are more like those of {theirs} than of {ours}, and those of "
                f"{other.source} the reverse. If they are swapped, name each submission after its member, or "
                "give them in the members' order."
            )


def _fit_better_swapped(
    trained: tuple[np.ndarray, np.ndarray], tested: tuple[np.ndarray, np.ndarray]
) -> bool:
    if _gap_beyond_chance(*trained) <= 0 or _gap_beyond_chance(*tested) <= 0:
        return False  # Scores that are spread alike cannot be told apart.
    if list(map(_scale, trained)) != list(map(_scale, tested[::-1])):
        return False
    as_given = _distance(trained[0], tested[0]) + _distance(trained[1], tested[1])
    swapped = _distance(trained[0], tested[1]) + _distance(trained[1], tested[0])
    return as_given > _CLEARLY_CLOSER * swapped


def _about_agreement(
    submissions: Sequence[Submission], trained: pd.DataFrame, tested: pd.DataFrame
) -> Iterator[str]:
    """Models that agree out of fold must agree on the test set too, whatever the spread of their scores."""
    before, after = trained.rank().corr(), tested.rank().corr()
    by_chance = 3 / np.sqrt(min(len(trained), len(tested)))
    lost = []
    for one, other in combinations(submissions, 2):
        was, now = before.loc[one.member, other.member], after.loc[one.member, other.member]
        if was > _CLEAR_CORRELATION and now + by_chance < was / 2:
            lost.append(f"{one.source} and {other.source} by {now:+.2f}, and their members by {was:+.2f}")
    if lost:
        yield (
            f"the ranks of some submissions do not correlate as their members' do: {listing(lost, 3, '; ')}. "
            "Check that each scores the positive class, and that its scores stand beside the right names."
        )


def _scale(ordered: np.ndarray) -> str:
    if len(np.unique(ordered)) <= 2:
        return "predicted classes"
    if ordered[0] < 0:
        return "logits or other signed scores"
    if ordered[-1] > 1 + 1e-3:  # A sum of classes' rounded probabilities may pass 1.
        return "percentages or other scores above 1"
    return "probabilities"


def _span(ordered: np.ndarray) -> str:
    return f"{ordered[0]:.3g} to {ordered[-1]:.3g}"


def _gap_beyond_chance(one: np.ndarray, other: np.ndarray) -> float:
    """Kolmogorov and Smirnov's gap between two sorted samples, less what chance may give."""
    points = np.concatenate([one, other])
    shares = [np.searchsorted(sample, points, "right") / len(sample) for sample in (one, other)]
    return float(np.abs(shares[0] - shares[1]).max() - _BY_CHANCE * np.sqrt(1 / len(one) + 1 / len(other)))


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.linalg.norm(np.quantile(one, _UPPER_HALF) - np.quantile(other, _UPPER_HALF)))
