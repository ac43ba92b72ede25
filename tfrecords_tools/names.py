"""Images' file names, and which of them mean the same image."""

import re
import unicodedata

# Where one image is there in several formats, as in Kaggle's download, the earlier format wins.
READ_FORMATS = (".jpg", ".jpeg", ".png", ".bmp", ".dcm", ".dicom", ".jfif", ".jpe", ".tif", ".tiff", ".webp")
# These are found too, so that the user learns why they are of no use.
UNREAD_FORMATS = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".gif", ".dng", ".cr2", ".cr3", ".nef", ".arw")
FORMATS = READ_FORMATS + UNREAD_FORMATS
_DECORATION = re.compile(rf"(_downsampled)?({'|'.join(map(re.escape, FORMATS))}){{0,3}}$")


def image_key(name: str) -> str:
    """What identifies an image: its name without letter case, extensions or `_downsampled`.

    macOS stores an accent apart from its letter, and a table stores them together. Both give one key.
    """
    name = unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./")).lower()
    return _DECORATION.sub("", name, count=1)
