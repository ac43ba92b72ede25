"""The commands as functions. Each takes its command's flags as arguments; see docs/reference.md."""

from ciffnet.baselines.on_folds import baselines
from ciffnet.baselines.ph2_tables import ph2_baselines
from ciffnet.evaluation.job import evaluate
from ciffnet.inference.saved_model import export
from ciffnet.inference.submission import predict
from ciffnet.training.job import train
from tfrecords_tools.errors import InputError, RunError
from tfrecords_tools.preparation import prepare

__all__ = [
    "InputError", "RunError",
    "baselines", "evaluate", "export", "ph2_baselines", "predict", "prepare", "train",
]  # fmt: skip
