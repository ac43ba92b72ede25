import csv
import io

import numpy as np
import pandas as pd
import pytest

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.command import parse_columns, parse_diagnoses
from tfrecords_tools.tables.files import TableSource
from tfrecords_tools.tables.joining import read_named
from tfrecords_tools.tables.output import from_csv, to_csv


@pytest.mark.parametrize("seed", range(60))
def test_any_respelling_gives_the_same_rows(read, seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    names, labels = [f"ISIC_{n:07}" for n in range(12)], rng.integers(0, 2, 12).tolist()
    patients = [pick("007", "7", "IP 1", "a,b;c", "é") for _ in names]
    ages = [pick(30, 47.5) for _ in names]
    words = pick(("0", "1"), ("0.0", "1.0"), ("False", "TRUE"), ("benign", "Malignant"))
    case, pad, mark = pick(str.lower, str.upper, str.title), pick("", " "), pick(".", ",")
    rows = [
        [
            case(name).replace("_", pick("_", " "))
            for name in ("image_name", "patient_id", "age_approx", "target")
        ]
    ]
    for name, patient, age, label in zip(names, patients, ages, labels, strict=True):
        rows += [[name, patient, str(age).replace(".", mark), words[label]], *pick([], [], [[""] * 4])]
    order, text = rng.permutation(4), io.StringIO()
    text.write(pick("", "\ufeff") + pick("", "\n", "Lesions of 2020\n\n"))
    style = {"delimiter": pick(",", ";", "\t"), "lineterminator": pick("\n", "\r\n", "\r")}
    csv.writer(text, quoting=pick(csv.QUOTE_ALL, csv.QUOTE_MINIMAL), **style).writerows(
        [pad + row[n] + pad for n in order] for row in rows
    )
    found = read(text.getvalue()).rows[["image_name", "patient_id", "age", "target"]].to_dict("list")
    assert found == {"image_name": names, "patient_id": patients, "age": ages, "target": labels}


@pytest.mark.parametrize(
    ("text", "melanoma", "malignant"),
    [
        ("image,MEL,NV,BCC\na,1.0,0.0,0.0\nb,0.0,0.0,1.0\nc,0.0,1.0,0.0", [1, 0, 0], [1, 1, 0]),
        ("image_id,dx\na,mel\nb,bcc\nc,nv", [1, 0, 0], [1, 1, 0]),
        ("isic_id,target,iddx_3\na,1,Melanoma in situ\nb,1,Basal cell carcinoma\nc,0,", [1, 0, 0], [1, 1, 0]),
        ("isic_id,diagnosis_1,diagnosis_3\na,Malignant,Melanoma Invasive\nb,Benign,Nevus", [1, 0], [1, 0]),
        ("image_name,diagnosis,target\na,melanoma,1\nb,unknown,0", [1, 0], [1, 0]),
        ("image_name,benign_malignant\na,malignant\nb,benign", [1, 0], [1, 0]),
        ("image_name\na", [-1], [-1]),
    ],
)
def test_label_layouts(read, text, melanoma, malignant):
    assert read(text).rows["target"].tolist() == melanoma
    assert read(text, positive="malignant").rows["target"].tolist() == malignant


def test_each_blank_patient_is_a_patient_of_its_own(read):
    assert read("image,patient_id\na,\nb,nan\nc,-1\nd,-1\ne,7\nf,7").rows["patient_id"].nunique() == 5


def test_tables_join_by_name_and_columns_can_be_named(read):
    columns = {"image_name": "file", "target": "sick", "patient_id": "who"}
    table = read("file,sick\na.jpg,1\nb_downsampled,0", "file,who\nB,p2\nA,p1\nC,p3", columns=columns)
    assert table.rows[["patient_id", "target"]].to_numpy().tolist() == [["p1", 1], ["p2", 0]]
    assert table.label_source == "sick"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["name,target\na,1"], "no column of image names"),
        (["image,target\na,maybe"], "a has 'maybe'"),
        (["image,target\na,2"], "a has '2'"),
        (["image,target\na,1\nb,"], "every row is positive or blank.*: b"),
        (["image,target\na,1\nA.jpg,0"], "repeated images: a and A.jpg"),
        (["image,target\n,1"], "no image name in row 2"),
        (["image,target\na,1,3"], "more cells than column names in row 2"),
        (["A title\nimage,target\na,1\nb,0" + ",x" * 30], "more cells than column names in row 4"),
        (["image,target,Target\na,1,0"], "more than one column called target"),
        (["image,target"], "no rows"),
        ([""], "0.csv is empty"),
        (["name,melanoma\na1,1"], "no column of image names"),
        (["lesion_id,target\na,1"], "no column of image names"),
        (['image,note\na1,"x\n' + "b2,y\n" * 40_000], "row 2: a quote"),
        (["image,patient\na,p", "patient,target\np,1"], "shares no lesion_id"),
        (["image,lesion_id\na,x", "lesion_id,target\nx,1\nx,0"], "more than one row for the lesion_id 'x'"),
        (["image,patient,lesion_id\na,p,1\nb,q,1", "lesion_id,target\n1,1"], "needs a patient_id"),
        (["image,age\na,old"], "a has 'old'"),
        (["image,target,diagnosis\na,0,melanoma"], "names a cancer where target says benign: a"),
        (["image,target\na,1".encode("utf-16-le")], "is not text in"),
        (["image,target\na,1\nb,0", "image,sex\na,male"], "no row for b"),
        (["image,target\na,1", "image,target\na,0"], "disagrees"),
    ],
)
def test_bad_tables_are_named(read, texts, message):
    with pytest.raises(InputError, match=message):
        read(*texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "Melanoma"}, "melanoma or malignant, not 'Melanoma'"),
        ({"positive": ""}, "melanoma or malignant"),
        ({"columns": ["target=x"]}, "`columns` must be a dict"),
        ({"columns": {"colour": "x"}}, "'colour' is not one of"),
        ({"columns": {"patient": "x", "patient_id": "y"}}, "both x and y"),
        ({"diagnoses": {"x": 1}}, "`diagnoses` must be a dict"),
        ({"diagnoses": {"x": "bad"}}, "x=bad needs .* MEL, BCC"),
    ],
)
def test_bad_arguments_are_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read("image,target\na,1", **options)


def test_flags_are_neither_guessed_nor_overwritten():
    assert parse_diagnoses(["depth=2=MEL", "x=NV", "x=NV"]) == {"depth=2": "MEL", "x": "NV"}
    for flags in (["target"], ["target="], ["target=a", "target=b"]):
        with pytest.raises(InputError, match="--column"):
            parse_columns(flags)


@pytest.mark.parametrize("seed", range(10))
def test_no_row_is_lost_silently(read, seed):
    """Quotes, separators and line breaks fall anywhere in a table whose only demand is a name per row."""
    rng = np.random.default_rng(seed)
    for _ in range(12):
        place, separator = rng.integers(3), rng.choice(list(",;\t"))
        names = [rng.choice(["ISIC_{}", "p{}/a.jpg", "left arm {}"]).format(n) for n in range(8)]
        rows = [["note", "more"], *(["some text", "x"] for _ in names)]
        for row, name in zip(rows, ["image", *names], strict=True):
            row.insert(place, name)
        for _ in range(rng.integers(1, 4)):
            row, column = rows[rng.integers(1, 9)], rng.choice([n for n in range(3) if n != place])
            row[column] = rng.choice(['"{}', '{}"', '"{}"', ' "{}', '"{}\nand more"', '{} ""']).format(
                row[column]
            )
        try:
            found = read("\n".join(map(separator.join, rows))).rows["image_name"].tolist()
        except InputError as error:
            assert "row" in str(error) or "repeated" in str(error)
        else:
            assert set(names) <= set(found)


@pytest.mark.parametrize("seed", range(10))
def test_a_join_keeps_each_row_with_its_own_label(read, seed, capsys):
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame({"patient": np.arange(12) // 3, "lesion_id": np.arange(12) % 3})
    truth["target"] = rng.integers(0, 2, 12)
    images = truth.sample(15, replace=True, random_state=seed).assign(image=[f"i{n}" for n in range(15)])
    texts = [
        part.to_csv(index=False)
        for part in (images.drop(columns="target"), truth.sample(12, random_state=seed))
    ]
    found = read(*texts[:: rng.choice([1, -1])]).rows
    assert (
        found[["image_name", "target"]].to_numpy().tolist() == images[["image", "target"]].to_numpy().tolist()
    )
    assert f"Left out {12 - images.index.nunique()} row" in capsys.readouterr().err


def test_a_note_of_several_lines_is_one_cell(read):
    text = 'image,target,note\nimg1,1,"itchy\nred, raised, 5 mm\n\nsince 2020"\nimg2,0,"a ""mole"""'
    assert read(text).rows["image_name"].tolist() == ["img1", "img2"]


def test_a_lesion_that_was_filed_under_two_patients_stays_one(read):
    rows = read("image,patient,lesion_id\na,p,IL_0000001\nb,q,IL_0000001").rows
    assert rows["lesion_id"].tolist() == ["IL_0000001"] * 2


def test_the_archives_levels_of_site(read):
    text = "isic_id,anatom_site_general,anatom_site_1,anatom_site_2\na,,Trunk,Anterior trunk\nb,,,Hand\nc,,,"
    assert read(text).rows["site"].tolist() == ["trunk", "hand", ""]


def test_marked_duplicates_are_left_out_only_on_request(read):
    text = "image_name,tfrecord,target\na,0,1\nb,-1,0"
    assert len(read(text).rows) == 2
    table = read(text, drop_marked=True)
    assert (table.rows["image_name"].tolist(), table.marked) == (["a"], ["b"])


@pytest.mark.parametrize("text", ["", "a1,0\na2,1"])
def test_scores_need_a_header(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match="a.csv (is empty|has no column of image names)"):
        read_named(TableSource("a", tmp_path / "a.csv"), None)


def test_an_emptied_file_of_our_own_is_named(tmp_path):
    (tmp_path / "a.csv").touch()
    with pytest.raises(InputError, match="a.csv is empty or damaged"):
        from_csv(tmp_path / "a.csv")


def test_a_patient_past_the_limit_is_refused(read):
    rows = "".join(f"\n{n},p" for n in range(limits.LESIONS_PER_PATIENT + 1))
    with pytest.raises(InputError, match="over the limit of 20000"):
        read("image,patient_id" + rows)


def test_written_text_is_no_formula_and_reads_back(tmp_path):
    names = ["=1+1", "'=1", "-x", "@a", "007", "nan"]
    text = to_csv(pd.DataFrame({"image_name": names, "target": -0.1234567890123456789}))
    assert not any(line[0] in "=+-@" for line in text.splitlines())
    (tmp_path / "a.csv").write_text(text)
    assert from_csv(tmp_path / "a.csv").to_dict("list") == {
        "image_name": names,
        "target": [-0.1234567890123456789] * 6,
    }


def test_text_beside_a_missing_cell_is_no_formula():
    frame = pd.DataFrame({"site": pd.Series(["=1+1", None], dtype=object), "age": [5, 6]})
    assert to_csv(frame) == "site,age\n'=1+1,5\n,6\n"
