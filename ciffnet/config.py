"""A run's settings. The table in docs/reference.md is made from their declarations."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, listing

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=limits.SMALLEST_SIZE, le=limits.LARGEST_SIZE)]
Precision = Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"]
APPLICATIONS = (
    *(f"efficientnet-b{n}" for n in range(8)),
    *(f"efficientnetv2-{n}" for n in ("b0", "b1", "b2", "b3", "s", "m", "l")),
    *(f"convnext-{n}" for n in ("tiny", "small", "base", "large", "xlarge")),
    *("densenet121", "resnet50", "vgg16"),
)
Statistic = Literal["class", "mean", "centre", "spread"]
AUGMENTATIONS = ("flip", "rotation", "shift", "zoom", "colour_jitter", "coarse_dropout")
LARGEST_CONTEXT = 1000
DEFAULT_SCORING_CONTEXT = 32
MOST_TEST_TIME_VIEWS = 8  # the flips and quarter turns
FEATURES = "features"  # stands in the place of a backbone's name where the records hold no images
CUSTOM_BACKBONE = "custom:"  # begins the name of a backbone that was given as a Keras model
# The settings that hold a user's Keras object, in the form that `keras.saving.serialize_keras_object` gives.
CUSTOM_PARTS = ("fusion", "loss", "optimizer")
# The settings that take the context out of a model. Its control differs from it in these alone.
WITHOUT_CONTEXT: dict[str, Any] = {"cff": False, "ccff": False, "fusion": None}

# Which phases a setting affects. Each phase says which of "extractor", "fusion" and "fine-tuning" it reads.
Scope = Literal["every phase", "extractor", "fusion", "fine-tuning", "cache", "each its own", "hardware"]


def _setting(default: Any, scope: Scope, meaning: str, resumable: bool = False, **limits: Any) -> Any:
    """A `resumable` setting may differ between two commands on one run. Each such change is recorded."""
    return Field(
        default, description=meaning, json_schema_extra={"scope": scope, "resumable": resumable}, **limits
    )


def _structure(default: Any, scope: Scope, meaning: str, **limits: Any) -> Any:
    """A setting that shapes the model itself, so that a run which fine-tunes it must keep it."""
    field = _setting(default, scope, meaning, **limits)
    field.json_schema_extra["structure"] = True
    return field


class Config(BaseModel):
    """Everything that decides a run's result. Unknown keys and values out of range are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    architecture: str = _structure(
        "ciff-net", "every phase", "The model: `ciff-net`, or one of its [rivals](method.md#the-rivals)"
    )
    backbone: str = _structure(
        "efficientnet-b3",
        "every phase",
        "The network that reads the images. The manual's reference lists the [backbones](#backbones)",
    )
    weights: str = _structure(
        "noisy-student",
        "every phase",
        "The backbone's starting weights: `noisy-student`, `imagenet`, `none` or a file. Only "
        "`efficientnet-b0` to `-b7` have `noisy-student`. Others default to `imagenet`, and your own "
        "backbone to `own`",
    )
    size: Side | None = _structure(
        None, "every phase", "The side of the images that the model sees. The default is that of the records"
    )
    freeze_backbone: bool = _structure(
        False, "every phase", "Never train the backbone, so that its outputs can be cached"
    )
    shared_extractor: bool = _structure(
        False, "fine-tuning", "Use one backbone for a lesion and for its siblings, instead of two copies"
    )
    mksa: bool = _structure(
        True, "every phase", "Pool the backbone's feature map with MKSA. If false, it is averaged"
    )
    comparator: Literal["none", "se", "cbam"] = _structure(
        "none", "every phase", "Add an `se` or `cbam` attention block after the backbone, as in Table II"
    )
    depths: int = _structure(
        0,
        "every phase",
        "Also pool features from this many depths of the backbone: its last feature maps, or evenly spaced "
        "blocks of a transformer",
        ge=0,
        le=9,
    )
    pooling: tuple[Statistic, ...] = _structure(
        get_args(Statistic),
        "every phase",
        "What is pooled at each of those depths: the class token, the mean, the mean of the centre, and the "
        "standard deviation",
    )
    beside: tuple[str, ...] = _structure(
        (),
        "every phase",
        "More pretrained backbones, whose features are pooled at the same `depths` and joined",
    )
    metadata: bool = _structure(False, "every phase", "Give the model age, sex and site as inputs")
    inputs: tuple[str, ...] = _structure(
        (),
        "every phase",
        "Give the model these columns from `prepare --keep`, by name or by a pattern such as `tbp_*`",
    )
    metadata_dropout: Rate = _setting(
        0.1, "every phase", "The chance that each such input is hidden in training"
    )
    diagnosis_weight: float = _setting(
        0.0, "extractor", "The loss weight of a second head, which predicts the diagnosis", ge=0
    )
    probe: bool = _setting(
        False,
        "extractor",
        "Start the classifier as a [logistic regression](method.md#the-probe). Unless it is set, `train` "
        "turns it on for a pretrained backbone",
    )

    cff: bool = _structure(True, "fusion", "Use CFF, which fuses the siblings' features")
    ccff: bool = _structure(
        True,
        "fusion",
        "Use CCFF, which compares the lesion with each sibling. Without `cff`, `ccff` and `fusion`, the "
        "model has no context",
    )
    contrast: bool = _structure(
        False,
        "fusion",
        "Also give CCFF's branch each feature's distance from the siblings' mean. It is not in the paper. "
        "Unless it is set, `train` turns it on",
    )
    fusion: dict[str, Any] | None = _structure(
        None, "fusion", "[Your own layer](extending.md), in the place of CFF, CCFF and `contrast`"
    )
    bfus: int = _structure(3, "fusion", "The number of BFUs in CCFF's cascade", ge=1, le=16)
    width: int = _structure(
        256, "fusion", "The width of the fusion's layers, or of a rival's own", ge=4, le=8192
    )
    residual: bool = _structure(True, "fusion", "Add the fusion's logit to phase 1's")
    dropout: Rate = _setting(0.0, "every phase", "The dropout rate on the images' feature vectors")
    context: int = _setting(
        10, "fusion", "The most siblings that a lesion gets in training", ge=1, le=LARGEST_CONTEXT
    )
    scoring_context: int = _setting(
        DEFAULT_SCORING_CONTEXT,
        "fusion",
        "The most siblings that a lesion gets in scoring. It equals `context` if you set that, or with "
        "`missing_context=black`",
        ge=1,
        le=LARGEST_CONTEXT,
    )
    context_dropout: Rate = _setting(0.1, "fusion", "The chance that each sibling is dropped in training")
    missing_context: Literal["mask", "black"] = _structure(
        "mask",
        "fusion",
        "A missing sibling is masked out with `mask`. With `black`, it is a black image with label 0, as in "
        "the paper",
    )

    epochs: tuple[NonNegativeInt, ...] = _setting(
        (), "each its own", "The epochs of each phase. CIFF-Net's default is 15, 20, 5", True
    )
    learning_rates: tuple[PositiveFloat, ...] = _setting(
        (),
        "each its own",
        "The learning rate of each phase. CIFF-Net's default is 1e-3 (1e-4 with `probe`), 1e-3, 1e-5",
    )
    batch_size: int = _setting(32, "every phase", "Lesions per step, over all devices", True, ge=1, le=8192)
    optimizer: dict[str, Any] | None = _setting(
        None, "every phase", "[Your own optimiser](extending.md), in the place of Adam"
    )
    warmup_epochs: NonNegativeInt = _setting(
        0, "extractor", "The backbone is frozen for this many first epochs"
    )
    backbone_rate: PositiveFloat = _setting(1.0, "extractor", "A factor on the backbone's learning rate")
    mksa_rate: PositiveFloat = _setting(1.0, "extractor", "A factor on MKSA's learning rate")
    weight_decay: NonNegativeFloat | Literal["auto"] = _setting(
        0.0,
        "every phase",
        "The kernels' weight decay, as in AdamW. `auto` is stronger where a fold has fewer positives",
    )
    weight_average: Rate = _setting(
        0.0, "every phase", "Above 0, keep the weights' moving average with this momentum"
    )
    schedule: Literal["plateau", "cosine"] = _setting(
        "plateau", "every phase", "Lower the learning rate on a `plateau`, or along a `cosine` to 0"
    )
    ramp: Rate = _setting(
        0.1, "every phase", "The first part of the cosine schedule, in which the learning rate rises from 0"
    )
    plateau_factor: float = _setting(0.5, "every phase", "ReduceLROnPlateau's `factor`", gt=0, lt=1)
    plateau_patience: NonNegativeInt = _setting(2, "every phase", "ReduceLROnPlateau's `patience`")
    monitor: Literal["auto", "inner", "train", "fold"] = _setting(
        "auto",
        "every phase",
        "What chooses the epoch and drives the schedule. `auto` uses a validation split, and [keeps a later "
        "phase only if it gains](method.md#later-phases-are-kept-only-if-they-help). `inner` uses that split "
        "and keeps every phase. `train` uses the training loss. `fold` uses the reported fold, so its "
        "figures are optimistic",
    )
    extra_weights: tuple[PositiveFloat, ...] = _setting((), "extractor", "The loss weight of each `--extra`")
    align_sources: bool = _setting(
        False,
        "extractor",
        "Shift each `--extra`'s colours or features to match the records', and weight all sources to one "
        "prevalence",
    )
    sensitivity: float = _setting(
        0.9, "each its own", "The sensitivity at which the stored threshold aims", True, gt=0, le=1
    )
    seed: int = _setting(
        0, "each its own", "The seed of the weights, the order and the augmentation", ge=0, lt=2**32
    )

    primary_weight: Share = _setting(
        0.8, "fusion", "The lesion's own weight in the compound loss. Its siblings share the rest"
    )
    loss: dict[str, Any] | None = _setting(
        None, "every phase", "[Your own loss](extending.md), in the place of the cross-entropy"
    )
    imbalance: Literal["auto", "none", "weights", "oversample", "focal"] = _setting(
        "auto",
        "every phase",
        "How to treat rare positives: `none`, class `weights`, `oversample` or a `focal` loss. `auto` "
        "samples phase 2's epochs so that a tenth are positive. Phase 3, whose batches are whole patients, "
        "uses weights instead of `oversample`",
    )
    positive_share: float = _setting(
        0.5, "every phase", "The prevalence that class weights or oversampling imitate", gt=0, lt=1
    )
    focal_gamma: float = _setting(2.0, "every phase", "The focal loss's exponent", ge=0)

    flip: bool = _setting(True, "every phase", "Flip images at random, on both axes")
    rotation: float = _setting(180.0, "every phase", "The largest random rotation, in degrees", ge=0, le=180)
    shift: Rate = _setting(0.1, "every phase", "The largest random shift, as a fraction of the side")
    zoom: Rate = _setting(0.15, "every phase", "The largest random zoom, as a fraction of the side")
    colour_jitter: Rate = _setting(
        0.0, "every phase", "The largest random change of brightness, contrast and saturation"
    )
    coarse_dropout: Rate = _setting(
        0.0, "every phase", "The chance that each cell of an 8×8 grid on the image is blacked out"
    )
    mixup: float = _setting(0.0, "extractor", "The α of mixup's Beta distribution, or 0 for none", ge=0)
    views: int = _setting(
        4, "cache", "How many versions of each image are cached. The first is not augmented", ge=1, le=64
    )

    precision: Precision = _setting(
        "auto", "hardware", "`float32`, `mixed_float16` or `mixed_bfloat16`", True
    )
    xla: bool | Literal["auto"] = _setting(
        "auto", "hardware", "Compile the steps with XLA. JAX always does", True
    )
    memory_gb: PositiveFloat | Literal["auto"] = _setting(
        "auto", "hardware", "What each device may use, for the [memory plan](training.md#memory)", True
    )
    accumulate: PositiveInt = _setting(
        1, "hardware", "The batches whose gradients are accumulated for one update", True
    )
    cpu_replicas: int = _setting(1, "hardware", "Logical CPUs to mirror over, for tests", True, ge=1, le=64)
    cache_dir: str = _setting("", "hardware", "Where features are cached, if not in `RUN/cache`", True)

    @classmethod
    def _declared(cls) -> dict[str, Any]:
        return {name: field.json_schema_extra for name, field in cls.model_fields.items()}

    @classmethod
    def names(cls, resumable: bool, scopes: Sequence[str] = get_args(Scope)) -> list[str]:
        return [n for n, d in cls._declared().items() if d["resumable"] == resumable and d["scope"] in scopes]

    @classmethod
    def structure(cls) -> list[str]:
        return [name for name, declared in cls._declared().items() if declared.get("structure")]

    @property
    def only_averages(self) -> bool:
        """Whether the backbone's map is averaged with nothing learnt on the way."""
        return not self.mksa and self.comparator == "none"

    @property
    def has_context(self) -> bool:
        """Whether CIFF-Net's later phases judge a lesion beside its siblings. No rival does."""
        return self.architecture == "ciff-net" and bool(self.cff or self.ccff or self.fusion)

    @property
    def checks_phases(self) -> bool:
        """Whether a later phase must beat the earlier one. It takes `residual` to fall back on phase 1."""
        return self.monitor == "auto" and self.architecture == "ciff-net" and self.residual

    @property
    def is_cross_fitted(self) -> bool:
        """Whether phase 1 is only a probe, which can cheaply score each patient as if they were new."""
        return self.checks_phases and self.probe and self.epochs[:1] == (0,)

    @property
    def needs_diagnoses(self) -> bool:
        return self.diagnosis_weight > 0 or self.architecture == "taxonomies"

    @property
    def reads_details(self) -> bool:
        """Whether training reads the records' metadata, diagnoses or masks too."""
        return self.metadata or self.needs_diagnoses or self.architecture == "mb-dcnn"

    @property
    def has_custom_backbone(self) -> bool:
        return _is_custom(self.backbone)

    @property
    def augments(self) -> bool:
        return any(getattr(self, name) for name in AUGMENTATIONS)

    @property
    def focal_exponent(self) -> float:
        return self.focal_gamma if self.imbalance == "focal" else 0.0

    def weight_decay_for(self, positives: int) -> float:
        """Give the weight decay of a fold that has this many positives to train on.

        With few positives there is no validation split to stop a model from overfitting, so the decay has to.
        """
        if self.weight_decay != "auto":
            return self.weight_decay
        return round(min(max(1280 / max(int(positives), 1), 0.1), 20), 1)

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, or an InputError that names the bad setting."""
        for key in changes:
            if key not in type(self).model_fields:
                close = difflib.get_close_matches(key, type(self).model_fields, 1)
                raise InputError(
                    f"There is no setting {key!r}." + (f" Did you mean {close[0]!r}?" if close else "")
                )
        merged = self.model_dump() | dict(changes)
        if isinstance(merged["inputs"], str):
            merged["inputs"] = [merged["inputs"]]
        if (
            "weights" not in changes
            and merged["weights"] == "noisy-student"
            and not _has_noisy_student(merged["backbone"])
        ):
            merged["weights"] = "imagenet"
        if merged["backbone"] == "tiny" and merged["weights"] == "imagenet":
            merged["weights"] = "none"  # tiny has no pretrained weights
        if _is_custom(str(merged["backbone"])) and merged["weights"] == "imagenet":
            merged["weights"] = "own"
        if "context" in changes and "scoring_context" not in changes:
            merged["scoring_context"] = merged["context"]
        if merged["missing_context"] == "black":  # Such a model has only ever seen this many slots.
            merged["scoring_context"] = merged["context"]
        for key in CUSTOM_PARTS:
            if isinstance(merged[key], str):
                merged[key] = {"class_name": merged[key]}
        try:
            return type(self)(**merged)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            each = "a value for each phase" if key in ("epochs", "learning_rates") else "a list"
            reason = f"needs {each}" if fault["type"] == "tuple_type" else fault["msg"]
            raise InputError(f"Bad setting {key} = {merged[key]!r}: {reason}.") from None


def _has_noisy_student(backbone: str) -> bool:
    return backbone in APPLICATIONS and backbone.startswith("efficientnet-")


def _is_custom(backbone: str) -> bool:
    return backbone.startswith(CUSTOM_BACKBONE) or backbone.endswith(".keras")


def check_backbone(config: Config) -> None:
    """Refuse an image backbone or weights that cannot be found, before any slow work."""
    name, weights = config.backbone, config.weights
    known = (*APPLICATIONS, "tiny")
    for one in config.beside if config.has_custom_backbone else (name, *config.beside):
        if one not in known and "://" not in one and not Path(one).is_dir():
            raise InputError(
                f"Unknown backbone {one!r}. Use {listing(known, len(known))}, hf://OWNER/NAME, a "
                ".keras file, or a folder that KerasHub or timm saved."
            )
    if config.beside and not config.depths:
        raise InputError(
            "The setting beside needs depths of 1 or more. To leave it out, give --set beside=[]."
        )
    if weights == "noisy-student" and not _has_noisy_student(name):
        raise InputError(f"Noisy-student weights exist for efficientnet-b0 to -b7 only, not for {name}.")
    keeps_own = weights == "own" and config.has_custom_backbone
    if weights not in ("imagenet", "noisy-student", "none") and not keeps_own and not Path(weights).is_file():
        raise InputError(f"--weights {weights}: not imagenet, noisy-student, none or a file that exists.")


def read_settings(path: Path | None, architecture: str | None = None) -> dict[str, Any]:
    """Read the settings of a TOML file or a recipe. Those in its table `[architectures.NAME]` come on top."""
    settings = _read_toml(path)
    tables = settings.pop("architectures", {})
    if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise InputError(f"In {path}, architectures needs tables such as [architectures.ci-net].")
    return settings | tables.get(architecture or settings.get("architecture", Config().architecture), {})


def recipe_files() -> dict[str, Path]:
    """List the recipes that come with ciffnet.

    Returns:
        Each one's file, by the name that `--config` takes.
    """
    return {one.stem: one for one in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}


def _read_toml(path: Path | None) -> dict[str, Any]:
    """Read a file or, where there is no such file, the recipe of that name."""
    if path is None:
        return {}
    recipes = recipe_files()
    if not path.is_file():
        path = recipes.get(str(path).removesuffix(".toml"), path)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(
            f"The config file {path} does not exist. The recipes are {listing(recipes, 20)}."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """Read `--set KEY=VALUE` flags. Pydantic turns the text into each setting's type."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set needs KEY=VALUE, such as cff=false, not {pair!r}.")
        is_list = key in Config.model_fields and isinstance(Config.model_fields[key].default, tuple)
        parts = [part.strip(" '\"") for part in value.strip("[]").split(",")] if value != "[]" else []
        settings[key] = parts if is_list else value.strip("'\"")
        if key in CUSTOM_PARTS and value.startswith("{"):
            try:
                settings |= tomllib.loads(pair)
            except tomllib.TOMLDecodeError as error:
                raise InputError(
                    f"--set {key} needs a class's name or a TOML inline table: {error}."
                ) from None
    return settings
