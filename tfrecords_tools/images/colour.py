"""Converting an image's colours to sRGB, by the ICC profile in its file. Phones often write Display P3."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# A profile that moves none of these colours by more than a level is sRGB, under whatever name.
PROBE_COLOURS = np.mgrid[40:240:60, 40:240:60, 40:240:60].reshape(3, 1, -1).T.astype(np.uint8)


def in_srgb(image: Image.Image) -> Image.Image:
    """Apply an image's own profile, if it has one.

    Args:
        image: An RGB, CMYK or grey image, with any profile in `info["icc_profile"]`.

    Returns:
        The image itself if there is nothing to convert, or else an RGB image with no profile.
    """
    profile = image.info.get("icc_profile")
    transform = _transform(profile, image.mode) if profile else None
    if transform is None:
        return image
    converted = transform.apply(image)
    converted.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return converted


@lru_cache(maxsize=16)  # A camera puts the same profile into every file.
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if source.profile.xcolor_space.strip() != {"L": "GRAY"}.get(mode, mode):
            return None  # An editor left it behind when it changed the mode, and viewers ignore it too.
        # Without its cache of the last pixel, a transform can be shared by threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        raise ValueError("its colour profile is damaged; save it as sRGB") from None
    if mode == "RGB":
        moved = np.asarray(transform.apply(Image.fromarray(PROBE_COLOURS)), int) - PROBE_COLOURS
        if np.abs(moved).max() <= 1:
            return None
    return transform
