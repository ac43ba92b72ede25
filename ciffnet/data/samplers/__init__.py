"""The kinds of batch that a stage can name. All of an epoch's randomness is drawn by its sampler."""

from ciffnet.data.samplers.base import Sampler
from ciffnet.data.samplers.pairs import Pairs
from ciffnet.data.samplers.patient_groups import PatientGroups
from ciffnet.data.samplers.shuffled import CachedFeatures, ShuffledImages

REGISTRY: dict[str, type[Sampler]] = {
    "images": ShuffledImages,
    "pairs": Pairs,
    "cached features": CachedFeatures,
    "patient groups": PatientGroups,
}
