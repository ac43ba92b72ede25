"""Multiple-instance baselines as scikit-learn estimators. They import no TensorFlow.

A bag is a 2-D array with one row per instance. Each estimator's docstring has its mathematics.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ciffnet.baselines.bag_svm import BagSVM
    from ciffnet.baselines.bags import BagScaler
    from ciffnet.baselines.dcsmil import DCSMIL
    from ciffnet.baselines.features import colour_features
    from ciffnet.baselines.milrl import MILRL, MISVM, CollapseWarning

__all__ = ["DCSMIL", "MILRL", "MISVM", "BagSVM", "BagScaler", "CollapseWarning", "colour_features"]
_HOMES = {
    "DCSMIL": "dcsmil",
    "MILRL": "milrl",
    "MISVM": "milrl",
    "BagSVM": "bag_svm",
    "BagScaler": "bags",
    "CollapseWarning": "milrl",
    "colour_features": "features",
}


def __getattr__(name: str) -> Any:
    """Import on first use: scikit-learn would slow `ciffnet --help` down."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
