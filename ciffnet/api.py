"""The commands as functions, which take their flags as arguments. Each one's docstring lists them.

They log their progress to the logger `ciffnet`, and warn with `CiffnetWarning`.
"""

from ciffnet import blend as _blend
from ciffnet import compare as _compare
from ciffnet import dataset as _dataset
from ciffnet import evaluate as _evaluate
from ciffnet import export as _export
from ciffnet import predict as _predict
from ciffnet import train as _train
from ciffnet.baselines import on_folds, ph2_tables
from ciffnet.evaluation.model_scores import takes_data_by_model
from tfrecords_tools import preparation
from tfrecords_tools._support.arguments import checks_paths
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import CiffnetWarning
from tfrecords_tools.in_memory import takes_data

__all__ = [
    "CiffnetWarning", "InputError", "RunError",
    "baselines", "blend", "compare", "dataset", "evaluate", "export", "load", "model_inputs",
    "ph2_baselines", "predict", "prepare", "train",
]  # fmt: skip

train = checks_paths(_train.train)
dataset = checks_paths(_dataset.dataset)
export = checks_paths(_export.export)
load = checks_paths(_export.load)
baselines = checks_paths(on_folds.baselines)
ph2_baselines = checks_paths(ph2_tables.ph2_baselines)

# In the place of files, these also take tables, arrays and images that are in memory.
prepare = takes_data(preparation.prepare)
predict = takes_data(_predict.predict, table_is_optional=True)
model_inputs = takes_data(_predict.model_inputs, table_is_optional=True)
evaluate = takes_data(_evaluate.evaluate)
compare = takes_data_by_model(_compare.compare)
blend = takes_data_by_model(_blend.blend)
