"""CIFF-Net's three phases (section III-G), as data. `trainer.py` runs any of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ciffnet.config import FEATURES, Config, Scope
from ciffnet.data.sampling import CachedFeatures, PatientGroups, Sampler, SingleImages
from ciffnet.layers.base import Tensor
from ciffnet.models.ciffnet import PHASE_1_LAYERS
from ciffnet.models.losses import ciffnet_loss
from ciffnet.training.initialization import initialize_classifier, initialize_fusion


@dataclass(frozen=True)
class Phase:
    """What a phase trains, on which batches, and with which defaults.

    Attributes:
        sampler: Draws its batches.
        epochs: The default number. With 0, the phase has nothing to train and repeats the one before it.
        learning_rate: The default.
        setting_groups: Which groups of settings affect it, besides those that affect every phase.
        frozen: The names of the layers that it does not train. It trains and stores all the others.
        copy_prefix: A new layer whose name has this prefix starts as a copy of the one named without it.
        initialize: Sets starting weights from the training set. It is given the trainer.
        loss: Gives each primary's loss, as `ciffnet_loss` does.
        trainer: A subclass of `Trainer`, if the phase needs one.
    """

    sampler: type[Sampler]
    epochs: int
    learning_rate: float
    setting_groups: tuple[Scope, ...]
    frozen: tuple[str, ...] = ()
    copy_prefix: str = ""
    initialize: Callable[[Any], None] | None = None
    loss: Callable[..., Tensor] = ciffnet_loss
    trainer: type | None = None

    @property
    def uses_extractor_settings(self) -> bool:
        """Whether `backbone_rate`, `mksa_rate` and `warmup_epochs` apply to it."""
        return "extractor" in self.setting_groups


PHASES = (
    # 1. The feature extractor learns from single images.
    Phase(
        SingleImages,
        epochs=15,
        learning_rate=1e-3,
        setting_groups=("extractor",),
        initialize=initialize_classifier,
    ),
    # 2. The fusion learns from the frozen extractor's cached features.
    Phase(
        CachedFeatures,
        epochs=20,
        learning_rate=1e-3,
        setting_groups=("fusion",),
        frozen=PHASE_1_LAYERS,
        initialize=initialize_fusion,
    ),
    # 3. Everything is fine-tuned on groups of one patient's images.
    Phase(
        PatientGroups,
        epochs=5,
        learning_rate=1e-5,
        setting_groups=("fusion", "fine-tuning"),
        copy_prefix="context_",
    ),
)


def phases_of(config: Config) -> tuple[Phase, ...]:
    """Return the phases of the config's architecture."""
    if config.architecture != "ciff-net":
        from ciffnet.training import rivals

        return rivals.PHASES[config.architecture]
    if config.backbone == FEATURES:  # There is no extractor to fine-tune.
        return *PHASES[:2], replace(PHASES[2], epochs=0)
    return PHASES


def settings_of_phase_1(config: Config) -> list[str]:
    """Return the settings that decide phase 1's result, which a run shares with its `--init-from`."""
    scopes: list[Scope] = ["every phase", *phases_of(config)[0].setting_groups]
    return Config.names(resumable=False, scopes=[*scopes, "cache"] if config.freeze_backbone else scopes)
