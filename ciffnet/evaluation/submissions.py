"""The test side of a blend: pairs submissions with models, and checks their scores and the metadata."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.data.profile import Profile
from ciffnet.evaluation.model_scores import ModelScores, names_of, require_different
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.labels import leaks
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.names import image_key, pair_names
from tfrecords_tools.tables import metadata
from tfrecords_tools.tables.files import TableSource

# A word ends where letters follow digits or a capital follows a small letter, so `b3Test` has `b3`.
_WORD = re.compile(r"(?:[A-Z]+[^\W\d_A-Z]*|[^\W\d_A-Z]+)\d*|\d+")
# The frames or arrays in a list get these names, whose numbers are only places in the list.
_UNNAMED = re.compile(r"(predictions|submission) \d+")
_FEWEST_IMAGES = 30  # With fewer, ranks within the test set say little.
_CLEAR_CORRELATION = 0.2
_BLANKS = {"age": np.nan, "sex": "", "site": ""}


class Submission(NamedTuple):
    """One model's scores of the test images."""

    model: str
    source: str  # what messages call the submission
    column: str
    by: str  # what paired it with its model: "key", "order" or "run"
    scores: pd.Series  # by image name


def pair_files(models: Sequence[TableSource], files: Sequence[TableSource]) -> tuple[list[TableSource], str]:
    """Pair each file of out-of-fold scores with its submission: by key in two dicts, and else in order.

    Returns:
        The submissions in the order of `models`, and the rule that paired them, "key" or "order".
    """
    require_different([file.path for file in files], "Give each model its own --submission.")
    if models and files and all(one.has_key for one in (*models, *files)):
        by_key, keys = {file.name: file for file in files}, names_of(models)
        if set(by_key) != set(keys):
            raise InputError(
                f"`submission` has the keys {list(by_key)}, and `predictions` has {keys}. Give both the same "
                "keys."
            )
        return [by_key[key] for key in keys], "key"
    if len(files) != len(models):
        raise InputError(
            f"Give one --submission for each --predictions: there are {len(files)} for {len(models)}."
        )
    _refuse_contradicting_names(models, files)
    return list(files), "order"


def called(file: TableSource, files: Sequence[TableSource]) -> str:
    """What messages call one of the submissions."""
    if file.has_key:
        return f"submission[{file.name!r}]"
    return file.file_name if [one.name for one in files].count(file.name) == 1 else str(file)


def _refuse_contradicting_names(models: Sequence[TableSource], files: Sequence[TableSource]) -> None:
    """Refuse a submission whose name or path has the words of another model than its own."""
    model_names, file_names = names_of(models), names_of(files)
    for texts in (model_names, file_names), (map(str, models), map(str, files)):
        of_models, of_files = map(_distinctive_words, texts)
        shared = set().union(*of_models) & set().union(*of_files)
        expected = [[word for word in words if word in shared] for words in of_models]
        for index, words in enumerate(of_files):
            found = [word for word in words if word in shared]
            if found and found != expected[index] and found in expected:
                raise InputError(
                    f"--submission {file_names[index]} is named like {model_names[expected.index(found)]}, "
                    f"but is given in the place of {model_names[index]}'s. Give the submissions in the "
                    "order of --predictions, or rename them if that order is right."
                )


def _distinctive_words(names: Iterable[str]) -> list[list[str]]:
    """The words of each name, without those that all the names have, such as `oof`."""
    texts = ["" if _UNNAMED.fullmatch(name) else name for name in names]
    words = [[word.lower() for word in _WORD.findall(text)] for text in texts]
    return [[word for word in own if len({one.count(word) for one in words}) > 1] for own in words]


def side_by_side(submissions: Sequence[Submission], models: ModelScores) -> pd.DataFrame:
    """Give each model a column, with the images named and ordered as in the first submission."""
    first, by_model = submissions[0], {}
    names = first.scores.index
    for one in submissions:
        indices = pair_names(names.tolist(), one.scores.index.tolist(), one.source)
        found = [index for index in indices if index is not None]
        if odd := [*names[pd.isna(indices)], *one.scores.index.delete(found)]:
            raise InputError(
                f"The test scores of {first.source} and {one.source} differ in these images: {listing(odd)}. "
                "Every model must score the same test images."
            )
        by_model[one.model] = one.scores.to_numpy()[found]
    frame = pd.DataFrame(by_model, names)
    _require_own_scores(submissions, frame, models)
    return frame


def _require_own_scores(submissions: Sequence[Submission], scores: pd.DataFrame, models: ModelScores) -> None:
    for one in submissions:
        if one.scores.nunique() == 1:
            raise InputError(
                f"Column {one.column} of {one.source} is {one.scores.iloc[0]:g} for every image, so it ranks "
                f"none. Give the scores of {one.model} for the whole test set."
            )
    for one, other in combinations(submissions, 2):
        are_copies = scores[one.model].equals(scores[other.model])
        if are_copies and not models.rank_alike(one.model, other.model):
            raise InputError(
                f"{one.source} and {other.source} hold the same scores, though {one.model} and "
                f"{other.model} differ. Give each model its own test scores."
            )


def check_test_scores(
    submissions: Sequence[Submission], scores: pd.DataFrame, models: ModelScores
) -> list[str]:
    """Return warnings about the submissions. `scores` is what `side_by_side` made of them."""
    warnings, names = [], scores.index
    if len(names) < _FEWEST_IMAGES:
        warnings.append(
            f"the submissions have only {counted(len(names), 'image')}. Scores are ranked within the test "
            "set, so these can be compared only with each other. Blend the whole test set at once."
        )
    labelled = names[names.map(image_key).isin(models.rows["image_name"].map(image_key))]
    if len(labelled):
        warnings.append(
            f"{len(labelled):,} of {counted(len(names), 'image')} in {submissions[0].source} are named as "
            f"images that the blend is fitted on: {listing(sorted(labelled), 3)}. Give test scores as "
            "--submission."
        )
    if len(names) >= _FEWEST_IMAGES and (pairs := _uncorrelated_pairs(submissions, models.scores, scores)):
        warnings.append(
            f"the ranks of some submissions do not correlate as their models' do: {listing(pairs, 3, '; ')}. "
            "Check that each scores the positive class, and that its scores stand beside the right names."
        )
    return warnings


def _uncorrelated_pairs(
    submissions: Sequence[Submission], out_of_fold: pd.DataFrame, test: pd.DataFrame
) -> list[str]:
    """Models that agree out of fold must agree on the test set, unless a file is reversed or shuffled."""
    before, after = out_of_fold.rank().corr(), test.rank().corr()
    by_chance = 3 / np.sqrt(min(len(out_of_fold), len(test)))
    pairs = []
    for one, other in combinations(submissions, 2):
        was, now = before.loc[one.model, other.model], after.loc[one.model, other.model]
        if was > _CLEAR_CORRELATION and now + by_chance < was / 2:
            pairs.append(f"{one.source} and {other.source} by {now:+.2f}, and their models by {was:+.2f}")
    return pairs


def check_training_metadata(rows: pd.DataFrame, headings: Mapping[str, str]) -> list[str]:
    """Return warnings about the metadata that a blend learns from. Refuse a column that leaks the labels."""
    if not _filled_columns(rows):
        return []
    where = "the labelled images"
    leaking, suspects = leaks.examine_metadata(rows, rows["label"], headings)
    if leaking:
        raise InputError(
            f"In {where}, column {listing(leaking)} gives the labels away, by its "
            "values or by its blanks. Remove that column, or give --no-metadata."
        )
    return metadata.oddities(rows, where, headings) + [
        f"in {where}, column {name} alone has an AUC of {auc:.3f}. If it was filled in with knowledge "
        "of the labels, give --no-metadata."
        for name, auc in suspects
    ]


def check_test_metadata(
    training: pd.DataFrame, test: pd.DataFrame, where: str, headings: Mapping[str, str]
) -> list[str]:
    """Return warnings about drift in the test images' metadata. Refuse a test set that lacks a column."""
    learnt = _filled_columns(training)
    uses_counts = bool(training["count"].max() > 1)
    lacking = [name for name in learnt if name not in _filled_columns(test)]
    if uses_counts and test["patient_id"].str.startswith(NO_PATIENT).all():
        lacking.append("patient_id")
    if lacking:
        raise InputError(
            f"The test images in {where} have no {listing(lacking)}, which the blend learnt from. Add that "
            "under the labelled table's heading, or give --no-metadata."
        )
    unused = {name: blank for name, blank in _BLANKS.items() if name not in learnt}
    return Profile.of(training).drift(test.assign(**unused), where, True, uses_counts, headings)


def _filled_columns(rows: pd.DataFrame) -> list[str]:
    return [name for name in _BLANKS if (rows[name].notna() & (rows[name] != "")).any()]
