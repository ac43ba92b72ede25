"""The known diagnoses, and which of them a table's word names. docs/inputs.md shows the table."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tfrecords_tools._support.errors import InputError, listing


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
        "ALM, malignant melanocytic proliferation, Hutchinson melanotic freckle, Hutchinson freckle",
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
        "atypical melanocytic neoplasm, melanocytic tumor of uncertain malignant potential, "
        "AIMP, MELTUMP, SAMPUS",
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
# A phrase counts only if its other words are all among these, since any other could negate the diagnosis,
# doubt it, or name a graver one in another language or spelling.
_DESCRIPTIONS = re.compile(
    # Words that say nothing by themselves, sizes, places on the body, and how a lesion was removed.
    r"a|an|and|or|of|the|on|in|with|nos|type|variant|unspecified|unclassified|like|lesion|proliferation|"
    r"disease|macule|papule|plaque|cell|\d+|millimetres|cm|x|to|"
    r"skin|cutaneous|left|right|upper|lower|back|trunk|torso|chest|abdomen|face|scalp|neck|head|shoulder|arm|"
    r"hand|leg|thigh|foot|ear|nose|cheek|nail|acral|mucosal|subungual|genital|special|site|"
    r"excised|completely|biopsy|confirmed|clear|margins?|recurrent|persistent|"
    # Patterns and subtypes.
    r"pigmented|nodular|superficial|lentiginous|junctional|compound|dermal|intradermal|epidermal|melanocytic|"
    r"congenital|acquired|blue|cellular|halo|clark|reed|spilus|meyerson|miescher|unna|combined|"
    r"deep|penetrating|spindle|balloon|agminated|"
    r"dysplastic|dysplasia|atypical|atypia|mild(ly)?|moderate(ly)?|severe(ly)?|"
    r"solar|actinic|senile|simplex|ink|spot|irritated|inflamed|traumati[sz]ed|clonal|lichenoid|hypertrophic|"
    r"cherry|capillary|hobnail|aneurysmal|epithelioid|sebaceous|epidermoid|pilar|viral|vulgaris|contagiosum|"
    r"large|desmoplastic|sclerosing|ulcerated|common|facial|infantile|keloid|acantholytic|atrophic|inverted|"
    r"arteriovenous|verrucous|infundibular|trichilemmal|keratinous|digital|mucous|patch|anatomic|ota|ito|"
    # The kinds of tissue in the ISIC Archive's tree of diagnoses.
    r"adnexal|epithelial|apocrine|eccrine|follicular|soft|tissue|adipocytic|cartilag[ei]nous|ossifying|fibro|"
    r"histiocytic|muscle|myofibroblastic|myoepithelial|neural|vascular|infectious|diseases|collision|only"
)
# These describe only cancers, so beside a benign word they show that it is not the whole diagnosis.
_OF_CANCERS = re.compile(
    r"situ|insitu|invasive|microinvasive|spreading|amelanotic|hypomelanotic|nevoid|naevoid|spitzoid|"
    r"primary|thick|thin|early|metastatic|metastas[ie]s|breslow|level|stage|p?t?(\d+|is|i+|i?v)[a-d]?|"
    r"infiltrati(ng|ve)|micronodular|morph[eo]+(form|a|ic)|basosquamous|fibroepithelial|keratotic|"
    r"less|more|than|well|poorly|differentiated|"
    r"kaposi|bowenoid|protuberans|extra|mammary|subcutaneous|b|t|nk"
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
