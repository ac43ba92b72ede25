"""Stored JPEGs to pixels, and the pixels' checksums.

Siblings are chosen by these checksums, so both functions must give what they always have, bit for bit:
the results of TensorFlow's `decode_jpeg` and `fingerprint`, which the SavedModel uses. Pillow's decoder
differs by up to 10 grey levels.
"""

import farmhash
import numpy as np
import simplejpeg


def decode(jpeg: bytes, into: np.ndarray | None = None) -> np.ndarray:
    """RGB in uint8, in the memory of `into` if that is given. Other threads run meanwhile."""
    return np.asarray(simplejpeg.decode_jpeg(jpeg, "RGB", fastdct=True, buffer=into))


def checksum(array: np.ndarray) -> int:
    """FarmHash's fingerprint of the array's bytes, as a signed 64-bit number."""
    return int(np.uint64(farmhash.fingerprint64(array.tobytes())).astype(np.int64))
