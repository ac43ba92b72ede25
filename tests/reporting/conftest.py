import numpy as np
import pytest

from ciffnet import api
from tests.making import odd_vectors

SKIN_TYPES = ["type_I", "50% & more", "=1+1", "<b>ü ≥ 3</b>", ""]


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A folder with `table.csv`, `records` that lack two of its images, and three seeds in `runs`."""
    folder, (table, vectors) = tmp_path_factory.mktemp("study"), odd_vectors(80, 4)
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
