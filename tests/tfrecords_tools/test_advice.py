"""Each flag that a message offers is added to the command, which must then give the right labels."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from tfrecords_tools import command
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.records import Records
from tfrecords_tools.tables.table import read_table

CASES = Path(__file__).parents[1] / "cases"
DDI = pd.read_csv(CASES / "tables/disease-and-malignant.csv")
RIGHT = {"melanoma": [0, 4, 7, 10], "malignant": [0, 2, 4, 5, 7, 8, 10]}
IS_MELANOMA = DDI.index.isin(RIGHT["melanoma"]).astype(int)
NAMES = DDI[["photo_file"]].set_axis(["image"], axis=1)
ONE_HOT = {"MEL": IS_MELANOMA, "BCC": DDI["malignant"] - IS_MELANOMA, "NV": 1 - DDI["malignant"]}


def positives(path, positive="melanoma", **columns):
    rows = read_table(path, positive, columns).rows
    return rows.index[rows["target"] == 1].tolist()


def saved(folder, **columns):
    NAMES.assign(**columns).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def cures(message, positive, columns, confirmed):
    """The arguments that result from following each cure of a message."""
    for flag in re.findall(r"--column ('[^']+'|[^\s,.]+)", message.partition(": ")[2]):
        role, _, name = shlex.split(flag)[0].partition("=")
        if not name:  # The cure is to leave the flag out.
            yield positive, {key: value for key, value in columns.items() if key != role}
        elif (role, name) == ("diagnosis", "NAME") and confirmed:  # Only the user knows which column that is.
            yield positive, columns | {role: confirmed}
        elif name != "NAME":
            yield positive, columns | {role: name}
    for other in re.findall(r"use --positive (\w+)", message, re.IGNORECASE):
        yield other, columns


@pytest.mark.parametrize(
    ("table", "positive", "columns"),
    [
        ({"malignant": DDI["malignant"], "Final Path": DDI["disease"]}, "melanoma", {}),
        ({"malignant": DDI["malignant"], "disease": DDI["disease"]}, "melanoma", {"target": "malignant"}),
        ({"Target": DDI["malignant"], "disease": DDI["disease"]}, "melanoma", {}),
        ({"sick": DDI["malignant"], "Dx": DDI["disease"]}, "melanoma", {"target": "sick"}),
        ({"sick": DDI["malignant"], **ONE_HOT}, "melanoma", {"target": "sick"}),
        ({"target": IS_MELANOMA, "disease": DDI["disease"]}, "malignant", {}),
        ({"Melanoma": IS_MELANOMA, "disease": DDI["disease"]}, "malignant", {}),
        ({"sick": IS_MELANOMA, "dx": DDI["disease"]}, "malignant", {"target": "sick"}),
    ],
)
def test_every_cure_gives_the_right_labels(tmp_path, table, positive, columns):
    path = saved(tmp_path, **table)
    with pytest.raises(InputError) as refusal:
        positives(path, positive, **columns)
    offered = list(cures(str(refusal.value), positive, columns, confirmed=list(table)[-1]))
    assert {question for question, _ in offered} == set(RIGHT)
    for question, named in offered:
        assert positives(path, question, **named) == RIGHT[question]


def test_the_case_of_a_disease_beside_a_verdict():
    path = CASES / "tables/disease-and-malignant.csv"
    for columns in {}, {"target": "malignant"}:
        with pytest.raises(InputError, match="disease.*--column diagnosis=NAME"):
            positives(path, image_name="photo_file", **columns)
        assert positives(path, image_name="photo_file", diagnosis="disease", **columns) == RIGHT["melanoma"]


def test_a_dispute_leaves_the_choice_of_a_column_to_the_user(tmp_path, capsys):
    path = saved(tmp_path, Malignant=DDI["malignant"] & (DDI.index != 0), Dx=DDI["disease"])
    with pytest.raises(InputError, match="Column Dx names a cancer where Malignant says benign") as refusal:
        positives(path)
    assert re.findall(r"--column (\w+=\w+)", str(refusal.value)) == ["target=NAME"]
    assert positives(path, target="Dx") == RIGHT["melanoma"]


def test_a_chosen_verdict_is_never_silent_against_its_heading_or_another_column(tmp_path, capsys):
    assert positives(saved(tmp_path, Cancer=DDI["malignant"]), target="cancer") == RIGHT["malignant"]
    assert "Cancer says 'malignant or not', but is read as" in capsys.readouterr().err
    assert positives(saved(tmp_path, sick=DDI["malignant"], MEL=IS_MELANOMA), target="sick")
    assert "gives 7 positives. Column MEL says otherwise for 3 rows" in capsys.readouterr().err


def test_a_table_without_labels_names_its_diagnoses(tmp_path):
    [remark] = read_table(path := saved(tmp_path, Histology=DDI["disease"])).remarks
    assert "Histology" in remark and "--column diagnosis=NAME" in remark
    assert positives(path, diagnosis="Histology") == RIGHT["melanoma"]


def test_no_advice_chooses_between_an_impression_and_the_pathology(tmp_path, capsys):
    path = CASES / "tables/impression-and-pathology.csv"
    printed = summary(path, tmp_path / "out", capsys)
    assert "first_impression, pathology" in printed
    assert not re.search(r"(=|--keep )(first_impression|pathology)", printed)
    labels = read_table(path, columns={"diagnosis": "pathology"}).rows["target"]
    assert labels.tolist() == [1, 0, -1] * 4


def test_a_benign_word_does_not_decide_a_phrase_with_unknown_words():
    path = CASES / "tables/words-inside-phrases.csv"
    with pytest.raises(InputError, match="(?=.*'mélanome sur naevus')(?=.*'lentigo malgina')"):
        positives(path)
    rows = read_table(path, diagnoses={"mélanome sur naevus": "MEL", "lentigo malgina": "MEL"}).rows
    assert rows.index[rows["target"] == 1].tolist() == [0, 3, 6, 9]


def test_class_numbers_yield_to_the_diagnoses(capsys):
    assert positives(CASES / "tables/class-numbers.csv") == RIGHT["melanoma"]
    assert "Column target numbers the classes of column diagnosis" in capsys.readouterr().err


def test_a_stray_number_is_no_numbering_of_classes(read):
    with pytest.raises(InputError, match="c has '2'"):
        read("image,dx,target\na,mel,1\nb,nv,0\nc,nv,2")


def test_a_dispute_that_changes_no_label_is_a_note(tmp_path, capsys):
    path = saved(tmp_path, malignant=DDI["malignant"] | (DDI.index == 1), disease=DDI["disease"])
    assert positives(path, diagnosis="disease") == RIGHT["melanoma"]
    assert "img01.jpg. That changes no label" in capsys.readouterr().err
    with pytest.raises(InputError, match="The labels disagree.*img01.jpg"):
        positives(path, "malignant", diagnosis="disease")


def summary(path, out, capsys, **flags):
    command.prepare(out, [path], CASES / "images", size=16, folds=2, **flags)
    return capsys.readouterr().out


def test_the_summary_counts_the_cancers_that_are_no_melanomas(tmp_path, capsys):
    path = saved(tmp_path, target=DDI["malignant"].astype(int), iddx_3=DDI["disease"])
    printed = summary(path, tmp_path / "out", capsys)
    assert "target is positive for 3 rows with no melanoma (BCC 2, SCC 1)" in printed
    assert "--positive malignant" in printed and positives(path, "malignant") == RIGHT["malignant"]


def test_the_summary_counts_types_of_image_and_one_can_be_kept(tmp_path, capsys):
    path = saved(tmp_path, target=IS_MELANOMA, Image_Type=["clinical: close-up", "dermoscopic"] * 6)
    printed = summary(path, tmp_path / "both", capsys)
    assert "clinical: close-up (6), dermoscopic (6)" in printed and "--image-type dermoscopic" in printed
    printed = summary(path, tmp_path / "one", capsys, image_type="dermoscopic")
    assert "2 types" not in printed and "no row names" not in printed
    assert Records(tmp_path / "one").rows["image_name"].tolist() == NAMES["image"][1::2].tolist()
    with pytest.raises(InputError, match="the types are 'clinical: close-up', 'dermoscopic'"):
        summary(path, tmp_path / "none", capsys, image_type="tile")


def test_the_manifest_has_the_headings_as_typed(tmp_path, capsys):
    path = saved(tmp_path, **{"Target": IS_MELANOMA, "Age (y)": 600, "GENDER": "m", "site": ""})
    printed = summary(path, tmp_path / "out", capsys, column=["age=age (Y)"])
    assert Records(tmp_path / "out").manifest.headings == {"age": "Age (y)", "sex": "GENDER"}
    assert "from column Target." in printed and "column Age (y) has ages of 600 to 600" in printed


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("image,patient\na,P1\nb,p1\nc,7\nd,7.0\ne,007", ": 007 and 7 and 7.0, P1 and p1."),
        ("image,lesion_id,target\na,L1,1\nb,L1,0", "both positive and negative images: L1."),
    ],
)
def test_oddities_are_remarked_on(read, text, remark):
    [found] = read(text).remarks
    assert remark in found


@pytest.mark.parametrize(
    ("texts", "columns", "message"),
    [
        (["Image,Age Approx\nA,old"], {}, "Column Age Approx needs numbers, but A has"),
        (["Image,TARGET\nA,2"], {}, "Column TARGET needs 0 or 1"),
        (["Image,Sex\nA,m", "image,SEX\na,f"], {}, "on Sex for A"),
        (
            ["Image,Who\nA,p"],
            {"patient_id": "Subject ID"},
            "patient_id=Subject ID: no such column among Image, Who",
        ),
        (["Image,Who\nA,1"], {"patient_id": "Who", "target": "Who"}, "Who as both patient_id and target"),
    ],
)
def test_errors_spell_names_as_typed(read, texts, columns, message):
    with pytest.raises(InputError, match=message):
        read(*texts, columns=columns)


@pytest.mark.parametrize(("negative", "positive"), [("-1", "1"), ("1", "2")])
def test_other_codes_can_be_mapped_but_not_by_halves(read, negative, positive):
    text = f"image,target\na,{positive}\nb,{negative}"
    with pytest.raises(InputError, match="--diagnosis WORD=KNOWN"):
        read(text)
    with pytest.raises(InputError, match=f"--diagnosis {positive}=KNOWN"):
        read(text, diagnoses={negative: "benign"})
    assert read(text, diagnoses={negative: "benign", positive: "MEL"}).rows["target"].tolist() == [1, 0]


def test_a_column_that_marks_negatives_is_no_target(read):
    with pytest.raises(InputError, match="Is Benign marks negatives"):
        read("image,Is Benign\na,0\nb,1", columns={"target": "is_benign"})
    assert read("image,benign\na,malignant", columns={"target": "benign"}).rows["target"].tolist() == [1]
