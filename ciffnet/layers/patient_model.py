from collections.abc import Mapping
from typing import Any

import keras

from ciffnet.layers.base import serialisable


@serialisable
class PatientModel(keras.Model):
    """A functional model whose `index` names rows of the whole `context`, so that no batch stands alone.

    `predict` therefore takes a dict of arrays as one batch, whatever its `batch_size`.
    """

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, Mapping) and "index" in x:
            return self.predict_on_batch(x)
        return super().predict(x, *args, **kwargs)
