import threading
import time
import zipfile

import pytest
from PIL import Image, ImageFile

from tfrecords_tools.images import sources, staging
from tfrecords_tools.images.staging import Budget


def most_at_once(monkeypatch, owner, method):
    """Wrap a method, and return the list of how many threads were inside it at each call."""
    original, inside, counts = getattr(owner, method), set(), []

    def counted(*arguments):
        inside.add(threading.get_ident())
        counts.append(len(inside))
        time.sleep(0.002)  # This lets other threads in, if anything does.
        try:
            return original(*arguments)
        finally:
            inside.discard(threading.get_ident())

    monkeypatch.setattr(owner, method, counted)
    return counts


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "cpu_count", lambda: 64)
    for number in range(24):
        Image.new("RGB", (100, 100), (number, 0, 0)).save(tmp_path / f"{number}.png")
    return tmp_path


def stage(collection, folder):
    with sources.open_source(collection) as files:
        staged = staging.stage(files, 16, "crop", folder)
    assert len({one.stored_hash for one in staged}) > 1 and not any(one.fault for one in staged)


def test_threads_take_turns_at_a_zip(images, monkeypatch):
    with zipfile.ZipFile(images / "all.zip", "w") as archive:
        for file in images.glob("*.png"):
            archive.write(file, file.name)
    counts = most_at_once(monkeypatch, zipfile.ZipFile, "read")
    stage(images / "all.zip", images)
    assert counts == [1] * 24


@pytest.mark.parametrize(("budget", "most"), [(500_000, 3), (1000, 1)])
def test_no_more_images_are_decoded_at_once_than_the_budget_holds(images, monkeypatch, budget, most):
    monkeypatch.setattr(staging, "_DECODING", Budget(budget))
    counts = most_at_once(monkeypatch, ImageFile.ImageFile, "load")
    stage(images, images)
    assert max(counts) <= most
