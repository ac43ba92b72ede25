"""Made-up tables and scores for `blend` and `compare`."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from ciffnet import api

blend = api.blend
compare = api.compare
# Each member's strength of signal, and the mean of its logits.
MEMBERS = {"b3": (2.0, -3.0), "b5": (1.0, -2.0), "vit": (0.3, -1.0)}


def study(seed, prefix, images=600):
    """A table, and each member's probabilities by image name. Few lesions mean a higher risk."""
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
        for name, (signal, mean) in MEMBERS.items()
    }
    return table, scores


def cohort(folder, signals, seed=0, name="train"):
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
