"""The known diagnoses, and which of them a table's word names. `diagnoses.toml` lists them."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tfrecords_tools._support.errors import InputError, listing


class Diagnosis(NamedTuple):
    """A class of lesions. `melanoma` and `malignant` are None where the class does not settle them."""

    code: str
    words: tuple[str, ...]
    melanoma: bool | None = None
    malignant: bool | None = None
    borderline: bool = False  # Data sets differ on its malignancy, so any other column overrules it.


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
KNOWN = tuple(
    Diagnosis(code, tuple(facts.pop("words")), **facts) for code, facts in _LISTED["classes"].items()
)
BY_CODE = {one.code: one for one in KNOWN}
# What a model's head over diagnoses tells apart. A stored run relies on their order.
CLASSES = ("MEL", "NV", "BCC", "SCC", "AKIEC", "BKL", "DF", "VASC", "OTHER")

_TOP_LEVELS = ("benign", "indeterminate", "malignant")  # of the ISIC Archive's tree of diagnoses
_RESPELLINGS = {
    r"\b(naev|n[aä]?v)(us|i)\b|\bnevi\b": "nevus",
    r"keratoses": "keratosis",
    r"seborrh?o?eic": "seborrheic",
    r"haem": "hem",
    r"tumour": "tumor",
    r"^\s*-(?=\d)": "minus ",  # As a code for a class, -1 is not 1.
    r"café": "cafe",
    r"leukaem": "leukem",
    r"['’]s\b|not otherwise specified": "",
    r"(?<=\d)\s*mm\b": " millimetres",  # After a number, MM is a thickness and no melanoma.
}
_OF_CANCERS = re.compile("|".join(_LISTED["descriptions"].pop("of_cancers")))
_DESCRIPTIONS = re.compile("|".join(word for words in _LISTED["descriptions"].values() for word in words))
# A last hyphen means negative, but that of `nodular-melanoma-(nm)` stands for a space.
_HYPHEN_AS_SPACE = re.compile(r"(?<=\w)-(?=\(\w)")
_ON_A_NEVUS = re.compile(
    r"\b((arising|associated|originating) )?(in|with|from|ex) (an? )?((congenital|blue|dysplastic) )?nevus"
)


def word_key(word: str) -> str:
    """What identifies a word: not its letter case, punctuation, plural or British spelling."""
    word = word.lower()
    for pattern, spelling in _RESPELLINGS.items():
        word = re.sub(pattern, spelling, word)
    word = re.sub(r"(oma|mole|cyst|lesion|proliferation|pigmentation|wart|bowen|paget)s\b", r"\1", word)
    return " ".join(re.findall(r"[^\W_]+|[?+-](?!\s*\w)|\?", word))


_TERMS = {word_key(term): one for one in KNOWN for term in [one.code, *one.words]}
_TERM = re.compile(rf"\b(?:{'|'.join(sorted(_TERMS, key=len, reverse=True))})\b")


class Vocabulary:
    """The known diagnoses, and a user's own words for them as `{word: known diagnosis}`."""

    def __init__(self, own: Mapping[str, str] | None = None) -> None:
        self.own: dict[str, Diagnosis] = {}
        self.typed = list(own or {})
        for word, known in (own or {}).items():
            found = _in_phrase(known)
            if not found or not word_key(word):
                raise InputError(
                    f"--diagnosis {word}={known} needs the table's word, then one of {listing(BY_CODE, 20)}."
                )
            if self.own.setdefault(word_key(word), found) != found:
                raise InputError(f"--diagnosis gives {word!r} two meanings.")

    def exactly(self, word: str) -> Diagnosis | None:
        """The diagnosis that `word` names with nothing added, as a one-hot column's name must."""
        return self.own.get(word_key(word)) or _TERMS.get(word_key(word))

    def identify(self, text: str) -> Diagnosis | None:
        """The diagnosis that a cell names, or None. Of levels such as `Benign::Nevus`, the finest decides."""
        if exact := self.exactly(text):
            return exact
        levels = re.split(":+", text)
        if len(levels) == 1 or word_key(levels[0]) not in _TOP_LEVELS:
            return _in_phrase(text)
        finest_first = [self.exactly(level) or _in_phrase(level) for level in reversed(levels)]
        known = [one for one in finest_first if one]
        return min(known, key=_is_vague, default=None)


def _is_vague(one: Diagnosis) -> bool:
    return one.melanoma is None or one.malignant is None


def _in_phrase(text: str) -> Diagnosis | None:
    """The diagnosis in a phrase such as `nodular BCC`, if all its words are known."""
    key = word_key(_HYPHEN_AS_SPACE.sub(" ", text))
    if BY_CODE["MEL"] in _terms(key):
        key = _ON_A_NEVUS.sub("", key)
    found = sorted(_terms(key), key=KNOWN.index)
    melanoma = {one.melanoma for one in found} - {None}
    malignant = {one.malignant for one in found} - {None}
    others = [word for word in _TERM.sub("", key).split() if not _DESCRIPTIONS.fullmatch(word)]
    if not found or len(melanoma) > 1 or (others and True not in malignant):
        return None
    if not all(map(_OF_CANCERS.fullmatch, others)):
        return None
    if len(malignant) > 1:
        # `BCC or nevus` is no melanoma either way, but `malignant blue nevus` is one.
        return None if BY_CODE["CANCER"] in found else BY_CODE["NOT_MEL"]
    if {one.code for one in found} == {"NOT_MEL", "CANCER"}:
        return BY_CODE["MAL_OTH"]
    return found[0]


def _terms(key: str) -> set[Diagnosis]:
    return {_TERMS[term] for term in _TERM.findall(key)}
