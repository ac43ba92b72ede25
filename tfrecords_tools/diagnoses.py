"""The known diagnoses, and which of them a table's word names. docs/inputs.md shows the table."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ciffnet_support.errors import InputError, listing


class Diagnosis(NamedTuple):
    """A class of lesions. `melanoma` and `malignant` are None where the class does not settle them."""

    code: str
    melanoma: bool | None
    malignant: bool | None
    terms: str
    borderline: bool = False  # Data sets differ on its malignancy, so any other column overrules it.


KNOWN = (
    Diagnosis(
        "MEL", True, True,
        "melanoma, melanoma in situ, invasive melanoma, lentigo maligna, MM, MIS, SSM, SSMM, NM, LM, LMM, "
        "ALM, malignant melanocytic proliferation",
    ),
    Diagnosis("BCC", False, True, "basal cell carcinoma, basalioma, rodent ulcer, nBCC, sBCC"),
    Diagnosis(
        "SCC", False, True,
        "squamous cell carcinoma, intraepithelial carcinoma, intraepidermal carcinoma, Bowen, SCCKA, cSCC, "
        "SCCIS, IEC, BOD",
    ),
    Diagnosis(
        "MAL_OTH", False, True,
        "carcinoma, adenocarcinoma, porocarcinoma, sarcoma, angiosarcoma, dermatofibrosarcoma, "
        "leiomyosarcoma, lymphoma, mycosis fungoides, Merkel cell, Paget, atypical fibroxanthoma, NMSC, MCC, "
        "DFSP, AFX, malignant epidermal, malignant adnexal, malignant soft tissue, "
        "lymphocytic proliferation, at least one malignant proliferation, "
        "metastasis of internal solid cancer non hematological, leukemia, "
        "blastic plasmacytoid dendritic cell neoplasm",
    ),
    Diagnosis(
        "AKIEC", False, True,
        "actinic keratosis and intraepithelial carcinoma, actinic keratosis intraepithelial carcinoma",
        borderline=True,
    ),
    Diagnosis("KA", False, True, "keratoacanthoma", borderline=True),
    Diagnosis(
        "AK", False, False, "actinic keratosis, solar keratosis, actinic cheilitis, ACK", borderline=True
    ),
    Diagnosis(
        "INDET", False, False,
        "indeterminate, atypical melanocytic, atypical intraepithelial melanocytic, atypical Spitz tumor, "
        "melanocytic tumor of uncertain malignant potential, AIMP, MELTUMP, SAMPUS",
        borderline=True,
    ),
    Diagnosis(
        "NV", False, False,
        "nevus, common nevus, atypical nevus, dysplastic nevus, melanocytic nevus, mole, Spitz, "
        "benign melanocytic, NEV, DN, IDN",
    ),
    Diagnosis(
        "BKL", False, False,
        "benign keratosis, seborrheic keratosis, lichenoid keratosis, lichen planus like keratosis, lentigo, "
        "seb k, SK, SEK, SebK, LPLK",
    ),
    Diagnosis("DF", False, False, "dermatofibroma, histiocytoma"),
    Diagnosis(
        "VASC", False, False,
        "vascular lesion, angioma, hemangioma, lymphangioma, angiokeratoma, pyogenic granuloma, hemorrhage, "
        "hematoma, venous lake, telangiectasia",
    ),
    Diagnosis(
        "INF", False, False,
        "inflammatory, dermatitis, eczema, psoriasis, folliculitis, molluscum, verruca, wart",
    ),
    Diagnosis(
        "BEN_OTH", False, False,
        "benign, non malignant, not malignant, normal, healthy, scar, cyst, acrochordon, skin tag, "
        "fibroepithelial polyp, fibroma, angiofibroma, neurofibroma, fibrous papule, lipoma, acanthoma, "
        "adenoma, hidradenoma, poroma, trichoepithelioma, porokeratosis, sebaceous hyperplasia, melanosis, "
        "melanotic macule, cafe au lait, ephelis, freckle, tattoo, "
        "flat melanotic pigmentation not melanocytic nevus",
    ),
    Diagnosis(
        "NOT_MEL", False, None,
        "non melanoma, nonmelanoma, not melanoma, no melanoma, non mel, nonmel, other, miscellaneous, misc, "
        "keratosis, adnexal tumor",
    ),
    Diagnosis("CANCER", None, True, "malignant, malignancy"),
)  # fmt: skip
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
# A text with one of these is in doubt, is negated, or tells of something other than this lesion.
_DOUBT = re.compile(
    r"\?|\b(no|non|not|without|negative|neg|free|exclu\w*|ruled?|r o|ro|vs|versus|ddx|differential|susp\w*|"
    r"possibl\w*|probabl\w*|likely|unlikely|query|uncertain|cannot|maybe|favou?r\w*|mimic\w*|simulat\w*|"
    r"history|hx|h o|previous\w*|prior|family|risk|pre|pseudo)\b|"
    r"melanom|malign|cancer|[ck]ar[cz]ino|sar[ck]om"
)
# Only these may stand beside a word for melanoma in its clause. Any other could be a negation.
_QUALIFIERS = re.compile(
    r"in|situ|insitu|invasive|microinvasive|superficial|spreading|nodular|acral|lentiginous|desmoplastic|"
    r"amelanotic|hypomelanotic|nevoid|naevoid|spitzoid|mucosal|subungual|cutaneous|primary|recurrent|"
    r"thick|early|metastatic|metastas[ie]s|ulcerated|pigmented|nos|type|unspecified|unclassified|breslow|"
    r"clark|level|stage|millimetres|of|the|on|skin|left|right|upper|lower|back|trunk|chest|face|scalp|neck|"
    r"thin|arm|leg|foot|p?t?(\d+|is|i+|i?v)[a-d]?"
)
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


_TERMS = {word_key(term): one for one in KNOWN for term in [one.code, *one.terms.split(", ")]}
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
    """The diagnosis in a phrase such as `nodular BCC`, unless the other words put it in doubt."""
    text = _HYPHEN_AS_SPACE.sub(" ", text)
    key = word_key(text)
    if BY_CODE["MEL"] in _terms(key):
        key = _ON_A_NEVUS.sub("", key)
        if any(map(_doubts_melanoma, re.split(r"[,;(]", text))):
            return None
    found = sorted(_terms(key), key=KNOWN.index)
    melanoma = {one.melanoma for one in found} - {None}
    malignant = {one.malignant for one in found} - {None}
    if not found or len(melanoma) > 1 or _DOUBT.search(_TERM.sub("", key)):
        return None
    if len(malignant) > 1:
        # `BCC or nevus` is no melanoma either way, but `malignant blue nevus` is one.
        return None if BY_CODE["CANCER"] in found else BY_CODE["NOT_MEL"]
    if {one.code for one in found} == {"NOT_MEL", "CANCER"}:
        return BY_CODE["MAL_OTH"]
    return found[0]


def _doubts_melanoma(clause: str) -> bool:
    """Whether a clause has a word for melanoma beside any word that is not known to be harmless."""
    key = word_key(clause)
    other_words = _TERM.sub("", _ON_A_NEVUS.sub("", key)).split()
    return BY_CODE["MEL"] in _terms(key) and not all(map(_QUALIFIERS.fullmatch, other_words))


def _terms(key: str) -> set[Diagnosis]:
    return {_TERMS[term] for term in _TERM.findall(key)}
