"""The architectures that the setting `architecture` can name."""

from ciffnet.models.architectures.ciff_net import CiffNet
from ciffnet.models.network import Network
from ciffnet_support.errors import InputError, listing

REGISTRY: dict[str, type[Network]] = {"ciff-net": CiffNet}


def find(name: str) -> type[Network]:
    if name not in REGISTRY:
        raise InputError(f"Unknown architecture {name!r}. Use {listing(REGISTRY)}.")
    return REGISTRY[name]
