"""The four other systems of the paper's Table II. Each module's `build` is like CIFF-Net's.

The paper's citations were matched by description. All four have our augmentation, validation and schedules,
and Adam at the authors' learning rates, but not the authors' decays or AMSGrad. One logit stands for a
softmax over two classes. At the default `width`, their layers are as wide as the authors'. Their phases are
in `training/rivals.py`.
"""

from importlib import import_module
from types import ModuleType

from ciffnet.config import Config
from tfrecords_tools._support.errors import InputError, listing

NAMES = ("ci-net", "taxonomies", "l-cnn", "mb-dcnn")
_UNSUPPORTED = (
    "freeze_backbone", "comparator", "depths", "metadata", "inputs", "diagnosis_weight", "probe",
    "mixup", "fusion",
)  # fmt: skip


def module_of(config: Config) -> ModuleType:
    """Import the module of the config's architecture, which must be a rival."""
    return import_module(f"{__name__}.{config.architecture.replace('-', '_')}")


def check_settings(config: Config) -> None:
    """Refuse an unknown architecture, and any setting that a rival would ignore."""
    if config.architecture == "ciff-net":
        return
    if config.architecture not in NAMES:
        raise InputError(
            f"Unknown architecture {config.architecture!r}. Use {listing(('ciff-net', *NAMES))}."
        )
    unsupported = (*_UNSUPPORTED, "loss") if config.architecture == "taxonomies" else _UNSUPPORTED
    if changed := [key for key in unsupported if getattr(config, key) != getattr(Config(), key)]:
        raise InputError(f"{config.architecture} trains on images, and has no use for {listing(changed)}.")
