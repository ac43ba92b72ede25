"""Which submission is whose: by key, else by the words in the files' names, else in the order given."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from ciffnet.runs.named_files import Files, NamedFile, named
from tfrecords_tools._support.errors import InputError

# A word ends where letters follow digits or a capital follows a small letter, so `b3Test` has `b3`.
_WORD = re.compile(r"(?:[A-Z]+[^\W\d_A-Z]*|[^\W\d_A-Z]+)\d*|\d+")
# A list of frames or arrays is written out under these names, whose numbers are only places in the list.
_UNNAMED = re.compile(r"(predictions|submission) \d+")
_WAYS_TO_NAME: tuple[Callable[[NamedFile], str], ...] = (
    lambda file: file.name,
    lambda file: str(file.path),  # The folders may tell where the files' own names do not.
)


class Pair(NamedTuple):
    submission: NamedFile
    by: str  # "key", "name" or "order"

    @property
    def source(self) -> str:
        """What messages call the submission."""
        name, path = self.submission
        if self.by == "key":
            return f"submission[{name!r}]"
        return path.name if name == path.stem else name


def pair(predictions: Files, submission: Files) -> list[Pair]:
    """A pair for each of the `predictions`, in their order."""
    members, submissions = named(predictions), named(submission)
    if isinstance(predictions, Mapping) and isinstance(submission, Mapping):
        pairs = _by_key(members, submissions)
    elif len(submissions) == len(members):
        pairs = _by_name(members, submissions)
    else:
        raise InputError(
            f"Give one --submission for each --predictions: there are {len(submissions)} for {len(members)}."
        )
    for one, other in combinations(submissions, 2):
        if one.path.resolve() == other.path.resolve():
            raise InputError(f"--submission has {one.path} twice. Give each member its own test scores.")
    return pairs


def _by_key(members: Sequence[NamedFile], submissions: Sequence[NamedFile]) -> list[Pair]:
    by_key = {one.name: one for one in submissions}
    names = [member.name for member in members]
    if set(by_key) != set(names):
        raise InputError(
            f"`submission` has the keys {list(by_key)}, and `predictions` has "
            f"{names}. Give both the same keys."
        )
    return [Pair(by_key[name], "key") for name in names]


def _by_name(members: Sequence[NamedFile], submissions: Sequence[NamedFile]) -> list[Pair]:
    """Names overrule the order only if they tell every pair: `0, 1, 2` beside `1, 2, 3` must not."""
    told = _told_by_names(members, submissions)
    if len(told) == len(members):
        return [Pair(submissions[told[place]], "name") for place in range(len(members))]
    for ours, theirs in told.items():
        if ours != theirs:
            raise InputError(
                f"--submission {submissions[theirs].name} is named like {members[ours].name}, but stands in "
                f"the place of {members[theirs].name}'s. Name every submission after its member, as "
                "b3-test.csv for b3.csv."
            )
    return [Pair(one, "name" if place in told else "order") for place, one in enumerate(submissions)]


def _told_by_names(members: Sequence[NamedFile], submissions: Sequence[NamedFile]) -> dict[int, int]:
    """From the places of members to those of their submissions, as far as the names tell."""
    told: dict[int, int] = {}
    for name_of in _WAYS_TO_NAME:
        names, others = (
            ["" if _UNNAMED.fullmatch(file.name) else name_of(file) for file in files]
            for files in (members, submissions)
        )
        for ours, theirs in _alike(names, others).items():
            if ours not in told and theirs not in told.values():
                told[ours] = theirs
    return told


def _alike(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """The places of names that have the same telling words, which no other name of either list has.

    Words such as `oof` and `test` do not tell, since one list lacks them or all of a list's names have them.
    """
    ours, theirs = _varying_words(names), _varying_words(others)
    shared = set().union(*ours) & set().union(*theirs)
    our_places, their_places = _unique_places(ours, shared), _unique_places(theirs, shared)
    return {place: their_places[words] for words, place in our_places.items() if words in their_places}


def _varying_words(names: Sequence[str]) -> list[list[str]]:
    """Each name's words, without those that all the names have equally often."""
    words = [[word.lower() for word in _WORD.findall(name)] for name in names]
    return [[word for word in own if len({one.count(word) for one in words}) > 1] for own in words]


def _unique_places(names: Sequence[list[str]], telling: set[str]) -> dict[tuple[str, ...], int]:
    """Words keep their order and number, since `m_0_1` is not `m_1_0`.

    A name without any tells only as the plain one among its variants, as `b3` beside `b3_large`.
    """
    reduced = [tuple(word for word in words if word in telling) for words in names]
    counts = Counter(reduced)
    return {
        words: place
        for place, words in enumerate(reduced)
        if counts[words] == 1 and (words or not names[place])
    }
