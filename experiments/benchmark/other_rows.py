"""The rows that need no TensorFlow: `prepare`, `evaluate`, the MIL fits and `--help`."""

import io
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from joblib import cpu_count
from PIL import Image

from ciffnet.baselines import DCSMIL, MILRL, BagScaler, CollapseWarning, colour_features
from ciffnet.data.synthetic import draw_lesion
from experiments.benchmark.timing import Row, Setup, Work, peak_gb, race, ratio
from tfrecords_tools import prepare as preparation
from tfrecords_tools.images import pixels
from tfrecords_tools.records import Records

_LARGE = 6000, 4000
_SIZE = 384
_SKIN = np.array([226, 188, 168])


def _photographs(setup: Setup) -> list[Path]:
    """ISIC's own 6000×4000 JPEGs if they are at hand, or else a generated one."""
    files = sorted(setup.originals.glob("*.jpg")) if setup.originals else []
    if real := [file for file in files if Image.open(file).size == _LARGE]:
        return real
    lesion = draw_lesion(1, True, _SKIN, 400, np.random.default_rng(0))
    lesion.resize(_LARGE, Image.Resampling.BICUBIC).save(setup.scratch / "large.jpg", quality=85)
    return [setup.scratch / "large.jpg"]


def _opencv(file: Path, decoding: int = cv2.IMREAD_REDUCED_COLOR_8) -> np.ndarray:
    """The centre square. By default the JPEG is decoded at an eighth of its size, which is 750×500."""
    image = np.asarray(cv2.imread(str(file), decoding))
    margin = (image.shape[1] - image.shape[0]) // 2
    return cv2.resize(image[:, margin:-margin], (_SIZE, _SIZE), interpolation=cv2.INTER_AREA)


def prepare(setup: Setup) -> Row:
    folder, out, photographs = setup.scratch / "large", setup.scratch / "large-records", _photographs(setup)
    folder.mkdir()
    files = [folder / f"{n}.jpg" for n in range((48 if setup.quick else 96) * cpu_count())]
    for n, file in enumerate(files):
        shutil.copyfile(photographs[n % len(photographs)], file)
    pd.DataFrame({"image_name": [file.stem for file in files]}).to_csv(folder / "table.csv", index=False)
    cv2.setNumThreads(1)  # the images are spread over the cores instead

    def ours() -> float:
        shutil.rmtree(out, ignore_errors=True)
        return len(preparation.prepare(folder, folder / "table.csv", out, size=_SIZE))

    def on_all_cores(convert: Callable[[Path], object]) -> Work:
        def work() -> float:
            with ThreadPoolExecutor(cpu_count()) as pool:
                return len(list(pool.map(convert, files)))

        return work

    makers = {
        "ours": lambda: ours,
        "opencv": lambda: on_all_cores(lambda file: cv2.imencode(".jpg", _opencv(file))),
        "decoding": lambda: on_all_cores(
            lambda file: pixels.load(file.read_bytes(), _SIZE)[0].load() is None
        ),
    }
    row, records, errors = race(makers, setup.repeats), Records(out), []
    for n in range(len(photographs)):
        stored = Image.open(io.BytesIO(records.jpeg(records.in_table_order()[n])))
        fully_decoded = _opencv(files[n], cv2.IMREAD_COLOR)[..., ::-1]
        errors.append(np.mean((np.asarray(stored, float) - fully_decoded) ** 2))
    ratios = {"prepare": ratio(row, "ours", "opencv"), "prepare_limit": ratio(row, "decoding", "opencv")}
    return row | {"ratios": ratios, "figures": {"prepare_psnr_db": 10 * np.log10(255**2 / max(errors))}}


def _seconds(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ciffnet", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def commands(setup: Setup) -> Row:
    rng, table, scores = np.random.default_rng(0), setup.table, setup.scratch / "scores.csv"
    if table is None:
        table, sizes = setup.scratch / "labels.csv", setup.patient_sizes()
        made = pd.DataFrame({"patient_id": np.repeat(np.arange(len(sizes)), sizes)}).rename_axis("image_name")
        made.assign(target=(rng.random(len(made)) < 0.018).astype(int)).to_csv(table)
    rows = pd.read_csv(table)[["image_name", "target"]]
    rows.assign(target=(rows["target"] / 2 + rng.random(len(rows))) / 1.5).to_csv(scores, index=False)
    evaluation = [
        _seconds("evaluate", "--predictions", scores, "--table", table) for _ in range(setup.repeats)
    ]
    helping = [_seconds("--help") for _ in range(5)]
    return {"figures": {"evaluate_seconds": np.median(evaluation), "help_seconds": np.median(helping)}}


def mil(setup: Setup) -> Row:
    """One class-weighted fit at the size of four ISIC 2020 folds. Four in ten positives look atypical."""
    rng = np.random.default_rng(0)
    labels = np.arange(26_500) < 467
    drawn = (draw_lesion(rng.uniform(0, 7), y and rng.random() < 0.4, _SKIN, 32, rng) for y in labels)
    bags, figures = BagScaler().fit_transform([colour_features(image) for image in drawn]), {}
    warnings.simplefilter("ignore", CollapseWarning)
    for name, kind in {"dcsmil": DCSMIL, "milrl": MILRL}.items():
        started = time.perf_counter()
        kind(class_weight="balanced").fit(bags, labels)
        figures[f"{name}_seconds"] = time.perf_counter() - started
    return {"figures": figures | {"mil_peak_gb": peak_gb()}}
