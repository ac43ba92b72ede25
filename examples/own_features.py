"""Add patient context to the features of a model from another framework.

    python examples/own_features.py [FOLDER]

The features here come from scikit-learn. Those of a PyTorch model go the same way, as
`model(images).detach().numpy()`. If that model learnt from these labels, its features must be out of fold.
It runs on generated patients, so its figures say nothing about skin.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.decomposition import PCA

from ciffnet import api
from ciffnet.data.synthetic import generate

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own-features")
train = pd.read_csv(generate(folder / "train", patients=200))
new = pd.read_csv(generate(folder / "new", patients=2, seed=1, prefix="NEW")).drop(columns="target")


def pixels_of(table: pd.DataFrame, images: Path) -> np.ndarray:
    return (
        np.stack([np.asarray(Image.open(images / f"{name}.jpg")).ravel() for name in table["image_name"]])
        / 255
    )


# An array of features has a row for each row of the table, in its order.
encoder = PCA(12, random_state=0)
features = encoder.fit_transform(pixels_of(train, folder / "train/images"))
records = api.prepare(features=features, table=train, out=folder / "records", folds=2)
run = api.train(records.path, folder / "run", controls=True)
print(api.evaluate(run.path)["verdict"]["sentence"])

scores = api.predict(run.path, features=encoder.transform(pixels_of(new, folder / "new/images")), table=new)
print(scores.nlargest(3, "target"))
