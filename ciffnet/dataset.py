"""`dataset`: a fold's batches for a user's own `fit`. `data/dataset.py` makes them."""

from importlib.util import find_spec
from typing import Any, Literal

from ciffnet import backend
from ciffnet.config import CUSTOM_PARTS, Config
from ciffnet.data.splits import make_split
from ciffnet.runs.folder import choose
from ciffnet.runs.record_sets import labelled_records
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike
from tfrecords_tools.records import Records

# These change what `train` does with a batch, which a dataset cannot do for `fit`.
_TRAINER_ONLY = (
    "inputs",
    "imbalance",
    "mixup",
    "diagnosis_weight",
    "extra_weights",
    "align_sources",
)


def dataset(
    records: PathLike,
    fold: int = 0,
    split: Literal["train", "validation", "test"] = "train",
    batch_size: int = 32,
    **settings: Any,
) -> Any:
    """Give a fold's lesions as batches for the `fit` of a model from `build_ciffnet`.

    Args:
        records: Labelled records.
        fold: The fold to hold out.
        split: "train" and "validation" are the patients that `api.train` would use so, and "test" is the
            held-out fold. Only "train" is shuffled and augmented, anew in each epoch. The others keep the
            order of the records' `rows`.
        batch_size: The most primaries in a batch.
        **settings: Any settings, so that the same ones can go to `build_ciffnet`. Those that matter here are
            `size`, `metadata`, `seed`, `monitor`, and those of the context and the augmentation.

    Returns:
        A `tf.data.Dataset` of `(inputs, labels)`, in which each lesion is a primary once. Each batch holds
        its own context images, so batches may come in any order, but must not be split or joined.

    Example:
        ```python
        model = build_ciffnet(backbone="tiny", size=64)
        model.compile("adam", loss=CompoundLoss())
        model.fit(api.dataset("records/train", fold=0, size=64), epochs=5)
        ```
    """
    of_data = {key: value for key, value in settings.items() if key not in ("backbone", *CUSTOM_PARTS)}
    config = Config().updated(
        of_data | {"batch_size": batch_size} | ({"cff": True} if settings.get("fusion") else {})
    )
    if changed := [key for key in _TRAINER_ONLY if getattr(config, key) != getattr(Config(), key)]:
        raise InputError(f"A dataset cannot follow {listing(changed)}. Leave that out, or use `api.train`.")
    if split not in ("train", "validation", "test"):
        raise InputError(f"`split` must be train, validation or test, not {split!r}.")
    opened, _ = labelled_records(Records(records), [])
    if opened.manifest.is_table_only:
        raise InputError(f"{records} holds only columns, which need `api.train`.")
    chosen = choose(fold, range(opened.manifest.folds), "`fold`")
    if len(chosen) > 1:
        raise InputError("`fold` needs the number of one fold.")
    parts = make_split(opened, [], chosen[0], config)
    rows = {"train": parts.train, "validation": parts.validation, "test": parts.held_out}[split]
    if not len(rows):
        raise InputError(
            f"Fold {fold} has no validation split, for want of positives or because of `monitor`. "
            'split="test" is the held-out fold, whose figures are optimistic if you choose an epoch by them.'
        )
    if not find_spec("tensorflow"):
        raise InputError("A tf.data.Dataset needs TensorFlow, under JAX too: pip install tensorflow")
    backend.load()
    from ciffnet.data.dataset import make_dataset

    return make_dataset(opened, rows, config, training=split == "train")
