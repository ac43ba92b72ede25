import os
import shutil
import sys
import unicodedata
from pathlib import Path, PurePosixPath

import h5py
import numpy as np
import pytest

from tfrecords_tools import command
from tfrecords_tools import names as naming
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.images import sources
from tfrecords_tools.prepare import prepare, prepare_for_scoring
from tfrecords_tools.records.schema import content_hash

JPEGS = [path.read_bytes() for path in sorted((Path(__file__).parents[1] / "cases/images").iterdir())]


def lay_out(folder, files, table=""):
    for name, data in files.items():
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "images" / name).write_bytes(data)
    (folder / "table.csv").write_text(table, encoding="utf-8")
    return folder / "images", folder / "table.csv", folder / "records"


def source_hashes(records):
    return records.rows["source_hash"].iloc[records.in_table_order()].tolist()


def test_names_match_files_as_systems_spell_them(tmp_path):
    files = ["a.jpg.jpg", "b.JFIF", unicodedata.normalize("NFD", "é.jpg"), "d.jpg", "e.png.jpg"]
    paths = lay_out(tmp_path, dict(zip(files, JPEGS, strict=False)), "image\na.jpg\nb\né\nd.jpg.jpg\ne")
    assert source_hashes(prepare(*paths, size=16)) == list(map(content_hash, JPEGS[:5]))


def test_identical_namesakes_are_one_image_and_others_are_refused(tmp_path):
    paths = lay_out(tmp_path, {"Part_1/a.jpg": JPEGS[0], "copy/a.jpg": JPEGS[0]}, "image\na")
    records = prepare(*paths, size=16)
    assert source_hashes(records) == [content_hash(JPEGS[0])] and records.manifest.unnamed_files == 0
    lay_out(tmp_path, {"more/a.jpg": JPEGS[0][:-1] + b"!"}, "image\na")
    with pytest.raises(InputError, match="could be Part_1/a.jpg or more/a.jpg, which differ"):
        prepare(*paths, size=16)


def test_matching_does_work_in_proportion_to_the_names(monkeypatch):
    calls, key = [], naming._spelling
    monkeypatch.setattr(naming, "_spelling", lambda name: calls.append(name) or key(name))
    names = [f"p{n}/1.jpg" for n in range(500)]
    files = [sources.ImageFile(PurePosixPath("all", name), 0, 0, bytes) for name in names]
    assert sources.match(names, files) == files and len(calls) <= 4 * len(names)


def test_the_summary_accounts_for_what_is_left_out(tmp_path, capsys):
    files = {"a.jpg": JPEGS[0], "a.heic": b"x", "b.HEIC": b"x", "c.jpg": JPEGS[1], "spare.webp": b"x"}
    images, table, out = lay_out(tmp_path, files, "isic_id,tfrecord\na,0\nb,1\nc,-1")
    with pytest.raises(InputError, match="1 image cannot be read:\n  b: .HEIC files are not read; convert"):
        prepare(images, table, out, size=16)
    command.prepare(out, [table], images, size=16, skip_bad=True)
    printed = capsys.readouterr().out
    assert "Left out 1 duplicate with tfrecord = -1: c." in printed and "Skipped 1 image, " in printed
    assert "Left out 1 image file that no row names." in printed
    assert prepare(images, table, out, size=16, skip_bad=True).manifest.name_column == "isic_id"


def test_without_a_table_an_unread_format_is_named(tmp_path, capsys):
    images, _, out = lay_out(tmp_path, {"a.jpg": JPEGS[0], "more/a.jpg": JPEGS[1], "b.heic": b"x"})
    assert source_hashes(prepare_for_scoring(images, None, [], out, 16, "crop", {})) == list(
        map(content_hash, JPEGS[:2])
    )
    assert "does not read the format of b.heic" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_a_latin_1_file_name_is_named(tmp_path):
    files = {os.fsdecode("café.jpg".encode("latin-1")): JPEGS[0], "b.jpg": JPEGS[1]}
    images, table, out = lay_out(tmp_path, files, "image\ncafé\nb")
    for tables in ([], [table]):
        with pytest.raises(InputError, match="not UTF-8: caf\ufffd.jpg"):
            prepare_for_scoring(images, None, tables, out, 16, "crop", {})
    assert len(prepare(images, table, out, size=16, skip_bad=True)) == 1


def test_hdf5_as_isic_2024s(tmp_path):
    _, table, out = lay_out(tmp_path, {}, "isic_id\na\nb\nc")
    with h5py.File(store := tmp_path / "train-image.hdf5", "w") as opened:
        opened["a"], opened["b"] = np.bytes_(JPEGS[0]), np.void(JPEGS[1])
        opened["c"] = np.frombuffer(JPEGS[2], np.uint8)
    for collection in (store, tmp_path):
        assert source_hashes(prepare(collection, table, out, size=16)) == list(map(content_hash, JPEGS[:3]))
        shutil.rmtree(out)
    store.write_bytes(store.read_bytes()[:1000])
    with pytest.raises(InputError, match="train-image.hdf5 is damaged"):
        prepare(store, table, out, size=16)


def test_a_name_column_that_no_table_has_is_refused(tmp_path):
    with pytest.raises(InputError, match="image_name=photo: no table has"):
        prepare(*lay_out(tmp_path, {"a.jpg": JPEGS[0]}, "image\na"), columns={"image_name": "photo"})
