"""The commands as functions, which take their flags as arguments. Each one's docstring lists them.

They log their progress to the logger `ciffnet`, and warn with `CiffnetWarning`.
"""

from ciffnet import ablate as _ablate
from ciffnet import blend as _blend
from ciffnet import compare as _compare
from ciffnet import dataset as _dataset
from ciffnet import evaluate as _evaluate
from ciffnet import export as _export
from ciffnet import predict as _predict
from ciffnet import train as _train
from ciffnet.baselines import on_folds, ph2_tables
from tfrecords_tools import prepare as _prepare
from tfrecords_tools._support.arguments import checks_paths
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import CiffnetWarning

__all__ = [
    "CiffnetWarning", "InputError", "RunError",
    "ablate", "baselines", "blend", "compare", "dataset", "evaluate", "export", "load", "model_inputs",
    "ph2_baselines", "predict", "prepare", "train",
]  # fmt: skip

train = checks_paths(_train.train)
dataset = checks_paths(_dataset.dataset)
export = checks_paths(_export.export)
load = checks_paths(_export.load)
baselines = checks_paths(on_folds.baselines)
ph2_baselines = checks_paths(ph2_tables.ph2_baselines)
prepare = checks_paths(_prepare.prepare)
predict = checks_paths(_predict.predict)
model_inputs = checks_paths(_predict.model_inputs)
evaluate = checks_paths(_evaluate.evaluate)
compare = checks_paths(_compare.compare)
blend = checks_paths(_blend.blend)
ablate = checks_paths(_ablate.ablate)
