"""CIFF-Net, as in the paper's figure 2.

    primary image  ─ backbone ─ MKSA ─ features ─┬───────────────────────────┬─ classifier ─ logit
                                                 └─ CCFF (compares by BFUs) ──┤
    context images ─ backbone ─ MKSA ─ features ─┬─┘                          │
                                                 ├─ CFF ──────────────────────┘
                                                 └─ classifier ─ context logits

The left half is `feature_extractor`, and the right half is `fusion_head`. They are separate functional
models, so that an image is encoded once however many siblings it serves, and so that phase 2 can train on
cached features. `Network.compose` joins them into one model. docs/method.md gives our readings of the paper.

A run stores weights under the layers' names, so renaming a layer needs a step in `runs/migrations.py`.
"""

import keras
from keras import ops
from keras.layers import Activation, Concatenate, Dense, Dropout, GlobalAveragePooling2D, Reshape

from ciffnet.config import Config
from ciffnet.data.metadata import Metadata
from ciffnet.layers import CBAM, CCFF, CFF, MKSA, SE, Contrast, GatherContext, Standardise
from ciffnet.layers.base import Tensor
from ciffnet.layers.reorder import Reorder
from ciffnet.layers.standardise import MOST_DEVIATIONS, StandardiseKnown
from ciffnet.models import custom
from ciffnet.models.backbones import freeze_statistics
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.network import Network, NewBackbone
from tfrecords_tools.labels.diagnoses import CLASSES

# The layers with weights that phase 1 can have. Which of them exist depends on the settings.
POOLING_LAYERS = ("se", "cbam", "mksa", "standardise_inputs")
PHASE_1_LAYERS = ("backbone", *POOLING_LAYERS, "columns", "classifier")
FUSION_LOGITS = ("logit", "contrast_logit", "siblings_logit")  # These are added to phase 1's logit.
_CONTRAST_GAIN = 10.0  # Adam moves a single weight slowly, and thousands of others would fit noise first.


def build(
    config: Config, spec: BackboneSpec, metadata: Metadata, new_backbone: NewBackbone, phase: int
) -> Network:
    """Build CIFF-Net as a phase has it.

    Phase 1 is a feature extractor and a classifier. Phase 2 adds the fusion. Phase 3 gives the context
    images an extractor of their own, which until then would only be a copy of the primary's.

    Args:
        config: The settings.
        spec: The shapes of the backbone's input and output.
        metadata: What follows each image's features in its vector, if anything.
        new_backbone: Makes a backbone with a given name.
        phase: 1, 2 or 3.

    Returns:
        The extractors and the head, with new weights.
    """

    def backbone(name: str) -> keras.Model | None:
        if config.freeze_backbone:  # Its maps are cached, or computed once for all folds.
            return None
        model = new_backbone(name)
        if phase > 1 or config.probe or config.depths:  # What follows was standardised with these statistics.
            freeze_statistics(model)
        return model

    extractors = {"primary": feature_extractor(config, spec, backbone("backbone"))}
    vector_size = extractors["primary"].output.shape[-1] + metadata.width
    classifier = single_image_classifier(config, vector_size)
    head = (single_image_head if phase == 1 else fusion_head)(config, metadata, classifier)
    if phase >= 3 and config.has_context and not (config.shared_extractor or spec.takes_features):
        extractors["context"] = feature_extractor(config, spec, backbone("context_backbone"), "context_")
    return Network(config, spec, metadata, phase, extractors, head)


def feature_extractor(
    config: Config, spec: BackboneSpec, backbone: keras.Model | None, prefix: str = ""
) -> keras.Model:
    """A backbone and MKSA (section III-B): from images to feature vectors.

    Args:
        config: The settings.
        spec: The shapes of the backbone's input and output.
        backbone: Without one, the model takes a frozen backbone's maps, or the user's own features.
        prefix: Begins each layer's name.

    Returns:
        A functional model that gives float32 vectors.
    """
    if backbone is not None:
        inputs = keras.Input(spec.input_shape)
        x = backbone(inputs)
    elif config.only_averages and len(spec.output_shape) == 3:  # A cache then keeps only each map's mean.
        x = inputs = keras.Input((None, None, spec.output_shape[-1]))
    else:
        x = inputs = keras.Input(spec.output_shape)

    def pool(maps: Tensor) -> Tensor:
        if config.comparator != "none":
            maps = {"se": SE, "cbam": CBAM}[config.comparator](name=prefix + config.comparator)(maps)
        if config.mksa:
            return MKSA(name=f"{prefix}mksa")(maps)
        return GlobalAveragePooling2D(name=f"{prefix}average")(maps)

    if spec.takes_features:  # A user's own vectors may have any scale and any tails.
        x = Standardise(dtype="float32", name="standardise_inputs")(x)
        if spec.order:
            x = Reorder(spec.order, dtype="float32", name="reorder")(x)
        x = ops.clip(x, -MOST_DEVIATIONS, MOST_DEVIATIONS)
    elif not spec.depths:
        x = pool(x)
    elif spec.keeps_map:  # The backbone gives what it pooled at several depths, and then its last map.
        last_map = Reshape(spec.map_shape, name=f"{prefix}last_map")(x[:, spec.pooled :])
        x = Concatenate(name=f"{prefix}joined")([x[:, : spec.pooled], pool(last_map)])
    features = Activation("linear", dtype="float32", name=f"{prefix}features")(x)
    return keras.Model(inputs, features, name=f"{prefix}extractor")


def single_image_classifier(config: Config, vector_size: int) -> keras.Model:
    """Phase 1's classifier: from a feature vector to a logit."""
    vectors = keras.Input((vector_size,), name="features")
    x = Dropout(config.dropout, name="drop")(Standardise(dtype="float32", name="standardise")(vectors))
    return keras.Model(vectors, _logit(x, "logit", starts_at_zero=config.freeze_backbone), name="classifier")


def single_image_head(config: Config, metadata: Metadata, classifier: keras.Model) -> keras.Model:
    """Phase 1's head: from `primary` vectors to `logit` and, as an auxiliary task, to `diagnosis`."""
    inputs = {"primary": keras.Input(classifier.input.shape[1:], name="primary")}
    primary = _with_standardised_columns(inputs, metadata)["primary"]
    outputs = {"logit": classifier(primary)}
    if config.diagnosis_weight:
        vectors = keras.Input(classifier.input.shape[1:], name="features")
        dense = Dense(len(CLASSES), kernel_initializer="zeros", dtype="float32", name="logits")
        logits = dense(classifier.get_layer("standardise")(vectors))
        outputs["diagnosis"] = keras.Model(vectors, logits, name="diagnosis")(primary)
    return keras.Model(inputs, outputs, name="head")


def fusion_head(config: Config, metadata: Metadata, classifier: keras.Model) -> keras.Model:
    """CFF, CCFF and both classifiers (sections III-C to III-E, equations 3 to 7).

    Args:
        config: The settings.
        metadata: What follows each image's features in its vector, if anything.
        classifier: Phase 1's, whose logit the fusion corrects under the setting `residual`.

    Returns:
        A functional model. Its inputs are `primary` (P, features), `context` (C, features) and `index`
        (P, slots), which lists each primary's rows of `context`, with -1 for an empty slot. Its outputs are
        `logit` (P,), `context_logit` (C,) and `attention` (P, slots). That is CCFF's weight on each
        sibling or, without CCFF, CFF's. The control, which has no context, has
        only `primary` and `logit`.
    """
    width, roles = config.width, ("primary", "context") if config.has_context else ("primary",)
    inputs = {role: keras.Input(classifier.input.shape[1:], name=role) for role in roles}
    vectors = _with_standardised_columns(inputs, metadata)
    standardise = Standardise(dtype="float32", name="standardise")
    standardised = {role: standardise(vectors[role]) for role in roles}

    def project(role: str) -> Tensor:
        dense, dropout = Dense(width, name=f"project_{role}"), Dropout(config.dropout, name=f"drop_{role}")
        return dense(dropout(standardised[role]))

    def hidden(x: Tensor, name: str) -> Tensor:
        return Dense(width, "relu", kernel_initializer="he_normal", name=name)(x)

    primary = project("primary")
    evidence, other_logits, outputs = [primary], [], {}

    if config.has_context:
        # Each primary picks its siblings from the pool of context images.
        inputs["index"] = index = keras.Input((None,), dtype="int32", name="index")
        pool = project("context")
        context, present = GatherContext(name="gather")(pool, index)

        if config.fusion:
            fused, attention = custom.call_fusion(custom.rebuild(config.fusion), primary, context, present)
            evidence.append(fused)
        else:
            if config.cff:  # What are the patient's other lesions like?
                fused, attention = CFF(name="cff")(context, present)
                evidence.append(fused)
            if config.ccff:  # How does this lesion differ from each of them?
                fused, attention = CCFF(width, config.bfus, name="ccff")(primary, context, present)
                evidence.append(fused)
            if config.ccff and config.contrast:  # This is not in the paper.
                siblings, _ = GatherContext(name="gather_features")(standardised["context"], index)
                each, overall = Contrast(name="contrast")(standardised["primary"], siblings, present)
                each = Dropout(config.dropout, name="drop_contrast")(each)
                evidence.append(Dense(width, kernel_initializer="zeros", name="project_contrast")(each))
                other_logits.append(_logit(_CONTRAST_GAIN * overall, "contrast_logit", starts_at_zero=True))
                if config.checks_phases:
                    other_logits.append(_siblings_logit(classifier(vectors["context"]), index))
        if attention is not None:
            outputs["attention"] = attention

        # The context images have a classifier of their own, for the compound loss.
        outputs["context_logit"] = _logit(hidden(pool, "context_hidden"), "context_logit")

    joined = Concatenate(name="evidence")(evidence) if len(evidence) > 1 else primary
    logit = _logit(hidden(joined, "primary_hidden"), "logit", starts_at_zero=config.residual)
    if config.residual:  # With the fusion's logit at zero, phase 2 begins where phase 1 ended.
        other_logits.append(classifier(vectors["primary"]))
    outputs["logit"] = sum(other_logits, logit)
    return keras.Model(inputs, outputs, name="head")


def _siblings_logit(context_logits: Tensor, index: Tensor) -> Tensor:
    """A multiple of the siblings' mean phase 1 logit. `training/selection.py` solves for its two weights."""
    logits, present = GatherContext(dtype="float32", name="gather_logits")(context_logits[:, None], index)
    count = ops.sum(present, axis=1, keepdims=True)
    # The mean of few siblings is noisy, so it is drawn towards the usual logit as if by one more sibling.
    sums = ops.concatenate([ops.sum(logits * present[:, :, None], axis=1), count], axis=-1) / (count + 1)
    dense = Dense(
        1, use_bias=False, kernel_initializer="zeros", trainable=False, dtype="float32", name="siblings_logit"
    )
    return dense(sums)[:, 0]


def _with_standardised_columns(vectors: dict[str, Tensor], metadata: Metadata) -> dict[str, Tensor]:
    """Standardise the numeric columns of the setting `inputs`, which end each vector."""
    if not metadata.numbers:
        return dict(vectors)
    columns = StandardiseKnown(metadata.numbers, dtype="float32", name="columns")
    return {role: columns(own) for role, own in vectors.items()}


def _logit(x: Tensor, name: str, starts_at_zero: bool = False) -> Tensor:
    initializer = "zeros" if starts_at_zero else "glorot_uniform"
    x = Dense(1, kernel_initializer=initializer, dtype="float32", name=name)(x)
    return Reshape((), dtype="float32", name=f"flat_{name}")(x)
