"""A run's folds as one Keras model, and the inputs with which it scores as `predict` does."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops

from ciffnet.data.siblings import patient_rows, values_of
from ciffnet.data.sources import stored_inputs
from ciffnet.evaluation.risk import LARGEST_LOGIT, Calibration
from ciffnet.inference.scoring import black_in_gaps, with_black
from ciffnet.layers.base import Tensor
from ciffnet.layers.patient_model import PatientModel
from ciffnet.models.network import Network, mean_probability
from tfrecords_tools.records import Records


def compose(networks: Sequence[Network], calibration: Calibration | None) -> keras.Model:
    """One network's own model, or one that averages several networks' probabilities."""
    if len(networks) == 1:
        model = networks[0].compose()
        inputs, outputs = model.input, dict(model.output)
    else:
        models = [network.compose(f"member_{n}") for n, network in enumerate(networks)]
        inputs = {
            name: keras.Input(one.shape[1:], dtype=one.dtype, name=name)
            for model in models
            for name, one in model.input.items()
        }
        logits = [model({name: inputs[name] for name in model.input})["logit"] for model in models]
        outputs = {"logit": mean_probability(logits)}
    return PatientModel(inputs, outputs | from_logit(outputs["logit"], calibration), name="ciffnet")


def from_logit(logit: Tensor, calibration: Calibration | None) -> dict[str, Tensor]:
    outputs = {"probability": ops.sigmoid(logit)}
    if calibration:
        odds = ops.clip(logit, -LARGEST_LOGIT, LARGEST_LOGIT) * calibration.slope + calibration.intercept
        outputs["risk"] = ops.sigmoid(odds)
        outputs["flagged"] = ops.greater_equal(outputs["probability"], calibration.threshold)
    return outputs


def patient_inputs(network: Network, records: Records) -> Iterator[tuple[list[str], dict[str, np.ndarray]]]:
    stored = stored_inputs([records], network.config, network.metadata.columns)
    metadata = network.metadata.of(records)
    for rows in patient_rows(records.rows["patient"].to_numpy()):
        roles = {"primary": rows} | ({"context": with_black(rows, network)} if network.uses_context else {})
        inputs = {}
        if not network.spec.is_table_only:
            inputs = {role: stored.take(own, 0 * own) for role, own in roles.items()}
        if network.uses_context:
            index = stored.siblings(records.rows, rows, network.config.context)
            inputs["index"] = black_in_gaps(index, network).astype(np.int32)
        if network.metadata.width:
            inputs |= {f"{role}_metadata": values_of(own, metadata) for role, own in roles.items()}
        yield records.rows["image_name"][rows].tolist(), inputs
