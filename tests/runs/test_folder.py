import ntpath
import os

from ciffnet.runs.record_sets import RecordsInfo
from tfrecords_tools.records import Records


def test_records_on_another_drive_are_remembered_by_their_absolute_path(cohort, tmp_path, monkeypatch):
    records = Records(cohort / "records")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda *paths: ntpath.relpath("D:/records", "C:/run"))
        info = RecordsInfo.of(records, tmp_path)
    assert info.places == [str(records.path.resolve())] * 2
