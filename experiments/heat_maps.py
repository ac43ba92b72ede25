"""Do the heat maps lie on the lesion, and do they rest on what was learnt?"""

import io
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from scipy.stats import sem, spearmanr
from typer import Option

from ciffnet.runs.folder import Run
from ciffnet.runtime import engines
from ciffnet_support.errors import InputError
from ciffnet_support.program import run_command
from ciffnet_support.terminal import show_table

_BLOB = 0.2  # the standard deviation of the fixed blob, as a share of the side


def heat_maps(
    run: Annotated[Path, Option(help="A run on records that have masks.")],
    fold: int = 0,
    images: Annotated[int, Option(min=2, help="Held-out images of each class.")] = 100,
) -> None:
    """Give the share of heat inside held-out masks, beside a blob in the centre and shuffled weights."""
    opened, rng = Run(run), np.random.default_rng(0)
    records = opened.find(opened.description.records)
    rows = records.rows[(records.rows["fold"] == fold) & (records.rows["mask_hash"] != "")]
    if rows.empty:
        raise InputError(f"Fold {fold} of {records.path} has no masks. Prepare the records with --masks.")
    rows = rows.sample(frac=1, random_state=0).groupby("target").head(images)
    engine = engines.start()
    from ciffnet.runs.networks import load_networks
    from ciffnet.runtime import heat_maps as drawing
    from ciffnet.runtime.passes import Passes

    passes = Passes(engine, opened.config.updated({"precision": "float32"}))
    places, side, [network] = rows.index.to_numpy(), drawing.SIDE, load_networks(opened, opened.trained(fold))
    masks = np.array([Image.open(io.BytesIO(records.mask(n))).resize((side, side)) for n in places]) / 255
    bell = np.exp(-0.5 * (np.linspace(-0.5, 0.5, side) / _BLOB) ** 2)
    maps = {"the model": drawing.heat_maps(passes, [network], records, places)}
    for name in "classifier", "backbone":  # From the top down, as in Adebayo et al. (2018).
        for variable in network.parts[name].weights:
            if len(variable.shape) > 1:
                variable.assign(rng.permutation(variable.numpy().ravel()).reshape(variable.shape))
        maps[f"shuffled down to the {name}"] = drawing.heat_maps(passes, [network], records, places)
    maps["a blob in the centre"] = np.broadcast_to(np.outer(bell, bell), masks.shape)
    maps["even heat"] = np.ones_like(masks)
    lines = []
    for name, heat in maps.items():
        inside = (heat * masks).sum(axis=(1, 2)) / np.maximum(heat.sum(axis=(1, 2)), 1e-30)
        shares = [inside[rows["target"] == label] for label in (1, 0)]
        pairs = zip(heat, maps["the model"], strict=True)
        alike = [spearmanr(a.ravel(), b.ravel())[0] for a, b in pairs if np.ptp(a) and np.ptp(b)]
        lines.append(
            [
                name,
                *(f"{one.mean():.2f} ± {sem(one):.2f}" for one in shares),
                f"{np.mean(alike):.2f}" if alike else "",
            ]
        )
    header = ["heat of", "in positives' masks", "in negatives' masks", "rank correlation with the model's"]
    show_table(header, lines, f"{len(rows)} held-out images; ± is the standard error")


if __name__ == "__main__":
    run_command(heat_maps)
