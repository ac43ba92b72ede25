"""Reading Kaggle's TFRecords, with TensorFlow's writer and parser as the reference."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError

from tests.making import python
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.images.sources import open_source


def example(images, names):
    made = tf.train.Example()
    made.features.feature["image"].bytes_list.value.extend(images)
    made.features.feature["image_name"].bytes_list.value.extend(names)
    made.features.feature["target"].int64_list.value.append(-1)
    made.features.feature["age"].float_list.value.append(45)
    return made.SerializeToString(deterministic=True)


def write(folder, *payloads):
    with tf.io.TFRecordWriter(str(folder / "a.tfrec")) as writer:
        for payload in payloads:
            writer.write(payload)
    return folder / "a.tfrec"


def read(shard):
    with open_source(shard) as files:
        return {file.path.name: file.read() for file in files}


def test_images_of_any_length_are_found_under_their_names(tmp_path):
    images = {f"é{n}.jpg": np.random.default_rng(n).bytes(n) for n in (0, 1, 127, 128, 20_000, 3_000_000)}
    contents, names = list(images.values()), [name.encode() for name in images]
    # Fields 2 to 5, one of each wire type, which a later version of Example might add.
    unknown = b"\x10\x96\x01" + b"\x19" + bytes(8) + b"\x22\x01x" + b"\x2d" + bytes(4)
    extended = unknown + example(contents[1:], names[1:])
    assert (
        list(tf.train.Example.FromString(extended).features.feature["image"].bytes_list.value) == contents[1:]
    )
    assert read(write(tmp_path, example(contents[:1], ["é0".encode()]), extended)) == images
    assert read(write(tmp_path)) == {}


def test_every_changed_byte_and_every_cut_is_found(tmp_path):
    first = example([b"one"], [b"a"])
    second_start = write(tmp_path, first).stat().st_size
    shard = write(tmp_path, first, example([b"two"], [b"b"]))
    whole = shard.read_bytes()
    for place in range(len(whole)):
        sound = 0 if place < second_start else second_start
        damaged = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]]
        if place != sound:  # A cut between two records leaves a whole file.
            damaged.append(whole[:place])
        for content in damaged:
            shard.write_bytes(content)
            with pytest.raises(InputError, match=f"a.tfrec is damaged after byte {sound}, or is not"):
                read(shard)


@pytest.mark.parametrize(
    "payload",
    [example([b"one"], [b"a"])[:-1], b"\x0a\x02\x0a\x05", b"\x08" + b"\xff" * 11, b"\x0f", bytes(2)],
)
def test_a_sound_record_that_is_no_example_is_refused(payload, tmp_path):
    with pytest.raises(DecodeError):
        tf.train.Example.FromString(payload)
    with pytest.raises(InputError, match="is damaged after byte 0"):
        read(write(tmp_path, payload))


@pytest.mark.parametrize("payload", [b"", example([], []), example([b"one", b"two"], [b"a"])])
def test_each_image_needs_a_name(payload, tmp_path):
    with pytest.raises(InputError, match="needs the features `image` and `image_name`"):
        read(write(tmp_path, payload))


def test_reading_needs_no_tensorflow(tmp_path):
    script = """
import sys, pathlib
sys.modules["tensorflow"] = None
from tfrecords_tools.images.sources import open_source
with open_source(pathlib.Path(sys.argv[1])) as files:
    print(files[0].read())
"""
    assert python("-c", script, write(tmp_path, example([b"one"], [b"a"]))).stdout == "b'one'\n"
