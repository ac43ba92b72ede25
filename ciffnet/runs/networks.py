"""A run's networks, from its files."""

from collections.abc import Mapping

import keras
import numpy as np
from filelock import FileLock
from pydantic import ValidationError

from ciffnet.models import architectures
from ciffnet.models.backbone_spec import BackboneSpec
from ciffnet.models.backbones import fetch_configured, freeze_statistics, rebuild_backbone
from ciffnet.models.network import Network, is_backbone
from ciffnet.runs import weights
from ciffnet.runs.folder import WEIGHTS, Run, lock_path
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import write_json


def _first_stage_stores_backbone(run: Run) -> bool:
    first = architectures.stages_of(run.config)[0]
    return "backbone" in first.trains and not run.config.freeze_backbone


def _keeps_starting_weights(run: Run, backbone: keras.Model) -> bool:
    """Random weights need no file where phase 1 replaces them all, and nor does a backbone that has none."""
    return bool(backbone.weights) and (run.config.weights != "none" or not _first_stage_stores_backbone(run))


def store_backbone(run: Run) -> None:
    """Fetch the starting weights once, so that every fold and every later command has the same."""
    with FileLock(lock_path(run.path, "run")):
        if run.backbone_spec.exists():
            return
        keras.utils.set_random_seed(run.config.seed)
        known = run.description.records
        backbone, spec = fetch_configured(run.config, known.features, known.feature_names)
        if _keeps_starting_weights(run, backbone):
            weights.save(run.backbone_weights, weights.snapshot(weights.named({"backbone": backbone})))
        write_json(run.backbone_spec, spec.model_dump())


def read_spec(run: Run) -> BackboneSpec:
    try:
        return BackboneSpec.model_validate_json(run.backbone_spec.read_bytes())
    except (FileNotFoundError, ValidationError):
        raise InputError(f"{run.backbone_spec} is missing or damaged.") from None


def starting_backbone(run: Run) -> keras.Model:
    """The backbone before any training: pretrained, or random where the run has no weights for it."""
    backbone, path = rebuild_backbone(read_spec(run)), run.backbone_weights
    if _keeps_starting_weights(run, backbone):
        weights.restore(weights.named({"backbone": backbone}), weights.load(path), path)
    return backbone


def load_network(run: Run, fold: int, phases: int, frozen: keras.Model | None = None) -> Network:
    """The network after so many `phases`, each of which stored only the parts that it trained.

    A run with a frozen backbone gets the `frozen` one, which folds share, or None to work on cached maps.
    """
    spec, backbone = read_spec(run), frozen
    if not run.config.freeze_backbone:
        backbone = (
            rebuild_backbone(spec) if phases and _first_stage_stores_backbone(run) else starting_backbone(run)
        )
    network = architectures.find(run.config.architecture)(run.config, spec, backbone, run.description.inputs)
    for _ in range(phases):
        network.grow()
        path = run.phase(fold, network.phase) / WEIGHTS
        weights.restore(weights.named(network.trained_parts), run.phase_weights(fold, network.phase), path)
    return network


def inherit(network: Network, run: Run, fold: int) -> bool:
    """In a run that fine-tunes another, give its weights to the parts that this stage is first to train.

    Return whether the stage has been trained before.
    """
    if not run.description.fine_tunes:
        return False
    path = run.start(fold)
    arrays = weights.load(path)
    stored = set(map(weights.group_of, arrays))
    trained_earlier = {part for stage in network.stages[: network.phase - 1] for part in stage.trains}
    inherited = [name for name in network.trained_parts if name in stored - trained_earlier]

    def parents(name: str) -> list[np.ndarray]:
        return list(weights.matched(weights.named({name: network.parts[name]}), arrays, path).values())

    for name in inherited:
        values = parents(name)
        if name.startswith("context_"):
            # The earlier phases have adapted the primary's extractor to the new records. The context's has
            # waited meanwhile, so it is given the same change.
            primary = name.removeprefix("context_")
            moved = zip(values, network.parts[primary].get_weights(), parents(primary), strict=True)
            values = [own + (now - before) for own, now, before in moved]
        network.parts[name].set_weights(values)
    for name, part in network.trained_parts.items():
        if name in stored and is_backbone(name):
            freeze_statistics(part)  # New statistics would shift the features under all that follows.
    return bool(inherited)


def load_networks(run: Run, chosen: Mapping[int, int], controls: bool = False) -> list[Network]:
    """Load networks that take what the records hold.

    Args:
        run: The run.
        chosen: The phase to load of each fold.
        controls: Whether to load what the verdict compares them with, too.

    Returns:
        A network for each fold. With `controls`, the control's follow, and then those of phase 1.
    """
    frozen = starting_backbone(run) if run.config.freeze_backbone else None
    wanted = [(run, chosen)]
    if controls:
        wanted += [(Run(run.control), chosen), (run, dict.fromkeys(chosen, run.phases[0]))]
    return [load_network(one, fold, phase, frozen) for one, own in wanted for fold, phase in own.items()]
