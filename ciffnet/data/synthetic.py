"""Generated patients whose lesions resemble each other. They test the code, and say nothing of skin."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

from tfrecords_tools._support.files import write_text

_SITES = ("torso", "upper extremity", "lower extremity", "head/neck")


def draw_lesion(
    hue: float, atypical: bool, skin: np.ndarray, size: int, rng: np.random.Generator
) -> Image.Image:
    """Draw a spot whose colour depends on the angle `hue`. An atypical one is ragged, with dark blotches."""
    y, x = (np.mgrid[:size, :size] + 0.5) / size - 0.5 - rng.normal(0, 0.02, (2, 1, 1))
    angle = np.arctan2(y, x)
    outline = 1 + 0.08 * np.cos(2 * angle + rng.uniform(0, 7))
    outline += (0.22 if atypical else 0.02) * np.cos(5 * angle + rng.uniform(0, 7))
    inside = np.clip((rng.uniform(0.27, 0.33) * outline - np.hypot(x, y)) * 25 + 0.5, 0, 1)[..., None]
    colour = np.array([135, 90, 80]) + 40 * np.cos(hue) * np.array([1, 0.8, 0.5])
    colour = colour + 35 * np.sin(hue) * np.array([0.8, -0.1, -1])
    lesion = np.broadcast_to(colour, (size, size, 3))
    for across, down in rng.uniform(-0.15, 0.15, (3 * atypical, 2)):
        blotch = np.exp(-((x - across) ** 2 + (y - down) ** 2) / 0.005)[..., None]
        lesion = lesion * (1 - blotch) + np.array([25, 25, 45]) * blotch
    pixels = skin * (1 - inside) + lesion * inside + rng.normal(0, 4, (size, size, 3))
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def generate(
    out: Path,
    patients: int,
    *,
    size: int = 32,
    seed: int = 0,
    prefix: str = "SYNTHETIC",
    blurred: Collection[int] = (),
) -> Path:
    """Write `images/` and `table.csv`, in ISIC 2020's layout with a `skin_tone`.

    Four in ten melanomas look atypical in themselves. The others have the opposite of their patient's colour,
    which is as common as any other in the cohort, so only their siblings give them away.

    Args:
        out: The folder to write in.
        patients: How many. Each has 5 to 14 lesions.
        size: The images' side in pixels.
        seed: Decides everything that is drawn.
        prefix: Begins each image's name and patient's id.
        blurred: The numbers of images that are to be out of focus.

    Returns:
        The table's path.

    Example:
        ```python
        table = generate(Path("data"), patients=100)
        api.prepare("data/images", table, "records/synthetic", size=32)
        ```
    """
    rng = np.random.default_rng(seed)
    (out / "images").mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, object]] = []
    for patient in range(patients):
        count = int(rng.integers(5, 15))
        hue, skin = rng.uniform(0, 2 * np.pi), np.array([226, 188, 168]) + rng.normal(0, 4)
        person = {"patient_id": f"{prefix}_P{patient:04}", "sex": rng.choice(["female", "male"])}
        person["skin_tone"] = "lighter" if skin[0] > 226 else "darker"
        age = 5 * int(rng.integers(5, 17))
        for _ in range(count):
            melanoma = bool(rng.random() < 0.15)
            atypical = melanoma and bool(rng.random() < 0.4)
            odd = melanoma and not atypical
            name = f"{prefix}_{len(rows):06}"
            image = draw_lesion(hue + rng.normal(0, 0.2) + np.pi * odd, atypical, skin, size, rng)
            if len(rows) in blurred:
                image = image.filter(ImageFilter.GaussianBlur(size / 10))
            image.save(out / "images" / f"{name}.jpg", quality=95, subsampling=0)
            about = {
                "age_approx": age,
                "anatom_site_general_challenge": rng.choice(_SITES),
                "target": int(melanoma),
            }
            rows.append({"image_name": name, **person, **about})
    write_text(out / "table.csv", pd.DataFrame(rows).to_csv(index=False))
    return out / "table.csv"
