"""Made-up rows under the headers of published tables. A `;` stands for a line break."""

import pytest

from tfrecords_tools._support.errors import InputError

MILK_LABELS = (
    "lesion_id,AKIEC,BCC,BEN_OTH,BKL,DF,INF,MAL_OTH,MEL,NV,SCCKA,VASC;IL_0000001,0,0,0,0,0,0,0,1,0,0,0;"
    "IL_0000002,1,0,0,0,0,0,0,0,0,0,0;IL_0000003,0,0,0,0,0,1,0,0,0,0,0"
)
MILK_IMAGES = (
    "lesion_id,image_type,isic_id;IL_0000001,clinical,a;IL_0000001,x,b;IL_0000002,x,c;IL_0000003,x,d"
)
MILK_SUPPLEMENT = (
    "isic_id,diagnosis_full;a,Malignant::Melanoma Invasive;b,Malignant::Melanoma Invasive;"
    "c,Indeterminate::Indeterminate epidermal proliferations::Solar or actinic keratosis;d,Benign::Cysts"
)
# Each has the tables, then the labels or the refusal under --positive melanoma and --positive malignant.
LAYOUTS = {
    "ISIC 2016, training": (["ISIC_0000000,benign;ISIC_0000002,malignant"], "01", "01"),
    "ISIC 2016, test": (["ISIC_0000003,0.0;ISIC_0000013,1.0"], "01", "01"),
    "ISIC 2016, resaved": (["ISIC_0000003,0,;ISIC_0000013,1,"], "01", "01"),
    "ISIC 2017": (
        [
            "image_id,melanoma,seborrheic_keratosis;a,1.0,0.0;b,0.0,1.0;c,0.0,0.0",
            "image_id,age_approximate,sex;a,55,female;b,unknown,unknown;c,30,male",
        ],
        "100",
        "100",
    ),
    "ISIC 2018": (["image,MEL,NV,BCC,AKIEC;a,1,0,0,0;b,0,0,0,1;c,0,1,0,0"], "100", "110"),
    "HAM10000": (["image_id,dx;a,mel;b,akiec;c,nv"], "100", "110"),
    "ISIC 2019": (["image,MEL,AK,SCC,UNK;a,1,0,0,0;b,0,1,0,0;c,0,0,1,0"], "100", "101"),
    "ISIC 2019, outliers": (["image,MEL,NV,UNK,weight;a,1,0,0,1;b,0,0,1,1"], "10", "'UNK' .1 row."),
    "ISIC 2019 on Kaggle": (
        ["image_name,diagnosis,benign_malignant,target;a,MEL,malignant,1;b,BCC,benign,0;c,NV,benign,0"],
        "100",
        "110",
    ),
    "ISIC 2024": (
        ["isic_id,malignant;a,1.0;b,1.0;c,0.0;d,0.0", "isic_id,iddx_1,iddx_3;a,Malignant,Melanoma in situ;"
         "b,Malignant,Basal cell carcinoma;c,Benign,;d,Indeterminate,Atypical melanocytic neoplasm"],
        "1000",
        "1100",
    ),
    "PAD-UFES-20": (["img_id,diagnostic;a.png,MEL;b.png,ACK;c.png,SCC;d.png,SEK"], "1000", "1010"),
    "MILK10k": ([MILK_IMAGES, MILK_LABELS], "1100", "1110"),
    "MILK10k, labels first": ([MILK_LABELS, MILK_IMAGES, MILK_SUPPLEMENT], "1100", "1110"),
    "Derm7pt": (["diagnosis,derm;melanoma (in situ),A/a.jpg;miscellaneous,A/b.jpg"], "10", "'miscellaneous'"),
    "PH2's sheet": (["Image Name,Common Nevus,Atypical Nevus,Melanoma;a,X,,;b,,X,;c,,,X"], "001", "001"),
    "an unknown class": (["image,MEL,NV,XYZ;a,1,0,0;b,0,0,1;c,0,1,0"], "100", "'XYZ'"),
    "history is no class": (["image,target,family_hx_mm,mel_ulcer,scar;a,0,1,1,1;b,1,0,0,0"], "01", "01"),
    "scores are no labels": (["image,target,melanoma,malignant;a,0,0.6,0.7;b,1,0.2,0.3"], "01", "01"),
    "unknown words follow a verdict": (["image,dx,target;a,Melanom,1;b,Muttermal,0"], "10", "10"),
    "unknown words alone": (["image,dx;a,Melanom;b,nevus"], "'Melanom'.*--diagnosis", "'Melanom'"),
    "an unknown cancer": (["image,dx,target;a,BCC,1;b,Basaliom,1"], "'Basaliom'", "11"),
    "an unknown non-melanoma": (["image,dx,target;a,BCC,0;b,Basaliom,0"], "00", "'Basaliom'"),
    "a borderline class follows a verdict": (["image,dx,malignant;a,AK,1;b,akiec,0"], "00", "10"),
    "melanoma alone": (["image,melanoma;a,1;b,0"], "10", "says 'melanoma or not'.*--positive melanoma"),
    "two that may mean either": (["image,target,benign_malignant;a,0,malignant"], "disagree", "disagree"),
    "diagnoses as the target": (["image,target;a,melanoma;b,bcc;c,nevus"], "100", "110"),
    "diagnoses as the label": (["image,label;a,mel;b,nv"], "10", "10"),
    "a vague diagnosis": (["image,diagnosis;a,malignant;b,benign"], "do not say 'melanoma or not'", "10"),
    "a malignant nevus": (["image,dx,target;a,nevus,1;b,BCC,1"], "disagree.*: a", "disagree.*: a"),
    "inconsistent on other cancers": (["image,dx,target;a,BCC,1;b,BCC,0"], "00", "disagree.*: b"),
}  # fmt: skip


def labels(read, texts, **options):
    table = read(*(text.replace(";", "\n") for text in texts), **options)
    return "".join(map(str, table.rows["target"]))


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(read, name):
    texts, *expected = LAYOUTS[name]
    for positive, right in zip(("melanoma", "malignant"), expected, strict=True):
        if right.isdigit():
            assert labels(read, texts, positive=positive) == right
        else:
            with pytest.raises(InputError, match=f"0.csv.*{right}"):
                labels(read, texts, positive=positive)


@pytest.mark.parametrize("positive", ["melanoma", "malignant"])
@pytest.mark.parametrize(
    "other",
    [
        "image,benign_malignant;a,benign;b,benign",
        "image,benign_malignant;a,malignant;b,malignant",
        "image,dx;a,nv;b,nv",
        "image,MEL,NV;a,1,0;b,1,0",
        "image,melanoma;a,1;b,1",
    ],
)
def test_tables_that_disagree_under_other_names_are_refused(read, other, positive):
    with pytest.raises(InputError, match=r"0.csv, .*1.csv: The labels disagree.*: [ab]\."):
        labels(read, ["image,target;a,1;b,0", other], positive=positive)


def test_users_map_their_own_words(read, capsys):
    own = {"Melanom": "MEL", "2": "basal cell carcinoma", "AKIEC": "ak", "unknown": "benign", "typo": "NV"}
    text = "image,histology;a,MELANOM;b,2;c,akiec;d,Unknown"
    options = {"diagnoses": own, "columns": {"diagnosis": "histology"}}
    assert labels(read, [text], **options) == "1000"
    assert "changes nothing for typo," in capsys.readouterr().err
    assert labels(read, [text], positive="malignant", **options) == "1100"
    assert labels(read, ["image,Melanom,NV;a,1,0;b,0,1"], diagnoses=own) == "10"


def test_a_chosen_column_is_taken_at_its_word(read):
    assert labels(read, ["image,dx,malignant;a,BCC,1;b,MEL,0"], columns={"target": "malignant"}) == "10"


def test_a_cancer_with_no_diagnosis_is_not_taken_for_a_melanoma(read):
    with pytest.raises(InputError, match="does not tell melanoma from other cancers for b"):
        labels(read, ["image,target,dx;a,1,BCC;b,1,;c,0,"])
    assert labels(read, ["image,target,dx;a,1,BCC;b,1,MEL;c,0,"]) == "010"
