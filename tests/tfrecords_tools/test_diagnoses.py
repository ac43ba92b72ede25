from pathlib import Path

import pytest

from tfrecords_tools.labels.diagnoses import KNOWN, Vocabulary

WORDS = {
    "MEL": "SSM|MM|mis|Malignant Melanoma|melanomas|lentigo maligna melanoma|melanoma (0.76 to 1.5 mm)|"
    "Melanoma, NOS|melanoma_in_situ|SSM 0.8mm|Melanoma Invasive, Associated with a nevus|melanoma metastasis|"
    "melanoma arising in a naevus|Malignant melanocytic proliferations (Melanoma)|nodular melanoma, pT2a|"
    "Malignant::Malignant melanocytic proliferations (Melanoma)::Melanoma Invasive|"
    "Hutchinson's melanotic freckle|3-melanoma",
    "BCC": "bcc|Basal-cell carcinoma|nodular BCC|BCC 5 mm",
    "SCC": "SCCKA|Bowen's disease|Bowens|Squamous cell carcinoma in situ",
    "MAL_OTH": "MAL_OTH|Merkel cell carcinoma|Kaposi sarcoma|non-melanoma skin cancer|other malignant|"
    "Malignant adnexal epithelial proliferations - Follicular",
    "AKIEC": "akiec|Actinic keratoses and intraepithelial carcinoma",
    "AK": "ACK|Solar or actinic keratosis",
    "INDET": "AIMP|atypical melanocytic proliferation|Melanocytic tumour of uncertain malignant potential",
    "NV": "NEV|Naevus|melanocytic nevi|reed or spitz nevus|clark nevus|benign mole|nevus 6 mm|nevus 6mm|"
    "Nevus, Atypical, Dysplastic, or Clark|Nevus, NOS, Compound|1-nevus, clear margins",
    "BKL": "SEK|seborrhoeic keratosis|lentigo NOS|Benign keratosis-like lesions|Lichen planus like keratosis",
    "VASC": "vascular lesions|haemangioma",
    "BEN_OTH": "Benign|non-malignant|cafe-au-lait macule|melanosis|Benign::Exogenous::Something new|"
    "Benign soft tissue proliferations - Vascular|Collision - Only benign proliferations",
    "NOT_MEL": "non_melanoma|NonMelanoma|not melanoma|No Melanoma|other|miscellaneous|BCC or nevus",
    "CANCER": "Malignant",
    None: "Melanom|melanoma?|?melanoma|r/o melanoma|melanoma vs nevus|melanoma or nevus|nevus, melanoma|"
    "no evidence of melanoma|kein melanoma|melanoma, ruled out|melanoma-|suspected BCC|history of melanoma|"
    "malignant blue nevus|Melanom in Naevus|not benign|not a nevus|pre-malignant|pseudomelanoma|"
    "melanoma: no|benign juvenile melanoma|5 mm|2|xyz|lentigo malgina|mélanome sur naevus|"
    "nevus, Breslow 1.2 mm|invasive lentigo|lentigo in situ|nevus with focal transformation|mole - bösartig|"
    "scar after melanoma|BCC next to tumour|nevus?|nevus-|spitz tumor|nevus, level IV",
}


@pytest.mark.parametrize("code", WORDS)
def test_words(code):
    found = {word: Vocabulary().identify(word) for word in WORDS[code].split("|")}
    assert {word: one and one.code for word, one in found.items()} == dict.fromkeys(found, code)


def test_every_listed_word_names_its_own_class():
    for one in KNOWN:
        assert {Vocabulary().identify(word) for word in [one.code, *one.words]} == {one}


def test_the_docs_show_the_table():
    page = (Path(__file__).parents[2] / "docs/inputs.md").read_text(encoding="utf-8")
    section = page.split("### Known diagnoses")[1].split("\n#")[0]
    says = {True: "yes", False: "no", None: "not said"}
    assert [line.rsplit("|", 2)[0] for line in section.splitlines() if line.startswith("| `")] == [
        f"| `{one.code}` | {says[one.melanoma]} | {says[one.malignant]}{'*' * one.borderline} "
        for one in KNOWN
    ]
