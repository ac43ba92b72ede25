"""`tf.train.Example` and TFRecord framing, written and read without TensorFlow.

Importing TensorFlow takes as long as resizing hundreds of photographs, and `prepare` needs nothing else
from it. The tests compare both directions with TensorFlow's own parser and writer.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import google_crc32c

# A TFRecord is a length and its CRC, the payload, and the payload's CRC.
RECORD_HEAD = struct.calcsize("<QI")
RECORD_TAIL = struct.calcsize("<I")
# Each field of a protocol buffer starts with its number and its wire type, which tells how long it is.
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class DamagedRecord(Exception):
    """Bytes that are not a whole TFRecord, or not an Example."""


class Span(NamedTuple):
    """Where some bytes lie in a payload."""

    start: int
    stop: int


def framed(payload: bytes) -> list[bytes]:
    length = struct.pack("<Q", len(payload))
    return [length, _masked_crc(length), payload, _masked_crc(payload)]


def serialise(**features: bytes) -> bytes:
    """An Example of these features, each made by `bytes_list`, `float_list` or `int64_list`."""
    entries = (_field(1, _field(1, name.encode()) + _field(2, value)) for name, value in features.items())
    return _field(1, b"".join(entries))


def bytes_list(values: Iterable[bytes]) -> bytes:
    return _field(1, b"".join(_field(1, value) for value in values))


def float_list(values: Sequence[float]) -> bytes:
    return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))


def int64_list(values: Iterable[int]) -> bytes:
    return _field(3, _field(1, b"".join(_varint(value % 2**64) for value in values)))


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


def find_bytes(payload: bytes) -> dict[bytes, list[Span]]:
    """Where the values of each feature lie in an Example, by its name. A feature of numbers has none.

    Raise DamagedRecord if the payload is not a protocol buffer.
    """
    found = {}
    for entry in _nested(payload, Span(0, len(payload)), 1, 1):  # Example.features.feature
        for name in _nested(payload, entry, 1):
            found[payload[name.start : name.stop]] = _nested(payload, entry, 2, 1, 1)  # .bytes_list.value
    return found


def _nested(payload: bytes, message: Span, *numbers: int) -> list[Span]:
    """The contents reached from `message` through the fields with these numbers, one within another."""
    spans = [message]
    for number in numbers:
        spans = [inner for outer in spans for inner in _contents(payload, outer, number)]
    return spans


def _contents(payload: bytes, message: Span, number: int) -> Iterator[Span]:
    """The strings or inner messages that have this field number. All other fields are skipped."""
    position = message.start
    while position < message.stop:
        tag, start = _read_varint(payload, position)
        field, wire_type = divmod(tag, 8)
        if wire_type == _WITH_LENGTH:
            length, start = _read_varint(payload, start)
            position = start + length
        elif wire_type == _VARINT:
            _, position = _read_varint(payload, start)
        elif wire_type in _FIXED_BYTES:
            position = start + _FIXED_BYTES[wire_type]
        else:
            raise DamagedRecord("a field has an unknown wire type")
        if field == 0 or position > message.stop:
            raise DamagedRecord("a field has no number, or runs past the end of its message")
        if field == number and wire_type == _WITH_LENGTH:
            yield Span(start, position)


def _read_varint(payload: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and the place after it. Each byte gives 7 bits, and says if more follow."""
    value = 0
    for index, byte in enumerate(payload[start : start + _LONGEST_VARINT]):
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, start + index + 1
    raise DamagedRecord("a number does not end")


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | _WITH_LENGTH]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _masked_crc(data: bytes) -> bytes:
    """A CRC as TFRecords store it: rotated by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
