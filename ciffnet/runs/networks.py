"""A run's networks, from its files."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import keras
from filelock import FileLock
from pydantic import ValidationError

from ciffnet.config import FEATURES
from ciffnet.models.backbones import fetch_backbone, rebuild_backbone
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.builders import build_network, seeded
from ciffnet.models.network import Network
from ciffnet.runs import weights
from ciffnet.runs.folder import WEIGHTS, Run, lock_path
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import write_json


def store_backbone(run: Run, own: keras.Model | None) -> None:
    """Fetch the backbone once, so that every fold and every later command starts from the same weights.

    Args:
        run: The run, which may have its backbone already.
        own: The user's model, if they gave one.
    """
    with FileLock(lock_path(run.path, "run")):
        if run.backbone_spec.exists():
            return
        if run.config.backbone == FEATURES:
            records = run.description.records
            spec = BackboneSpec.of_features(records.features, records.feature_names)
        else:
            with seeded(run.config.seed):
                backbone, spec = fetch_backbone(run.config, own)
            if _keeps_starting_weights(run, backbone):
                weights.save(run.backbone_weights, weights.snapshot(weights.named({"backbone": backbone})))
        write_json(run.backbone_spec, spec.model_dump())


def _keeps_starting_weights(run: Run, backbone: keras.Model) -> bool:
    """Random weights need no file where phase 1 replaces them all, and nor does a backbone that has none."""
    return bool(backbone.weights) and (run.config.weights != "none" or run.config.freeze_backbone)


def read_spec(run: Run) -> BackboneSpec:
    try:
        return BackboneSpec.model_validate_json(run.backbone_spec.read_bytes())
    except (FileNotFoundError, ValidationError):
        raise InputError(f"{run.backbone_spec} is missing or damaged.") from None


def starting_backbone(run: Run, name: str = "backbone") -> keras.Model:
    """Build the backbone as it was before any training: pretrained, or random if the run has no weights."""
    spec, path = read_spec(run), run.backbone_weights
    with _deferring_initializers(run, spec):
        backbone = rebuild_backbone(spec, name)
        if _keeps_starting_weights(run, backbone):
            weights.start_from(weights.named({"backbone": backbone}), weights.load(path), path)
    return backbone


def _deferring_initializers(run: Run, spec: BackboneSpec) -> AbstractContextManager[object]:
    """Give new variables no values until the context ends, so that stored ones can replace random ones.

    Keras then allows no variable to be made from an array, as other people's layers may do.
    """
    is_ours = not (run.config.fusion or any(one.custom or one.hub_class for one in (spec, *spec.beside)))
    return keras.StatelessScope() if is_ours else nullcontext()


def load_network(run: Run, fold: int, phase: int) -> Network:
    """Load a finished phase's network. Under `freeze_backbone` it has no backbone, and takes feature maps."""
    spec, built_as = read_spec(run), (run.summary(fold, phase) or {}).get("model_of_phase", phase)
    arrays, path = run.weights_after(fold, phase), run.phase(fold, phase) / WEIGHTS
    with _deferring_initializers(run, spec):
        network = build_network(
            run.config, spec, run.description.inputs, lambda name: rebuild_backbone(spec, name), built_as
        )
        weights.start_from(weights.named(network.layers), arrays, path)
    return network


def load_networks(run: Run, chosen: Mapping[int, int], controls: bool = False) -> list[Network]:
    """Load networks that take what the records hold.

    Args:
        run: The run.
        chosen: The phase to load of each fold.
        controls: Whether to load what the verdict compares them with, too.

    Returns:
        A network for each fold. With `controls`, the control's follow, and then those of phase 1.
    """
    is_frozen = run.config.freeze_backbone and run.config.backbone != FEATURES
    frozen = starting_backbone(run) if is_frozen else None
    wanted = [(run, chosen)]
    if controls:
        wanted += [(Run(run.control), chosen), (run, dict.fromkeys(chosen, run.phases[0]))]
    networks = (load_network(one, fold, phase) for one, own in wanted for fold, phase in own.items())
    return [replace(network, frozen_backbone=frozen) for network in networks]
