"""An L-CNN-style ensemble (Wei, Ding and Hu, 2020). We found no code, so most of it is guessed.

IEEE Access, doi:10.1109/ACCESS.2020.2997710. That it trains light networks on matching and differing pairs,
and fuses them, is known. Our discriminator sees the squared difference of a pair's features. Both networks
have the run's backbone: for two different ones, blend two runs. There is no U-Net.
"""

import keras
from keras import ops

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.network import Network, NewBackbone
from ciffnet.models.rivals.shared import averaging_head, linear_classifier, logit, pooled


def build(
    config: Config, spec: BackboneSpec, metadata: Metadata, new_backbone: NewBackbone, phase: int
) -> Network:
    """Each phase adds one network, which trains on pairs. The score is the mean of the networks so far."""
    images, partners = (keras.Input(spec.input_shape, name=role) for role in ("primary", "partner"))
    channels, vectors, classifiers = spec.map_shape[-1], [], []
    for prefix in ("", "second_")[:phase]:
        backbone = new_backbone(f"{prefix}backbone")
        classifier = linear_classifier(f"{prefix}classifier", channels, dropout=0.5)
        pair = [keras.Input((channels,)), keras.Input((channels,))]
        discriminator = keras.Model(pair, logit(ops.square(pair[0] - pair[1])), name=f"{prefix}discriminator")
        vectors.append(pooled(backbone(images)))
        classifiers.append(classifier)

    # Only the newest network trains.
    own, partner = vectors[-1], pooled(backbone(partners))
    outputs = {
        "logit": classifier(own),
        "partner_logit": classifier(partner),
        "same_logit": discriminator([own, partner]),
    }
    training = keras.Model({"primary": images, "partner": partners}, outputs)
    extractor = keras.Model(images, ops.concatenate(vectors, axis=-1))
    return Network(
        config, spec, metadata, phase, {"primary": extractor}, averaging_head(*classifiers), training
    )
