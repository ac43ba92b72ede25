"""A user's own backbone, fusion layer, loss and optimiser: storing, rebuilding and checking them.

A run keeps each as Keras serialises it, which is plain data. Rebuilding one imports no module that the run
names, so opening a run executes no code from it. The user must have imported the module with its class.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from ciffnet.config import CUSTOM_BACKBONE, Config
from ciffnet.layers.base import Tensor
from tfrecords_tools._support.errors import InputError, listing

Serialised = dict[str, Any]
_BASES = {"fusion": keras.Layer, "loss": keras.losses.Loss, "optimizer": keras.optimizers.Optimizer}
_INNER_BASES = (
    keras.Operation,
    keras.initializers.Initializer,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
)
_KERAS_PACKAGES = ("keras", "keras_hub")
_HOLDING_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper")
# What ciffnet does for every optimiser, with the setting that asks for it.
_OPTIMIZER_SETTINGS = {
    "use_ema": "weight_average",
    "gradient_accumulation_steps": "accumulate",
    "loss_scale_factor": "precision",
}


def as_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], keras.Model | None]:
    """Replace the Keras objects among some settings by plain data.

    Args:
        settings: `fusion`, `loss` and `optimizer` may each be an object, the name of a class, or a dict
            with `class_name` and `config`. `backbone` may be a model.

    Returns:
        The settings as a `Config` takes them, and the backbone if it was given as a model.
    """
    plain, backbone = dict(settings), None
    for part, base in _BASES.items():
        given = plain.get(part)
        if given is None or (isinstance(given, Mapping) and "module" in given):
            continue
        if isinstance(given, str | Mapping):
            given = _constructed(part, {"class_name": given} if isinstance(given, str) else given)
        if not isinstance(given, base):
            wanted = f"an instance of a subclass of keras.{base.__name__}"
            raise InputError(f"`{part}` needs {wanted}, not {given!r}.")
        if part == "optimizer" and not isinstance(given.get_config()["learning_rate"], float):
            raise InputError(
                "Give the optimiser a number as its learning rate. The setting schedule, or a "
                "LearningRateScheduler among the callbacks, can then change it."
            )
        plain[part] = serialise(given, part)
    if isinstance(plain.get("backbone"), keras.Layer):
        backbone = plain["backbone"]
        digest = hashlib.sha256(json.dumps(serialise(backbone, "backbone")).encode()).hexdigest()
        plain["backbone"] = f"{CUSTOM_BACKBONE}{digest[:12]}"
    elif isinstance(plain.get("backbone"), Path):
        plain["backbone"] = str(plain["backbone"])
    return plain, backbone


def _constructed(part: str, given: Mapping[str, Any]) -> Any:
    """The user's own class of that name comes before one of ciffnet's or Keras's."""
    name = str(given.get("class_name", ""))
    named = [one for one in _subclasses(_BASES[part]) if one.__name__.lower() == name.lower()]
    found = [one for one in named if one in _users_classes()] or [
        one for one in named if "legacy" not in one.__module__
    ]
    if not found:
        raise InputError(f"No {part} class is named {name!r}. Import its module, or name that in --plugin.")
    if len(modules := sorted({one.__module__ for one in found})) > 1:
        raise InputError(f"Several modules have a {part} named {name}: {listing(modules)}. Import only one.")
    try:
        return found[-1](**given.get("config", {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"Could not make the {part} {name}: {_reason(error)}") from None


def load_backbone_file(path: str) -> keras.Model:
    """Open the file of `--backbone FILE.keras`. The classes that it needs must have been imported."""
    if not Path(path).is_file():
        raise InputError(f"--backbone {path} does not exist.")
    own = {one.__name__: one for one in _users_classes()}
    try:
        return keras.saving.load_model(path, custom_objects=own, compile=False)
    except (TypeError, ValueError, OSError, KeyError) as error:
        missing = re.search(r"Could not locate (?:class|function) '([^']+)'", str(error))
        reason = f"it needs {missing[1]}. Import its module, or name that in --plugin." if missing else ""
        raise InputError(f"Could not open --backbone {path}: {reason or _reason(error)}") from None


# Storing and rebuilding


def serialise(part: Any, name: str) -> Serialised:
    """Describe a Keras object as data that is equal for equal objects, and check that it can be rebuilt."""
    try:
        stored = json.loads(json.dumps(keras.saving.serialize_keras_object(part)))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InputError(f"Keras cannot serialise the {name}: {_reason(error)}") from None
    own_policy = getattr(getattr(part, "dtype_policy", None), "name", None)
    for one in _objects_in(stored):
        one.pop("build_config", None)
        one.pop("compile_config", None)
        policy = one["config"].get("dtype") if isinstance(one.get("config"), dict) else None
        if isinstance(policy, dict) and policy["config"].get("name") == own_policy:
            del one["config"]["dtype"]  # It then follows the setting `precision`.
    _renumber_names(stored)
    if name == "fusion":
        stored["config"]["name"] = name
    if getattr(part, "_exclude_from_weight_decay", None) or getattr(
        part, "_exclude_from_weight_decay_pattern", None
    ):
        raise InputError("Keras does not serialise an optimiser's exclude_from_weight_decay. Leave that out.")
    copy = rebuild(stored)
    arguments = set(_constructor_arguments(type(part))) - {"name", "dtype", "learning_rate"}
    for key in sorted(arguments):
        value = getattr(part, key, None)
        if isinstance(value, int | float | str) and getattr(copy, key, None) != value:
            raise InputError(f"The {name}'s get_config leaves out `{key}`, so it cannot be stored. Add that.")
    return stored


def rebuild(stored: Serialised) -> Any:
    """Make a new object, with new weights, from what `serialise` gave."""
    classes = {}
    for one in _objects_in(stored):
        name, module = one["class_name"], one.get("module")
        registered = str(one["config"] if name == "function" else one.get("registered_name") or name)
        if name in _HOLDING_CODE:
            raise InputError(
                f"A run holds no code, so it cannot hold a {name.strip('_')}. Write that as a subclass of "
                "keras.Layer."
            )
        is_data = name.startswith("__")  # a tuple, a slice or a symbolic tensor
        if (
            is_data
            or _is_of_keras(module)
            or module == "builtins"
            or keras.saving.get_registered_object(registered)
        ):
            continue
        classes[registered] = _imported_class(one)
    try:  # Keras takes its argument apart, so it is given a copy.
        return keras.saving.deserialize_keras_object(deepcopy(stored), custom_objects=classes, safe_mode=True)
    except (TypeError, ValueError) as error:
        if missing := re.search(r"Could not locate function '([^']+)'", str(error)):
            raise _not_imported("__main__", missing[1], is_function=True) from None
        raise InputError(
            f"Keras cannot rebuild {stored['class_name']} from its config: {_reason(error)}"
        ) from None


def modules_needed(*parts: Serialised | None) -> list[str]:
    """Name the imported modules that define these parts' own classes, for another process to import."""
    own = (one for part in parts for one in _objects_in(part) if not one["class_name"].startswith("__"))
    found = set()
    for one in (
        one for one in own if not _is_of_keras(one.get("module")) and one.get("module") != "builtins"
    ):
        registered = keras.saving.get_registered_object(one.get("registered_name"))
        found.add((registered or _imported_class(one)).__module__)
    return sorted(found)


def _imported_class(stored: Serialised) -> type:
    """Find the user's class for a serialised object, which Keras has not found among the registered ones.

    The same file may be the main script in one process, and a plugin under some package in another.
    """
    name, module = stored["class_name"], stored.get("module") or "__main__"
    if name == "function":
        raise _not_imported(module, stored["config"], is_function=True)
    named = [one for one in _users_classes() if one.__name__ == name]
    found = [one for one in named if one.__module__ == module]
    if not found and ">" not in str(stored.get("registered_name")):
        file = module.rpartition(".")[2]
        found = [
            one
            for one in named
            if module == "__main__" or one.__module__.rpartition(".")[2] in (file, "__main__")
        ]
    if len({one.__module__ for one in found}) != 1:
        raise _not_imported(module, name)
    return found[-1]  # A notebook may have defined it several times.


def _not_imported(module: str, name: str, is_function: bool = False) -> InputError:
    where = "the file that defines it" if module == "__main__" else f"the module {module}"
    plugin = "FILE.py" if module == "__main__" else module
    hint = " Decorate it with keras.saving.register_keras_serializable." if is_function else ""
    return InputError(
        f"The model needs your {name}. Import {where}, and no other with that name, or give "
        f"--plugin {plugin}.{hint}"
    )


def _users_classes() -> list[type]:
    loaded = _subclasses(*_BASES.values(), *_INNER_BASES)
    return [one for one in loaded if one.__module__.partition(".")[0] not in (*_KERAS_PACKAGES, "ciffnet")]


def _subclasses(*bases: Any) -> Iterator[type]:
    for base in bases:
        for subclass in base.__subclasses__():
            yield subclass
            yield from _subclasses(subclass)


def _constructor_arguments(cls: type) -> tuple[str, ...]:
    code = getattr(cls.__init__, "__code__", None)  # type: ignore[misc]
    return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()


def _is_of_keras(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KERAS_PACKAGES


def _objects_in(data: Any) -> Iterator[Serialised]:
    """Every serialised object within some data, the outermost first."""
    if isinstance(data, dict) and "class_name" in data:
        yield data
    for inner in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _objects_in(inner)


def _renumber_names(stored: Serialised) -> None:
    """Keras numbers unnamed layers by a counter of the process.

    Number them from 0, so that models compare.
    """
    names: dict[str, str] = {}
    configs = [(one, one["config"]) for one in _objects_in(stored) if isinstance(one.get("config"), dict)]
    for one, config in configs:
        stem = re.sub(r"_\d+$", "", str(config.get("name")))
        if stem.replace("_", "") == one["class_name"].replace("_", "").lower():
            config["name"] = names.setdefault(config["name"], f"{stem}_{len(names)}")
            if "name" in one:
                one["name"] = config["name"]

    def renamed(reference: Any) -> Any:
        if isinstance(reference, dict):
            return {key: renamed(inner) for key, inner in reference.items()}
        return (
            list(map(renamed, reference)) if isinstance(reference, list) else names.get(reference, reference)
        )

    for _, config in configs:
        for key in {"keras_history", "input_layers", "output_layers"} & set(config):
            config[key] = renamed(config[key])


# Calling and checking


def call_fusion(
    fusion: keras.Layer, primary: Tensor, context: Tensor, present: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Call a user's fusion layer with zeros in the empty slots. Return its vectors, and any attention."""
    result = fusion(primary, context * ops.expand_dims(present, -1), present)
    return tuple(result) if isinstance(result, tuple | list) else (result, None)


def call_loss(loss: keras.losses.Loss, labels: Tensor, logits: Tensor) -> Tensor:
    """Return each lesion's loss. Keras's losses average over the last axis, so they are given one."""
    columns = (ops.expand_dims(ops.cast(one, "float32"), -1) for one in (labels, logits))
    return ops.reshape(loss.call(*columns), (-1,))


def check_parts(config: Config, backbone: keras.Model | None) -> None:
    """Try each of the user's parts on a small input, and refuse one that training could not use."""
    if backbone is not None:
        _check_backbone(backbone, config.size or 0)
    if config.fusion:
        _check_fusion(rebuild(config.fusion), config.width)
    if config.loss:
        if config.imbalance == "focal":
            raise InputError("`loss` and imbalance=focal each replace the cross-entropy. Give one of them.")
        _check_loss(rebuild(config.loss))
    for key, setting in _OPTIMIZER_SETTINGS.items():
        if config.optimizer and config.optimizer["config"].get(key):
            raise InputError(f"Leave out the optimiser's {key}, and use the setting {setting}.")


def _check_backbone(backbone: keras.Model, size: int) -> None:
    expected = f"The backbone must map images (batch, {size}, {size}, 3) to (batch, height, width, channels)"
    images = np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype(np.float32)
    maps = _tried(expected, lambda: backbone(images))
    if len(getattr(maps, "shape", ())) != 4:
        raise InputError(f"{expected}, but it gives {_shapes(maps)}. Leave out its pooling and its top.")
    _refuse_added_losses(backbone, "backbone")


def _check_fusion(fusion: keras.Layer, width: int) -> None:
    expected = (
        f"The fusion must map primary (P, {width}), context (P, slots, {width}) and present (P, slots), for "
        "any number of slots, to (P, any width), alone or with weights (P, slots)"
    )
    rng = np.random.default_rng(0)
    primary, context = (rng.normal(size=shape).astype(np.float32) for shape in ((3, width), (3, 5, width)))
    present = np.array([[1, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]], np.float32)

    def fused(slots: int) -> np.ndarray:
        given = map(ops.convert_to_tensor, (primary, context[:, :slots], present[:, :slots]))
        vectors, attention = _tried(expected, lambda: call_fusion(fusion, *given))
        shape = tuple(getattr(vectors, "shape", ()))
        if (
            len(shape) != 2
            or shape[0] != 3
            or (attention is not None and tuple(attention.shape) != (3, slots))
        ):
            found = _shapes([one for one in (vectors, attention) if one is not None])
            raise InputError(f"{expected}. With P = 3 and {slots} slots, it gives {found}.")
        return np.asarray(ops.convert_to_numpy(ops.cast(vectors, "float32")))

    padded, unpadded = fused(5), fused(2)
    if not np.isfinite(padded).all():
        raise InputError(
            "The fusion gives NaN or infinity where a lesion has no siblings. Guard its division."
        )
    if padded.shape != unpadded.shape or not np.allclose(padded, unpadded, atol=1e-3, rtol=1e-3):
        raise InputError(
            "The fusion's result changes with the number of empty slots, so a score would depend on how its "
            "batch was padded. Leave out the slots where `present` is 0."
        )
    _refuse_added_losses(fusion, "fusion")


def _check_loss(loss: keras.losses.Loss) -> None:
    if loss.get_config().get("from_logits") is False:
        raise InputError(f"The loss is given logits. Make it as {type(loss).__name__}(from_logits=True).")
    expected = "The loss's `call` must map labels (P, 1) and logits (P, 1) to one value for each lesion, (P,)"
    labels, logits = ops.array([[0.0], [1.0], [1.0]]), ops.array([[-2.0], [-1.0], [3.0]])
    each = _tried(expected, lambda: loss.call(labels, logits))
    if tuple(each.shape) not in ((3,), (3, 1)):
        raise InputError(f"{expected}. With P = 3, it gives {_shapes(each)}.")


def _refuse_added_losses(layer: keras.Layer, name: str) -> None:
    if len(layer.losses) > sum(weight.regularizer is not None for weight in layer.trainable_weights):
        raise InputError(
            f"The {name} calls add_loss or has an activity regulariser, which ciffnet's step does not apply. "
            "It does apply regularisers of weights."
        )


def _tried(expected: str, call: Any) -> Any:
    try:
        return call()
    except Exception as error:  # A user's code may raise anything.
        raise InputError(f"{expected}, but calling it failed: {_reason(error)}") from error


def _shapes(tensors: Any) -> str:
    return listing(tuple(getattr(one, "shape", ())) for one in keras.tree.flatten(tensors))


def _reason(error: Exception) -> str:
    """Keras wraps an error in several paragraphs, of which the last before the arguments has the cause."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
    return (
        " ".join(text.rpartition("Exception encountered")[2].lstrip(":").split())[:400]
        or type(error).__name__
    )
