"""What follows the backbone: pooling, the phase-1 classifier, and the fusion head (figure 2)."""

import keras
from keras.layers import Concatenate, Dense, Dropout, Reshape

from ciffnet.config import Config
from ciffnet.layers import CBAM, CCFF, CFF, MKSA, SE, Contrast, GatherContext, Standardise
from ciffnet.layers.base import Tensor
from ciffnet.layers.reorder import Reorder
from ciffnet.layers.standardise_known import StandardiseKnown
from ciffnet.models.backbone_spec import BackboneSpec
from tfrecords_tools.diagnoses import CLASSES

_MOST_DEVIATIONS = 8.0
_CONTRAST_GAIN = 10.0  # Adam moves a single weight slowly, and thousands of others would fit noise first.


def build_neck(spec: BackboneSpec, config: Config, name: str = "neck") -> keras.Model:
    """Feature map to feature vector. A backbone and its neck are the paper's feature extractor."""
    if spec.is_identity:  # Users' own vectors may have any scale and any tails.
        vectors = keras.Input(spec.map_shape, name="vectors")
        x = Standardise(dtype="float32", name="standardise")(vectors)
        if spec.order:
            x = Reorder(spec.order, dtype="float32", name="reorder")(x)
        return keras.Model(vectors, keras.ops.clip(x, -_MOST_DEVIATIONS, _MOST_DEVIATIONS), name=name)
    if not spec.depths:
        inputs = keras.Input(
            (None, None, spec.map_shape[-1]) if config.only_averages else spec.map_shape, name="maps"
        )
        x = _pool(inputs, config)
    else:
        x = inputs = keras.Input(spec.output_shape, name="pooled")
        if spec.keeps_map:
            maps = Reshape(spec.map_shape, name="last_map")(inputs[:, spec.pooled :])
            x = Concatenate(name="joined")([inputs[:, : spec.pooled], _pool(maps, config)])
    return keras.Model(inputs, keras.layers.Activation("linear", dtype="float32")(x), name=name)


def _pool(maps: Tensor, config: Config) -> Tensor:
    if config.comparator != "none":
        maps = {"se": SE, "cbam": CBAM}[config.comparator](name=config.comparator)(maps)
    return MKSA(name="mksa")(maps) if config.mksa else keras.layers.GlobalAveragePooling2D(name="pool")(maps)


def build_column_scaling(features: int, numbers: int) -> keras.Model:
    """A vector to the same with its last `numbers`, which are of the setting `inputs`, standardised."""
    vectors = keras.Input((features,), name="features")
    scaled = StandardiseKnown(numbers, dtype="float32", name="standardise")(vectors)
    return keras.Model(vectors, scaled, name="columns")


def build_classifier(features: int, config: Config) -> keras.Model:
    """Phase 1's classifier: feature vector to logit."""
    vectors = keras.Input((features,), name="features")
    x = Dropout(config.dropout, name="drop")(Standardise(dtype="float32", name="standardise")(vectors))
    return keras.Model(vectors, _logit(x, "logit", zero=config.freeze_backbone), name="classifier")


def build_diagnosis_head(classifier: keras.Model) -> keras.Model:
    """The auxiliary head: feature vector to a logit for each diagnosis, with the classifier's scaling."""
    vectors = keras.Input(classifier.input.shape[1:], name="features")
    dense = Dense(len(CLASSES), kernel_initializer="zeros", dtype="float32", name="logits")
    return keras.Model(vectors, dense(classifier.get_layer("standardise")(vectors)), name="diagnosis")


def build_head(features: int, config: Config, uses_context: bool) -> keras.Model:
    """Fusion and both classifiers (equations 3 to 7).

    Inputs are `primary` (P, features), `context` (C, features) and `index` (P, slots), which lists each
    primary's rows of `context`. Outputs are `logit` (P,), `context_logit` (C,) and `attention` (P, slots).
    With CFF and CCFF both off, only `primary` and `logit` remain.
    """
    width = config.width
    inputs = {"primary": keras.Input((features,), name="primary")}
    outputs = {}
    standardise = Standardise(dtype="float32", name="standardise")

    def project(role: str) -> Tensor:
        dense, dropout = Dense(width, name=f"project_{role}"), Dropout(config.dropout, name=f"drop_{role}")
        return dense(dropout(standardise(inputs[role])))

    def hidden(x: Tensor, name: str) -> Tensor:
        return Dense(width, "relu", kernel_initializer="he_normal", name=name)(x)

    evidence, direct = [project("primary")], []
    if uses_context:
        inputs["context"] = keras.Input((features,), name="context")
        inputs["index"] = keras.Input((None,), dtype="int32", name="index")
        pool = project("context")
        context, present = GatherContext(name="gather")(pool, inputs["index"])
        fused = [CFF(name="cff")(context, present)] if config.cff else []
        if config.ccff:
            fused.append(CCFF(width, config.bfus, name="ccff")(evidence[0], context, present))
        evidence += [vector for vector, _ in fused]
        if config.ccff and config.contrast:
            siblings, _ = GatherContext(name="gather_features")(
                standardise(inputs["context"]), inputs["index"]
            )
            each, overall = Contrast(name="contrast")(standardise(inputs["primary"]), siblings, present)
            each = Dropout(config.dropout, name="drop_contrast")(each)
            evidence.append(Dense(width, kernel_initializer="zeros", name="project_contrast")(each))
            direct.append(_logit(_CONTRAST_GAIN * overall, "contrast_logit", zero=True))
        outputs["attention"] = fused[-1][1]
        outputs["context_logit"] = _logit(hidden(pool, "context_hidden"), "context_logit")
    joined = Concatenate(name="evidence")(evidence) if len(evidence) > 1 else evidence[0]
    outputs["logit"] = sum(direct, _logit(hidden(joined, "primary_hidden"), "logit", zero=config.residual))
    return keras.Model(inputs, outputs, name="head")


def _logit(x: Tensor, name: str, zero: bool = False) -> Tensor:
    x = Dense(1, kernel_initializer="zeros" if zero else "glorot_uniform", dtype="float32", name=name)(x)
    return Reshape((), dtype="float32")(x)
