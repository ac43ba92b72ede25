import hashlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfrecords_tools._support.errors import InputError
from tfrecords_tools.prepare import prepare
from tfrecords_tools.records import Records
from tfrecords_tools.summary import show_summary
from tfrecords_tools.tables.cells import as_numbers, as_words

TABLE = '''image_name,patient_id,target,Skin Type,tbp_a,tbp_b,=shard,Surname,tfrecord,image_type
h,p4,1,II,-1.5,NA,=1+1,Ames,0,dermoscopic
g,p4,0,,2,007,'-x,Ames,0,dermoscopic
marked,p5,1,I,3,1,a,Boyd,-1,dermoscopic
photo,p6,1,I,3,1,a,Cole,0,clinical
absent,p4,0,I,3,1,a,Ames,0,dermoscopic
broken,p7,1,I,3,1,a,Dunn,0,dermoscopic
twin1,p8,1,I,3,1,a,Eden,0,dermoscopic
twin2,p8,0,I,3,1,a,Eden,0,dermoscopic
a,p1,0,IV,4,"1,5","say ""hi""",Ford,0,dermoscopic
'''


@pytest.fixture
def make(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    (images := tmp_path / "images").mkdir()
    for name, seed in {"h": 0, "g": 1, "a": 2, "twin1": 3, "twin2": 3}.items():
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (16, 16, 3), "uint8")).save(
            images / f"{name}.png"
        )
    (images / "broken.png").write_text("no picture")
    options = {"size": 16, "folds": 1, "skip_bad": True, "image_type": "dermoscopic"}
    return lambda out, **more: prepare(images, tmp_path / "table.csv", tmp_path / out, **options, **more)


def test_kept_cells_come_back_as_typed_and_change_nothing_else(make, capsys):
    plain, records = make("plain"), make("kept", keep=["skin_type", "TBP_*", "=shard"])
    assert records.kept.to_dict("list") == {
        "Skin Type": ["IV", "", "II"],
        "tbp_a": ["4", "2", "-1.5"],
        "tbp_b": ["1,5", "007", "NA"],
        "=shard": ['say "hi"', "'-x", "=1+1"],
    }
    assert plain.kept.shape == (3, 0)
    for field in "index_sha256", "shards", "request":
        assert getattr(plain.manifest, field) == getattr(records.manifest, field)
    assert not any(b"Ames" in file.read_bytes() for file in records.path.iterdir())
    assert ",=" not in (records.path / "kept.csv").read_text()
    show_summary(records, records.path)
    assert "Not used, and not stored: Surname." in capsys.readouterr().out
    (records.path / "kept.csv").write_text("image_name\n")
    with pytest.raises(InputError, match="checksum"):
        Records(records.path).verify()


def test_columns_are_added_to_finished_records_but_never_changed(make, tmp_path):
    make("out", keep="tbp_a")
    assert list(make("out", keep="Skin Type").kept) == list(make("out").kept) == ["tbp_a", "Skin Type"]
    (tmp_path / "table.csv").write_text(TABLE.replace("-1.5", "9"))
    with pytest.raises(InputError, match="exists"):
        make("out", keep="tbp_a")


def test_the_flow_counts_what_remains(make):
    manifest = make("out").manifest
    assert [tuple(step.model_dump().values()) for step in manifest.flow] == [
        ("table", 9, 6, 5),
        ("marked duplicates", 8, 5, 4),
        ("another image type", 7, 4, 3),
        ("missing files", 6, 4, 3),
        ("unreadable files", 5, 3, 2),
        ("copies with opposite labels", 3, 2, 1),
    ]
    assert list(manifest.tables) == ["table.csv"]
    assert manifest.tables["table.csv"] in {
        hashlib.sha256(TABLE.replace("\n", end).encode()).hexdigest() for end in ("\n", "\r\n")
    }


@pytest.mark.parametrize(("wanted", "nearest"), [("skintype", "Skin Type"), ("tpb_*", "tbp_a")])
def test_an_unknown_column_is_refused_with_the_nearest(read, wanted, nearest):
    with pytest.raises(InputError, match=f"--by .*{nearest}"):
        read(TABLE, keep=wanted, keep_flag="--by")


def test_joined_tables_give_kept_columns_by_name_and_must_agree(read):
    images = "image,patient,size\na,1,3\nb,2,\n"
    kept = read(images, "patient,skin,Size\n2,V,4\n1,I,3.0\n", keep=["skin", "size"]).kept
    assert kept.to_dict("list") == {"size": ["3", "4"], "skin": ["I", "V"]}
    with pytest.raises(InputError, match="disagrees"):
        read(images, "patient,size\n2,4\n1,5\n", keep="size")


def test_numbers_are_told_from_words():
    np.testing.assert_array_equal(
        as_numbers(pd.Series(["1", "2,5", "Unknown", ""])), [1, 2.5, np.nan, np.nan]
    )
    for words in ["I", "II"], ["1", "2", "3a"], ["1_1", "1_2"], ["", "NA"]:
        assert as_numbers(pd.Series(words)) is None
    with pytest.raises(InputError, match=r"'<0\.1' in 1 row"):
        as_numbers(pd.Series([*map(str, range(30)), "<0.1"]))
    with pytest.raises(InputError, match="'0 mm'"):
        as_numbers(pd.Series([f"{n} mm" for n in range(15)]))
    cells = pd.Series(["type ii", "Type II", "Type II", "TypeII", "N/A", "-", "none"])
    assert as_words(cells).tolist() == [*["Type II"] * 4, "", "", "none"]
    accented = pd.Series(["S\u00fcd", "S\u00fcd", "Su\u0308d"])
    assert as_words(accented).tolist() == ["S\u00fcd"] * 3
