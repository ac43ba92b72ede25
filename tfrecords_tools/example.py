"""`tf.train.Example` and TFRecord framing, written without TensorFlow.

Importing TensorFlow takes as long as resizing hundreds of photographs, and `prepare` needs nothing else
from it. The tests read these bytes back with TensorFlow's own parser.
"""

import struct
from collections.abc import Iterable, Sequence

import google_crc32c

# A TFRecord is a length and its CRC, the payload, and the payload's CRC.
RECORD_HEAD, RECORD_TAIL = struct.calcsize("<QI"), struct.calcsize("<I")


def framed(payload: bytes) -> list[bytes]:
    length = struct.pack("<Q", len(payload))
    return [length, _masked_crc(length), payload, _masked_crc(payload)]


def serialise(**features: bytes) -> bytes:
    entries = (_field(1, _field(1, name.encode()) + _field(2, value)) for name, value in features.items())
    return _field(1, b"".join(entries))


def bytes_list(values: Iterable[bytes]) -> bytes:
    return _field(1, b"".join(_field(1, value) for value in values))


def float_list(values: Sequence[float]) -> bytes:
    return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))


def int64_list(values: Iterable[int]) -> bytes:
    return _field(3, _field(1, b"".join(_varint(value % 2**64) for value in values)))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
