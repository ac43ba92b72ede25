"""Train CIFF-Net end to end with Keras's own `fit`, on batches from `api.dataset`.

    python examples/keras_fit.py [FOLDER]

It runs on generated patients, so its figures say nothing about skin.
"""

import sys
from pathlib import Path
from typing import Any

import keras

from ciffnet import api
from ciffnet.data.synthetic import generate
from ciffnet.models import CompoundLoss, build_ciffnet

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/keras-fit")
table = generate(folder / "data", patients=100)
records = api.prepare(folder / "data/images", table, folder / "records", size=32, folds=4)

# The model and its batches take the same settings. With `contrast`, the model need not learn to subtract.
settings: dict[str, Any] = {
    "backbone": "tiny",
    "size": 32,
    "width": 32,
    "shared_extractor": True,
    "contrast": True,
}
keras.utils.set_random_seed(0)
model = build_ciffnet(**settings)
model.summary()

model.compile(
    keras.optimizers.Adam(1e-3),
    loss=CompoundLoss(primary_weight=0.8),
    metrics={"logit": keras.metrics.AUC(from_logits=True, name="auc")},
)
model.fit(api.dataset(records.path, fold=0, split="train", **settings), epochs=10, verbose=2)

held_out = api.dataset(records.path, fold=0, split="test", **settings)
print(f"Held-out AUC: {model.evaluate(held_out, verbose=0, return_dict=True)['logit_auc']:.3f}")
