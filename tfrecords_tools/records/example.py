"""`tf.train.Example` and TFRecord framing, without TensorFlow.

Importing TensorFlow takes as long as resizing hundreds of photographs, and `prepare` needs nothing else
from it. The tests compare both directions with TensorFlow's own parser and writer.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c

# A TFRecord is a length and its CRC, the payload, and the payload's CRC.
RECORD_HEAD = struct.calcsize("<QI")
RECORD_TAIL = struct.calcsize("<I")
# The messages of TensorFlow's example.proto, each with the names and types of its fields in their order. Its
# map of features is here a list of entries, which has the same bytes and keeps their order.
_MESSAGES = {
    "Example": {"features": "Features"},
    "Features": {"feature": "repeated Entry"},
    "Entry": {"key": "bytes", "value": "Feature"},
    "Feature": {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"},
    "BytesList": {"value": "repeated bytes"},
    "FloatList": {"value": "repeated float"},
    "Int64List": {"value": "repeated int64"},
}


class DamagedRecord(Exception):
    """Bytes that are not a whole TFRecord, or not an Example."""


def serialise(features: Mapping[str, tuple[str, Iterable[Any]]]) -> bytes:
    """Make an Example.

    Args:
        features: By name, each feature's kind ("bytes_list", "float_list" or "int64_list") and values.

    Returns:
        The payload of a record.
    """
    example = _example_class()()
    for name, (kind, values) in features.items():
        getattr(example.features.feature.add(key=name.encode()).value, kind).value.extend(values)
    return bytes(example.SerializeToString())


def bytes_features(payload: bytes) -> dict[bytes, list[bytes]]:
    """Read an Example, or raise DamagedRecord.

    Args:
        payload: That of a record.

    Returns:
        Each feature's values, by its name. A feature of numbers has none.
    """
    from google.protobuf.message import DecodeError

    try:
        entries = _example_class().FromString(payload).features.feature
    except DecodeError:
        raise DamagedRecord("a record is not an Example") from None
    return {entry.key: list(entry.value.bytes_list.value) for entry in entries}


@cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, (name, declared) in enumerate(fields.items(), start=1):
            repeated, _, kind = declared.rpartition(" ")
            of_type = {"type_name": f".{kind}"} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            described.field.add(name=name, number=number, label=label, **of_type)
    return message_factory.GetMessages([file])["Example"]


def framed(payload: bytes) -> list[bytes]:
    length = struct.pack("<Q", len(payload))
    return [length, _masked_crc(length), payload, _masked_crc(payload)]


def payloads(file: Path) -> Iterator[bytes]:
    """Each record of a TFRecord file. Raise DamagedRecord at the first that is cut short or fails a CRC."""
    size = file.stat().st_size
    with file.open("rb") as handle:
        while head := handle.read(RECORD_HEAD):
            if len(head) < RECORD_HEAD or head[8:] != _masked_crc(head[:8]):
                raise DamagedRecord("a record's length is damaged")
            (length,) = struct.unpack("<Q", head[:8])
            if handle.tell() + length + RECORD_TAIL > size:
                raise DamagedRecord("a record is cut short")
            payload = handle.read(length)
            if handle.read(RECORD_TAIL) != _masked_crc(payload):
                raise DamagedRecord("a record fails its CRC")
            yield payload


def _masked_crc(data: bytes) -> bytes:
    """A CRC as TFRecords store it: rotated by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
