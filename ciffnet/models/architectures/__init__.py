"""The architectures that the setting `architecture` can name."""

from ciffnet.config import Config
from ciffnet.models.architectures.ci_net import CiNet
from ciffnet.models.architectures.ciff_net import CiffNet
from ciffnet.models.architectures.l_cnn import LCnn
from ciffnet.models.architectures.mb_dcnn import MbDcnn
from ciffnet.models.architectures.taxonomies import Taxonomies
from ciffnet.models.network import Network
from ciffnet.models.stage import Stage
from tfrecords_tools._support.errors import InputError, listing

REGISTRY: dict[str, type[Network]] = {
    "ciff-net": CiffNet,
    "ci-net": CiNet,
    "taxonomies": Taxonomies,
    "l-cnn": LCnn,
    "mb-dcnn": MbDcnn,
}


def find(name: str) -> type[Network]:
    if name not in REGISTRY:
        raise InputError(f"Unknown architecture {name!r}. Use {listing(REGISTRY)}.")
    return REGISTRY[name]


def stages_of(config: Config) -> list[Stage]:
    return find(config.architecture).stages_for(config)


def uses_context(config: Config, phases: int) -> bool:
    """Whether any of the first so many phases judges a lesion beside its siblings."""
    return any(stage.uses_context for stage in stages_of(config)[:phases])
