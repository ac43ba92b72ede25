"""A Keras model whose `fit`, `evaluate` and `predict` never part a lesion from its siblings.

The input `index` names rows of the input `context`. Keras would cut and shuffle all inputs row by row, after
which the index would name other images. So arrays are cut here, into batches that are whole in themselves.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from ciffnet.layers.base import Tensor, serialisable
from ciffnet.models.losses import CompoundLoss, compound_loss
from tfrecords_tools._support.errors import InputError

_DEFAULT_BATCH_SIZE = 32  # Keras's


@serialisable
class PatientModel(keras.Model):
    """The functional model that `build_ciffnet` and `api.load` return."""

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As Keras's, but the compound loss is the default. With it, a list of metrics judges `logit`."""
        if loss is None or loss is compound_loss:
            loss = CompoundLoss()
        if isinstance(loss, CompoundLoss) and isinstance(kwargs.get("metrics"), list | tuple):
            kwargs["metrics"] = {"logit": list(kwargs["metrics"])}
        super().compile(optimizer, loss, *args, **kwargs)
        # Keras would weigh each batch's loss by its context images, and not by its primaries.
        object.__setattr__(self, "_mean_loss", keras.metrics.Mean(name="loss"))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [getattr(self, "_mean_loss", one) if one.name == "loss" else one for one in super().metrics]

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if isinstance(self.loss, CompoundLoss):
            loss = self._compound_loss(x, y, y_pred, sample_weight)
        else:
            loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        self._mean_loss.update_state(loss, sample_weight=keras.ops.shape(y_pred["logit"])[0])
        return loss

    def _compound_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        labels = dict(y) if isinstance(y, Mapping) else {"logit": y}
        if "context_logit" in y_pred:
            if "context_logit" not in labels:
                raise InputError('The compound loss needs labels as {"logit": ..., "context_logit": ...}.')
            labels["index"] = x["index"]
        if isinstance(sample_weight, Mapping):
            sample_weight = sample_weight["logit"]
        logits = {name: y_pred[name] for name in ("logit", "context_logit") if name in y_pred}
        return sum(self.losses, self.loss(labels, logits, sample_weight))

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Keras wants a label for every output, even for `attention`, which no metric reads."""
        labels = y if isinstance(y, Mapping) else {"logit": y}
        if sample_weight is not None:
            given = sample_weight if isinstance(sample_weight, Mapping) else {"logit": sample_weight}
            sample_weight = {name: given.get(name) for name in y_pred}
        return super().compute_metrics(x, {**y_pred, **labels}, y_pred, sample_weight)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """As Keras's. Each batch of primaries comes with the context images that it needs."""
        given = _by_name(super().fit, args, kwargs)
        if "index" in self.input and given.get("validation_split"):
            raise InputError(
                "validation_split would put a patient's lesions on both sides. Give validation_data with "
                "other patients, such as a split of `api.dataset`."
            )
        given = self._in_whole_batches(given, given.get("shuffle", True))
        if hasattr(given.get("x"), "as_numpy_iterator"):  # Keras would warn that it cannot shuffle a dataset.
            given.setdefault("shuffle", False)
        return super().fit(**given)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As Keras's. Each batch of primaries comes with the context images that it needs."""
        return super().evaluate(**self._in_whole_batches(_by_name(super().evaluate, args, kwargs), False))

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As Keras's, but a dict of arrays with an `index` is one batch, whatever the `batch_size`."""
        if isinstance(x, Mapping) and "index" in x:
            return self.predict_on_batch(x)
        self._check_dataset(x)
        return super().predict(x, *args, **kwargs)

    def _in_whole_batches(self, given: dict[str, Any], shuffle: bool) -> dict[str, Any]:
        if "index" not in self.input:
            return given
        batch_size = given.get("batch_size") or _DEFAULT_BATCH_SIZE
        if isinstance(given.get("x"), Mapping):
            arrays = (given.pop(name, None) for name in ("x", "y", "sample_weight"))
            given |= {"x": _WholeBatches(*arrays, batch_size=batch_size, shuffle=shuffle), "batch_size": None}
        if isinstance(validation := given.get("validation_data"), tuple | list):
            batch_size = given.pop("validation_batch_size", None) or batch_size
            given["validation_data"] = _WholeBatches(*validation, batch_size=batch_size)
        self._check_dataset(given.get("x"))
        return given

    def _check_dataset(self, data: Any) -> None:
        """Refuse a `tf.data.Dataset` that was sliced from arrays, as far as its first batch shows it."""
        if "index" not in self.input:
            return
        strategy = getattr(self, "distribute_strategy", None)
        if strategy and strategy.num_replicas_in_sync > 1:
            raise InputError(
                "A strategy with several replicas would split each batch, and so part lesions from their "
                "siblings. Use `api.train`, which exchanges them between the devices."
            )
        if not hasattr(data, "as_numpy_iterator"):
            return
        for first in data.take(1).as_numpy_iterator():
            inputs = first[0] if isinstance(first, tuple) else first
            index = inputs["index"]
            is_own_sibling = (
                "primary" in inputs
                and inputs["primary"].ndim == 4
                and np.array_equal(inputs["primary"], inputs["context"])
                and (index == np.arange(len(index))[:, None]).any()
            )
            if index.max() >= len(inputs.get("context", inputs.get("context_metadata"))) or is_own_sibling:
                raise InputError(
                    "In this dataset, `index` does not name rows of its own batch's `context`, as happens "
                    "when arrays are sliced or shuffled. Give the arrays themselves, or use `api.dataset`."
                )


class _WholeBatches(keras.utils.PyDataset):
    """Batches of primaries, each with its own rows of the context and an index into those."""

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int,
        shuffle: bool = False,
    ) -> None:
        super().__init__()
        given = (x, y) if sample_weight is None else (x, y, sample_weight)
        self.arrays = [_as_arrays(one) for one in given]
        self.batch_size, self.shuffle = batch_size, shuffle
        self.order = np.arange(len(x["index"]))
        self.rng = np.random.default_rng(keras.random.SeedGenerator().state.numpy())

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def on_epoch_begin(self) -> None:
        if self.shuffle:
            self.rng.shuffle(self.order)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        primaries = self.order[number * self.batch_size : (number + 1) * self.batch_size]
        index = self.arrays[0]["index"][primaries]
        pool = np.unique(index[index >= 0]) if (index >= 0).any() else np.zeros(1, int)

        def own_rows(arrays: Any) -> Any:
            if not isinstance(arrays, dict):
                return arrays[primaries]
            return {
                name: one[pool if name.startswith("context") else primaries] for name, one in arrays.items()
            }

        inputs, *targets = map(own_rows, self.arrays)
        inputs["index"] = np.where(index >= 0, np.searchsorted(pool, index), -1).astype(np.int32)
        return inputs, *targets


def _as_arrays(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: np.asarray(values) for name, values in given.items()}
    if given is None:
        raise InputError('With arrays, give the labels as {"logit": ..., "context_logit": ...}.')
    return np.asarray(given)


def _by_name(method: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, all as keywords."""
    return dict(zip(inspect.signature(method).parameters, args, strict=False)) | dict(kwargs)
