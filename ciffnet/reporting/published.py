"""The figures of the CIFF-Net paper, as published. They are on all of ISIC 2020, and are not ours."""

from collections.abc import Mapping
from typing import NamedTuple


class Published(NamedTuple):
    """One row's figures by their names, and what the paper measured them on."""

    model: str
    figures: Mapping[str, float]


_TABLE_1_BACKBONES = ("densenet121", "efficientnet-b3", "efficientnet-b5")
_TABLE_1_MEASURES = ("specificity", "sensitivity", "auc", "leaderboard")
# For each backbone in turn, those four measures.
_TABLE_1 = {
    "Baseline":          (.820, .192, .870, .867, .916, .234, .924, .914, .943, .254, .932, .928),
    "MKSA":              (.827, .220, .882, .874, .920, .260, .925, .916, .947, .283, .938, .925),
    "CFF":               (.830, .255, .891, .883, .933, .308, .925, .917, .951, .330, .941, .930),
    "CCFF with 1 BFU":   (.831, .267, .893, .883, .921, .310, .923, .912, .941, .339, .940, .929),
    "CCFF":              (.833, .274, .898, .887, .928, .315, .926, .918, .956, .342, .944, .933),
    "CFF + CCFF":        (.842, .311, .902, .892, .935, .352, .927, .920, .961, .361, .948, .938),
    "MKSA + CFF":        (.840, .323, .910, .895, .946, .367, .929, .924, .956, .379, .950, .940),
    "MKSA + CCFF":       (.841, .342, .913, .899, .950, .380, .931, .925, .964, .395, .952, .942),
    "MKSA + CFF + CCFF": (.850, .350, .915, .907, .954, .390, .932, .927, .968, .401, .957, .945),
}  # fmt: skip

_TABLE_2_MEASURES = ("auc", "accuracy", "sensitivity", "specificity")
_TABLE_2 = {
    "CIFF-Net":     (.957, .983, .401, .968),
    "CI-Net":       (.920, .955, .321, .914),
    "EfficientNet": (.911, .942, .203, .980),
    "Taxonomies":   (.907, .950, .282, .931),
    "SE-Net":       (.908, .944, .135, .898),
    "L-CNN-style":  (.904, .951, .273, .913),
    "MB-DCNN":      (.904, .944, .178, .942),
    "CBAM":         (.896, .938, .153, .926),
    "DenseNet":     (.889, .936, .316, .903),
    "ResNet":       (.884, .940, .254, .897),
}  # fmt: skip

# Section IV-D4, by how many of the ten context images are left.
CONTEXT_IMAGES = {
    5: Published("up to half of 10 blacked out", {"auc": 0.891}),
    9: Published("1 of 10 blacked out", {"auc": 0.90}),
}
# Section IV-D5, by phase.
PHASE_GAINS = {2: Published("its average", {"gain": 0.020}), 3: Published("its average", {"gain": 0.018})}


def of_table_1(row: str, backbone: str) -> Published:
    """Look up a row of Table I.

    Args:
        row: The row's name.
        backbone: Our backbone. If the paper lacks it, the figures are those of the paper's best one.

    Returns:
        The paper's figures, with the backbone that they belong to.
    """
    theirs = backbone if backbone in _TABLE_1_BACKBONES else _TABLE_1_BACKBONES[-1]
    first = len(_TABLE_1_MEASURES) * _TABLE_1_BACKBONES.index(theirs)
    return Published(theirs, dict(zip(_TABLE_1_MEASURES, _TABLE_1[row][first:], strict=False)))


def of_table_2(row: str, backbone: str) -> Published:
    """Look up a row of Table II.

    Args:
        row: The row's name. The paper has three rows for a backbone alone, where ours is "Baseline".
        backbone: Our backbone, whose family picks among those three. The default is EfficientNet.

    Returns:
        The paper's figures, with its own name for the row.
    """
    if row == "Baseline":
        row = next(
            (name for name in ("ResNet", "DenseNet") if name.lower() in backbone.lower()), "EfficientNet"
        )
    return Published(row, dict(zip(_TABLE_2_MEASURES, _TABLE_2[row], strict=True)))
