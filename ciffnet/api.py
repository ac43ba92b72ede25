"""The commands as functions. Each takes its command's flags as arguments; see docs/reference.md."""

from ciffnet.dataset import dataset as _dataset
from ciffnet import export as exporting, predict as prediction, train as training
from ciffnet.baselines import on_folds, ph2_tables
from ciffnet.blending import job as blending
from ciffnet.reporting import comparing
from ciffnet.reporting import job as reporting
from ciffnet.runs.named_files import takes_data_by_model
from tfrecords_tools import preparation
from tfrecords_tools._support.arguments import checks_paths
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import CiffnetWarning
from tfrecords_tools.in_memory import takes_data

__all__ = [
    "CiffnetWarning", "InputError", "RunError",
    "baselines", "blend", "compare", "dataset", "evaluate", "export", "load", "model_inputs", "ph2_baselines",
    "predict", "prepare", "train",
]  # fmt: skip

train = checks_paths(training.train)
dataset = checks_paths(_dataset)
export = checks_paths(exporting.export)
load = checks_paths(exporting.load)
baselines = checks_paths(on_folds.baselines)
ph2_baselines = checks_paths(ph2_tables.ph2_baselines)

# In the place of files, these also take tables, arrays and images that are in memory.
prepare = takes_data(preparation.prepare)
predict = takes_data(prediction.predict, table_is_optional=True)
model_inputs = takes_data(prediction.model_inputs, table_is_optional=True)
evaluate = takes_data(reporting.evaluate)
compare = takes_data_by_model(comparing.compare)
blend = takes_data_by_model(blending.blend)
