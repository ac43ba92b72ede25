"""The commands as functions. Each takes its command's flags as arguments; see docs/reference.md."""

from ciffnet.baselines.on_folds import baselines
from ciffnet.baselines.ph2_tables import ph2_baselines
from ciffnet.blending import job as blending
from ciffnet.inference import prediction
from ciffnet.inference.saved_model import export, load
from ciffnet.reporting import comparing
from ciffnet.reporting import job as reporting
from ciffnet.training.job import train
from ciffnet_support.errors import InputError, RunError
from tfrecords_tools import preparation
from tfrecords_tools.in_memory import takes_data

__all__ = [
    "InputError", "RunError",
    "baselines", "blend", "compare", "evaluate", "export", "load", "model_inputs", "ph2_baselines",
    "predict", "prepare", "train",
]  # fmt: skip

# In the place of files, these also take tables, arrays and images that are in memory.
prepare = takes_data(preparation.prepare)
predict = takes_data(prediction.predict)
model_inputs = takes_data(prediction.model_inputs)
evaluate = takes_data(reporting.evaluate)
compare = takes_data(comparing.compare)
blend = takes_data(blending.blend)
