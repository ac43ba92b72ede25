import pytest

from tfrecords_tools.tables.table import read_table


@pytest.fixture
def read(tmp_path):
    """`read_table` on tables that are given as text or bytes."""

    def reader(*texts, **options):
        paths = [tmp_path / f"{n}.csv" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(paths, **options)

    return reader
