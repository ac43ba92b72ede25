"""A run's complete settings: the given ones over the defaults for its records and its architecture."""

from collections.abc import Mapping
from typing import Any

from ciffnet.config import AUGMENTATIONS, FEATURES, Config
from ciffnet.models import rivals
from ciffnet.training.phases import phases_of
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.records import Records
from tfrecords_tools.tables.columns import column_key, find_columns, matching

# Without images there is nothing to encode or augment, so these settings are fixed.
_WITHOUT_IMAGES: dict[str, Any] = {
    "backbone": FEATURES,
    "weights": "none",
    "size": None,
    "freeze_backbone": True,
    "mksa": False,
    "comparator": "none",
    "depths": 0,
    "beside": (),
    "views": 1,
    **dict.fromkeys(AUGMENTATIONS, False),
}

# Adam's first steps move every weight by the whole learning rate, which would undo the probe's fit.
_LEARNING_RATE_AFTER_PROBE = 1e-4


def resolve_settings(
    records: Records, base: Config | None, settings: Mapping[str, Any], first_learning_rate: float | None
) -> Config:
    """Complete a command's settings.

    Args:
        records: The run's records.
        base: The settings of the run that it resumes or starts from, which take the place of the defaults.
        settings: Those that the command gives.
        first_learning_rate: That of a user's optimiser. The first phase that has epochs gets it, and the
            others keep their proportion to that phase's.

    Returns:
        A config with a size for any images, and with a number of epochs and a learning rate for each phase.
    """
    config = (base or _defaults(records, settings)).updated(settings)
    if records.manifest.size:
        config = config.updated({"size": config.size or records.manifest.size})
    elif unused := [key for key, value in _WITHOUT_IMAGES.items() if getattr(config, key) != value]:
        held = "features" if records.manifest.features else "no images"
        raise InputError(
            f"{records.path} holds {held}, so these have no use: {listing(unused)}. Leave them out."
        )
    if records.manifest.is_table_only and not config.inputs:
        raise InputError(f"{records.path} holds only columns, so the setting inputs needs at least one.")
    rivals.check_settings(config)

    phases = phases_of(config)
    for key in "epochs", "learning_rates":
        if (given := getattr(config, key)) and len(given) != len(phases):
            raise InputError(f"Bad setting {key} = {given}: needs {len(phases)} values, one for each phase.")
    epochs = [count if phase.epochs else 0 for count, phase in zip(config.epochs, phases, strict=False)]
    epochs = epochs or [phase.epochs for phase in phases]
    if lacks_siblings(config, records):
        epochs[1:] = [0, 0]
    rates = list(config.learning_rates) or [phase.learning_rate for phase in phases]
    if config.probe and not config.learning_rates:
        rates[0] = _LEARNING_RATE_AFTER_PROBE
    if first_learning_rate:
        first = next((rate for rate, count in zip(rates, epochs, strict=True) if count), rates[0])
        rates = [float(f"{rate * first_learning_rate / first:.6g}") for rate in rates]
    return with_inputs_listed(config.updated({"epochs": epochs, "learning_rates": rates}), records)


def lacks_siblings(config: Config, records: Records) -> bool:
    """Whether the later phases are skipped, because they are there for context and no lesion has any."""
    return config.checks_phases and config.has_context and records.manifest.patients == len(records)


def with_inputs_listed(config: Config, records: Records) -> Config:
    """Replace `inputs` by the sorted keys of the columns that it means, so that equal choices are equal."""
    try:
        found = find_columns(
            config.inputs, records.manifest.kept, "inputs =", f"the kept columns of {records.path}"
        )
    except InputError as error:
        raise InputError(f"{error} To store another, repeat `prepare` with --keep COLUMN.") from None
    return config.updated({"inputs": sorted(map(column_key, found))})


def _defaults(records: Records, settings: Mapping[str, Any]) -> Config:
    manifest = records.manifest
    if manifest.size:
        given = Config().updated(settings)
        if given.architecture != "ciff-net":
            return Config()
        return Config(contrast=True, probe=given.weights not in ("none", "own"))
    inputs: tuple[str, ...] = ()
    if manifest.is_table_only:
        inputs = Config().updated(settings).inputs or tuple(manifest.kept)
    dimensions = manifest.features or len(
        {name for wanted in inputs for name in matching(wanted, manifest.kept)}
    )
    return Config(
        **_WITHOUT_IMAGES,
        inputs=inputs,
        probe=True,
        contrast=True,
        width=64,
        dropout=round(min(dimensions / 1024, 0.5), 2),  # On a few features, dropout is only noise.
        batch_size=min(max((len(records) - manifest.unlabelled) // 100, 32), 256),
        epochs=(0, 12, 0),
        learning_rates=(1e-4, 3e-3, 1e-5),
        schedule="cosine",
        weight_decay="auto",
        precision="float32",
    )
