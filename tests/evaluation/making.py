"""Made-up tables, scores and runs for `evaluate`, `compare` and `blend`."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from ciffnet import api, cli
from tests.making import odd_vectors
from tfrecords_tools._support.program import make_app

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = Path(__file__).parent / "cases"
FILE = {"predictions": CASES / "per-class.csv", "table": CASES / "labels.csv"}
SKIN_TYPES = ["type_I", "50% & more", "=1+1", "<b>ü ≥ 3</b>", ""]

# Each model's strength of signal, and the mean of its logits.
MODELS = {"b3": (2.0, -3.0), "b5": (1.0, -2.0), "vit": (0.3, -1.0)}


def scored_models(seed, prefix, images=600):
    """A table, and each model's probabilities by image name. Few lesions mean a higher risk."""
    rng = np.random.default_rng(seed)
    patient = (np.sqrt(rng.random(images)) * images / 5).astype(int)
    label = (rng.random(images) < 0.6 / np.sqrt(np.bincount(patient)[patient])).astype(int)
    table = pd.DataFrame(
        {
            "image_name": [f"{prefix}_{n}" for n in range(images)],
            "patient_id": [f"{prefix}{n}" for n in patient],
            "age": rng.integers(20, 90, images)[patient],
            "sex": rng.choice(["male", "female"], images)[patient],
            "site": np.where(rng.random(images) < 0.3 + 0.3 * label, "torso", "head/neck"),
            "target": label,
        }
    )
    shared = rng.normal(size=images)
    scores = {
        name: pd.Series(expit(rng.normal(signal * label + mean + shared)), table["image_name"])
        for name, (signal, mean) in MODELS.items()
    }
    return table, scores


def score_files(folder, signals, seed=0, name="train"):
    """A table of 3,000 images, and a file of scores for each signal. Older patients have more melanomas."""
    rng, patient = np.random.default_rng(seed), np.arange(3000) // 6
    age = rng.integers(20, 90, 500)[patient]
    table = pd.DataFrame(
        {"image_name": [f"{name}_{n}" for n in range(3000)], "patient_id": patient, "age": age}
    )
    table["target"] = (rng.random(3000) < (age / 160) ** 2).astype(int)
    table.to_csv(folder / f"{name}.csv", index=False)
    files = [folder / f"{name}{n}.csv" for n in range(len(signals))]
    for path, signal in zip(files, signals, strict=True):
        scores = table[["image_name"]].assign(score=rng.normal(signal * table["target"]), fold=patient % 5)
        scores.sample(frac=1, random_state=rng.integers(99)).to_csv(path, index=False)
    return {"predictions": files, "table": folder / f"{name}.csv"}, table.set_index("image_name")["target"]


def written_auc(path, labels):
    scores = pd.read_csv(path)
    assert list(scores) == ["image_name", "target"] and len(scores) == len(labels)
    return roc_auc_score(labels[scores["image_name"]], scores["target"])


def scored(positives, images):
    """The arguments of `evaluate` for so many images, of which none shares a patient."""
    labels = (np.arange(images) < positives).astype(int)
    table = pd.DataFrame({"image_name": [f"i{n}" for n in range(images)], "target": labels})
    scores = 1 / (1 + np.exp(1 - 1.5 * labels - np.random.default_rng(0).normal(size=images)))
    return {"predictions": scores, "table": table, "resamples": 100}


@cache
def train_study(folder):
    """A folder with `table.csv`, `records` that lack two of its images, and three seeds in `runs`."""
    folder.mkdir()
    table, vectors = odd_vectors(80, 4)
    table["Skin type"] = np.take(SKIN_TYPES, np.minimum(table["patient_id"] // 2 % 13 // 3, 4))
    table["diameter"] = np.random.default_rng(0).gamma(4, size=len(table)).round(2)
    table["centre"] = np.where(table["patient_id"] < 78, "north", "south")
    table.to_csv(folder / "table.csv", index=False)
    features = dict(zip(table["image_name"][2:], vectors[2:], strict=True))
    options = {"folds": 2, "skip_bad": True, "keep": ["skin type", "diameter"]}
    api.prepare(features=features, table=folder / "table.csv", out=folder / "records", **options)
    for seed in range(3):
        run = folder / f"runs/seed{seed}"
        api.train(folder / "records", run, seed=seed, controls=True, epochs=(0, 2, 0), width=8, bfus=1)
    return folder


def command(*arguments):
    make_app(*cli.COMMANDS)(list(map(str, arguments)), standalone_mode=False)
