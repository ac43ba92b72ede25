"""The multiple-instance learning (MIL) baselines of Vocaturo et al. (SEBD 2021), as scikit-learn estimators.

An image is a bag, and its regions are the bag's instances. A bag is a 2-D array with one row per instance.

- `bags`, `dcsmil` and `svm` have the estimators, and `solver` the quadratic program that they share.
- `features` turns images into bags. Only `backbone_cells` needs Keras.
- `on_folds` and `ph2_tables` are the two experiments, and `cross_validation` fits the models of both.
"""

from ciffnet.baselines.bags import BagScaler
from ciffnet.baselines.dcsmil import DCSMIL
from ciffnet.baselines.features import colour_features
from ciffnet.baselines.svm import MILRL, MISVM, BagSVM, CollapseWarning

__all__ = ["DCSMIL", "MILRL", "MISVM", "BagSVM", "BagScaler", "CollapseWarning", "colour_features"]
