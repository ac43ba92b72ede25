"""A run's folds as one Keras model, and the inputs with which it scores as `predict` does."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops

from ciffnet.data.loading import source_of
from ciffnet.data.siblings import patient_rows, values_of
from ciffnet.evaluation.calibration import LARGEST_LOGIT, Calibration
from ciffnet.inference.predictor import black_in_gaps, with_black
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network, compose_mean
from ciffnet.models.patient_model import PatientModel
from tfrecords_tools.records import Records


def compose(networks: Sequence[Network], calibration: Calibration | None) -> keras.Model:
    """Return one network's own model, or one that averages several, with probabilities, risks and flags."""
    model = compose_mean(networks)
    return PatientModel(
        model.input, model.output | from_logit(model.output["logit"], calibration), name="ciffnet"
    )


def from_logit(logit: Tensor, calibration: Calibration | None) -> dict[str, Tensor]:
    outputs = {"probability": ops.sigmoid(logit)}
    if calibration:
        odds = ops.clip(logit, -LARGEST_LOGIT, LARGEST_LOGIT) * calibration.slope + calibration.intercept
        outputs["risk"] = ops.sigmoid(odds)
        outputs["flagged"] = ops.greater_equal(outputs["probability"], calibration.threshold)
    return outputs


def patient_inputs(network: Network, records: Records) -> Iterator[tuple[list[str], dict[str, np.ndarray]]]:
    """Yield each patient's image names, and the inputs with which the composed model scores them."""
    stored, metadata = source_of([records], network.config), network.metadata.of(records)
    for rows in patient_rows(records.rows["patient"].to_numpy()):
        roles = {"primary": rows} | ({"context": with_black(rows, network)} if network.uses_context else {})
        inputs = {}
        if not network.spec.is_table_only:
            inputs = {role: stored.take(own, 0 * own) for role, own in roles.items()}
        if network.uses_context:
            index = stored.siblings(records.rows, metadata, rows).index(network.config.scoring_context)
            inputs["index"] = black_in_gaps(index, network).astype(np.int32)
        if network.metadata.width:
            inputs |= {f"{role}_metadata": values_of(own, metadata) for role, own in roles.items()}
        yield records.rows["image_name"][rows].tolist(), inputs
