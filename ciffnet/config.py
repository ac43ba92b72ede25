"""A run's settings. docs/reference.md explains each."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from tfrecords_tools import limits
from tfrecords_tools.errors import InputError, listing

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
APPLICATIONS = (
    *(f"efficientnet-b{n}" for n in range(8)),
    *(f"efficientnetv2-{n}" for n in ("b0", "b1", "b2", "b3", "s", "m", "l")),
    *(f"convnext-{n}" for n in ("tiny", "small", "base", "large", "xlarge")),
    *("densenet121", "resnet50", "vgg16"),
)
LARGEST_CONTEXT = 1000

# Settings that may differ between two commands on one run. Each change is recorded.
ADJUSTABLE = frozenset(
    {"epochs", "batch_size", "accumulate", "precision", "xla", "memory_gb", "cpu_replicas", "cache_dir"}
)
# Settings that a run shares with the one whose phase 1 it starts from.
INHERITED = ("backbone", "weights", "size", "freeze_backbone", "mksa", "comparator", "monitor", "withhold")


class Config(BaseModel):
    """Everything that decides a run's result. Unknown keys and values out of range are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Extractor
    backbone: str = "efficientnet-b3"
    weights: str = "imagenet"
    size: Annotated[int, Field(ge=limits.SMALLEST_SIZE, le=limits.LARGEST_SIZE)] | None = None
    freeze_backbone: bool = False
    shared_extractor: bool = False
    mksa: bool = True
    comparator: Literal["none", "se", "cbam"] = "none"
    # Fusion
    cff: bool = True
    ccff: bool = True
    bfus: Annotated[int, Field(ge=1, le=16)] = 3
    width: Annotated[int, Field(ge=4, le=8192)] = 256
    residual: bool = True
    dropout: Rate = 0.0
    context: Annotated[int, Field(ge=1, le=LARGEST_CONTEXT)] = 10
    context_dropout: Rate = 0.1
    missing_context: Literal["mask", "black"] = "mask"
    # Schedule
    epochs: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (15, 20, 5)
    learning_rates: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1e-3, 1e-4, 1e-5)
    batch_size: Annotated[int, Field(ge=1, le=8192)] = 32
    warmup_epochs: NonNegativeInt = 0
    backbone_rate: PositiveFloat = 1.0
    mksa_rate: PositiveFloat = 1.0
    plateau_factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    plateau_patience: NonNegativeInt = 2
    monitor: Literal["inner", "train", "fold"] = "inner"
    withhold: Share = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    # Loss
    primary_weight: Share = 0.8
    imbalance: Literal["none", "weights", "oversample", "focal"] = "none"
    positive_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    focal_gamma: Annotated[float, Field(ge=0)] = 2.0
    # Augmentation
    flip: bool = True
    rotation: Annotated[float, Field(ge=0, le=180)] = 180.0
    shift: Rate = 0.1
    zoom: Rate = 0.15
    views: Annotated[int, Field(ge=1, le=64)] = 4
    # Hardware
    precision: Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"] = "auto"
    xla: bool | Literal["auto"] = "auto"
    memory_gb: PositiveFloat | Literal["auto"] = "auto"
    accumulate: PositiveInt = 1
    cpu_replicas: Annotated[int, Field(ge=1, le=64)] = 1
    cache_dir: str = ""

    @property
    def uses_context(self) -> bool:
        return self.cff or self.ccff

    @property
    def only_averages(self) -> bool:
        """Whether the backbone's map is averaged with nothing learnt on the way."""
        return not self.mksa and self.comparator == "none"

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, or an InputError that names the bad setting."""
        for key in changes:
            if key not in type(self).model_fields:
                close = difflib.get_close_matches(key, type(self).model_fields, 1)
                raise InputError(
                    f"There is no setting {key!r}." + (f" Did you mean {close[0]!r}?" if close else "")
                )
        merged = self.model_dump() | dict(changes)
        if merged["backbone"] == "tiny" and merged["weights"] == "imagenet":
            merged["weights"] = "none"  # tiny has no pretrained weights
        try:
            return type(self)(**merged)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            three = key in ("epochs", "learning_rates") and fault["type"] in (
                "missing",
                "too_long",
                "tuple_type",
            )
            reason = "needs three values, one for each phase" if three else fault["msg"]
            raise InputError(f"Bad setting {key} = {merged[key]!r}: {reason}.") from None


def check_backbone(config: Config) -> None:
    """Refuse a backbone or weights that cannot be found, before any slow work."""
    name, weights = config.backbone, config.weights
    known = (*APPLICATIONS, "tiny")
    if name not in known and "://" not in name and not Path(name).is_dir():
        raise InputError(
            f"Unknown backbone {name!r}. Use {listing(known, len(known))}, hf://OWNER/NAME or a "
            "KerasHub preset folder."
        )
    if weights == "noisy-student" and not (name in known and name.startswith("efficientnet-")):
        raise InputError(f"Noisy-student weights exist for efficientnet-b0 to -b7 only, not for {name}.")
    if weights not in ("imagenet", "noisy-student", "none") and not Path(weights).is_file():
        raise InputError(f"--weights {weights}: not imagenet, noisy-student, none or a file that exists.")


def read_settings(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"The config file {path} does not exist.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """Read `--set KEY=VALUE` flags. Pydantic turns the text into each setting's type."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set needs KEY=VALUE, such as cff=false, not {pair!r}.")
        per_phase = key in ("epochs", "learning_rates")
        settings[key] = (
            [part.strip() for part in value.strip("[]").split(",")] if per_phase else value.strip("'\"")
        )
    return settings
