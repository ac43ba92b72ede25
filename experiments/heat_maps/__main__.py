from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from scipy.stats import sem
from typer import Option

from ciffnet import backend
from ciffnet.runs.folder import Run
from experiments.heat_maps import measures
from experiments.heat_maps.lesions import Lesions, Part, held_out
from experiments.heat_maps.verdict import RIVALS, Scores, interval, misses
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say, show_table

if TYPE_CHECKING:
    from experiments.heat_maps.methods import Methods

_SHUFFLED = 16  # lesions, which is enough to tell a rank correlation near 0 from one near 1
_LEGEND = """share: of the heat, in the masks of lesions moved off the centre.
pointing: how often the hottest place is in those masks.
unmoved: the share, on the lesions as they are stored.
deletion: on those, the mean fall of the logit without the hottest 10% and 30%.
± is the standard error."""


def heat_maps(
    run: Annotated[Path, Option(help="A run on records that have masks.")],
    fold: int = 0,
    images: Annotated[int, Option(min=2, help="Held-out images of each class, at most.")] = 100,
    method: Annotated[list[str] | None, Option(help="Repeatable. Without it, the pages' own.")] = None,
    part: Annotated[
        Part, Option(help="Of the fold. Compare methods on one, and report the other.")
    ] = "report",
) -> None:
    """Measure heat maps against a central blob, random heat and darkness, and under shuffled weights."""
    opened, rng = Run(run), np.random.default_rng(0)
    records = opened.find(opened.description.records)
    engine = backend.start()
    from ciffnet.inference.heat_maps import SIDE
    from ciffnet.inference.passes import Passes
    from ciffnet.runs.networks import load_networks
    from experiments.heat_maps.methods import OURS, Methods, checked

    names = checked(method or [OURS])
    passes = Passes(engine, opened.config.updated({"precision": "float32"}))
    [network] = load_networks(opened, opened.trained(fold))
    scores = Scores({}, {})
    for moved in True, False:
        lesions = held_out(records, fold, part, images, moved, network.spec.size, SIDE)
        methods = Methods(passes, network, network.metadata.of(records)[lesions.rows])
        signed = methods.maps(names, lesions.images) | measures.baselines(lesions.images, SIDE, rng)
        heat = {name: np.maximum(one, 0) for name, one in signed.items()}
        found = _places(lesions, heat) if moved else _falls(lesions, heat, methods, rng)
        for measure, by_map in found.items():
            scores.positive[measure] = lesions.positive
            for name, values in by_map.items():
                scores.of.setdefault(name, {})[measure] = values
    _show_scores(scores)
    for name in names:
        _show_gains(scores, name)
    some = rng.permutation(len(lesions.rows))[:_SHUFFLED]
    methods = Methods(passes, network, methods.metadata[some])
    _show_shuffled(methods, lesions.images[some], {name: heat[name][some] for name in names}, rng)


def _places(lesions: Lesions, heat: dict[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    return {
        "share": {name: measures.share_inside(one, lesions.masks) for name, one in heat.items()},
        "pointing": {name: measures.points_inside(one, lesions.masks) for name, one in heat.items()},
    }


def _falls(
    lesions: Lesions, heat: dict[str, np.ndarray], methods: "Methods", rng: np.random.Generator
) -> dict[str, dict[str, np.ndarray]]:
    whole, falls = methods.logits(lesions.images), {}
    tie_breaker = measures.random_heat(len(whole), lesions.masks.shape[1], rng)
    for name, one in heat.items():
        holes = (measures.hottest(one, share, tie_breaker) for share in measures.DELETED)
        without = [methods.logits(measures.deleted(lesions.images, some)) for some in holes]
        falls[name] = whole - np.mean(without, axis=0)
    return {"unmoved": _places(lesions, heat)["share"], "deletion": falls}


def _mean(values: np.ndarray) -> str:
    return f"{values.mean():.2f} ± {sem(values):.2f}" if len(values) > 1 else ""


def _show_scores(scores: Scores) -> None:
    for title, label in ("Positives", True), ("Negatives", False):
        chosen = {measure: positive == label for measure, positive in scores.positive.items()}
        header = ["heat of", *(f"{measure} (n = {some.sum()})" for measure, some in chosen.items())]
        lines = [
            [name, *(_mean(own[measure][some]) for measure, some in chosen.items())]
            for name, own in scores.of.items()
        ]
        show_table(header, lines, title)
    say(_LEGEND)


def _show_gains(scores: Scores, method: str) -> None:
    lines = []
    for measure, rivals in RIVALS.items():
        for rival in rivals:
            gains = scores.gains(method, rival, measure)
            cells = [
                "{:+.2f} ({:+.2f} to {:+.2f})".format(some.mean(), *interval(some))
                for some in (gains, gains[scores.positive[measure]])
            ]
            lines.append([measure, rival, *cells])
    show_table(["in", "over", "all", "positives"], lines, f"The paired gains of {method}, with 95% intervals")
    missed = misses(scores, method)
    say(f"It does not beat {', '.join(missed)}." if missed else "It beats them all.")


def _show_shuffled(
    methods: "Methods", images: np.ndarray, heat: dict[str, np.ndarray], rng: np.random.Generator
) -> None:
    """Shuffle the network's weights from the top down, as in Adebayo et al. (2018). They stay shuffled."""
    lines = []
    for part in "classifier", "backbone":
        for variable in methods.network.parts[part].weights:
            if len(variable.shape) > 1:
                variable.assign(rng.permutation(variable.numpy().ravel()).reshape(variable.shape))
        shuffled = methods.maps(list(heat), images)
        alike = [measures.rank_correlations(heat[name], np.maximum(shuffled[name], 0)) for name in heat]
        lines.append([part, *map(_mean, alike)])
    show_table(["shuffled down to the", *heat], lines, "Rank correlation with the model's own map")


if __name__ == "__main__":
    run_command(heat_maps)
