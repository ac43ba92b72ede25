"""Each rival's own mechanism, and its way through the commands."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.backend import memory
from ciffnet.backend.backbone_pass import Plan
from ciffnet.backend.tensorflow.backbone_pass import TensorFlowPass
from ciffnet.config import Config
from ciffnet.data.metadata import allowed_classes
from ciffnet.layers import Zoom
from ciffnet.models import backbones
from ciffnet.models.builders import new_network
from ciffnet.models.rivals import mb_dcnn, shared, taxonomies
from ciffnet.training.rivals import Pairs
from tests.making import scramble

SMALL = {"backbone": "tiny", "size": 16, "width": 8}
RNG = np.random.default_rng(0)
FIRST, SECOND = tf.constant(RNG.uniform(0, 255, (2, 4, 16, 16, 3)), tf.float32)


def network_of(architecture, phase):
    keras.utils.set_random_seed(0)
    return new_network(phase, SMALL | {"architecture": architecture})


def test_half_of_the_pairs_differ_in_class_however_rare_positives_are():
    labels = (np.arange(640) % 64 == 0).astype(int)
    pairs = Pairs(np.arange(640), pd.DataFrame({"target": labels}), Config())
    drawn = pd.concat(map(pd.DataFrame, pairs.epoch(RNG)))
    assert (drawn["label"] != drawn["partner_label"]).mean() == 0.5
    assert set(drawn["primary"]) | set(drawn["partner"]) == set(range(640))
    assert (labels[drawn["partner"]] == drawn["partner_label"]).all()


def test_ci_nets_zoom_holds_and_enlarges_an_off_centre_spot_and_keeps_a_flat_maps_frame():
    image, activation = np.zeros((1, 64, 64, 3), "float32"), np.zeros((1, 8, 8), "float32")
    np.testing.assert_allclose(Zoom()(FIRST[:1], activation), FIRST[:1], atol=1e-3)
    image[0, 10:22, 42:54], activation[0, 1:3, 5:7] = 1, 3
    zoomed = Zoom()(image, activation).numpy()[0, ..., 0]
    assert zoomed.sum() == pytest.approx(144 * (64 / 17.6) ** 2, rel=0.02)
    assert zoomed[[0, -1]].max() == zoomed[:, [0, -1]].max() == 0


def test_ci_nets_pair_loss_reaches_both_backbones_and_v_counts_once_delta_does():
    network = network_of("ci-net", 2)
    with tf.GradientTape() as tape:
        same = network.training_model({"primary": FIRST, "partner": SECOND})["same_logit"]
    kernels = [network.layers[f"{branch}_backbone"].trainable_weights[0] for branch in ("first", "second")]
    assert all(np.abs(gradient).max() > 0 for gradient in tape.gradient(same, kernels))
    head, maps = network.layers["pair_head"], list(RNG.normal(size=(2, 4, 8, 8, 16)).astype("float32"))
    for delta in 0, 1:
        head.get_layer("delta").gain.assign(delta)
        before = head(maps)
        scramble(head.get_layer("v1"), delta)
        assert (np.abs(head(maps) - before).max() > 1e-4) == bool(delta)


def test_taxonomies_leaves_sum_to_1_and_an_unknown_rows_loss_ignores_how_benign_is_divided():
    network = network_of("taxonomies", 1)
    nodes = network.extractor("primary")(FIRST).numpy()
    leaves = pd.DataFrame(np.exp(taxonomies.leaf_logs(nodes)), columns=taxonomies.LEAVES)
    np.testing.assert_allclose(leaves.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(
        tf.sigmoid(network.head({"primary": nodes})["logit"]), leaves["MEL"], atol=1e-5
    )
    rows = pd.DataFrame({"diagnosis": ["", "BEN_OTH", "DF", "MAL_OTH"], "target": 0})
    batch = {"label": np.zeros(4, "float32"), "diagnosis": allowed_classes(rows, "melanoma")}
    loss = taxonomies.path_loss(batch | {"class_weights": (1, 1)}, {"nodes": nodes}, None, Config()).numpy()
    np.testing.assert_allclose(
        loss[:2], -np.log(leaves[["NV", "BKL", "DF", "VASC"]].sum(axis=1)[:2]) / 3, 1e-5
    )
    given = pd.Series(np.exp(nodes[2]), taxonomies.NODES)
    offered = given[["melanocytic", "other", "other benign", "other malignant", "BKL", "DF", "VASC"]]
    cosine = given[["other", "other benign", "DF"]].sum() / np.linalg.norm(offered) / np.sqrt(3)
    assert loss[2:] == pytest.approx(
        [-np.log(leaves["DF"][2]) / 3 + 1 - cosine, -np.log(1 - leaves["MEL"][3]) / 3], 1e-4
    )


def test_taxonomies_fed_parent_changes_the_next_prediction_and_the_following_attention():
    decoder = taxonomies.Decoder(tf.constant(RNG.normal(size=(2, 4, 4, 16)), tf.float32), 8)
    decoder.step(decoder.start, "root")
    # Both parents' children get the same weights.
    decoder.nodes.kernel.assign(np.tile(RNG.normal(size=(16, 2)), 7)[:, :13])
    (one, state, _), (other, other_state, _) = (
        decoder.step(decoder.start, p) for p in ("melanocytic", "other")
    )
    attention = [decoder.step(own, "other benign")[2] for own in (state, other_state)]
    assert np.abs(one - other).max() > 1e-3 and np.abs(attention[0] - attention[1]).max() > 1e-5


def test_l_cnns_pair_logit_is_symmetric_and_its_loss_alone_parts_the_classes():
    network, labels = network_of("l-cnn", 1), np.arange(192) % 2
    judge = network.training_model
    both = [judge({"primary": a, "partner": b})["same_logit"] for a, b in ((FIRST, SECOND), (SECOND, FIRST))]
    np.testing.assert_allclose(*both, atol=1e-6)
    images = RNG.normal(128, 10, (192, 16, 16, 3)) + RNG.normal(0, 30, (192, 1, 1, 1))
    images = (images + labels[:, None, None, None] * [20, 0, -20]).astype("float32")

    def separation():
        distances = cdist(*[network.extractor("primary")(images[128:])] * 2)
        return distances[::2, 1::2].mean() / distances[::2, ::2].mean()

    before = separation()
    network.layers["classifier"].trainable = False  # Only the pair's loss is used.
    inputs = {role: keras.Input((16, 16, 3), name=role) for role in ("primary", "partner")}
    model, others = keras.Model(inputs, judge(inputs, training=False)["same_logit"]), RNG.permutation(128)
    model.compile(keras.optimizers.Adam(3e-3), keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit({"primary": images[:128], "partner": images[others]}, labels[:128] == labels[others], 16, 15, 0)
    assert separation() > 1.5 * before


def test_mb_dcnns_rank_loss_and_the_activation_maps_part_in_the_enhanced_mask():
    masks = np.zeros((1, 16, 16), "float32")
    masks[:, 4:12, 4:12] = 1
    assert [
        float(mb_dcnn.rank_loss(masks, scores)[0]) for scores in (masks, 0 * masks + 0.4)
    ] == pytest.approx([0, 0.3])
    network, inputs = network_of("mb-dcnn", 3), {"primary": np.pad(FIRST, [(0, 0)] * 3 + [(0, 1)])}
    backbone, pyramid, decoder = map(network.layers.get, ("backbone", "pyramid", "decoder"))

    def enhanced_and_coarse():
        return network.training_model(inputs)["mask_logit"], decoder([pyramid(backbone(FIRST)), FIRST])

    before = enhanced_and_coarse()
    scramble(network.layers["classifier"])
    after = enhanced_and_coarse()
    assert np.abs(after[0] - before[0]).max() > 1e-3
    np.testing.assert_array_equal(after[1], before[1])


def test_mb_dcnns_classifier_sees_the_coarse_segmenters_mask():
    network, found = network_of("mb-dcnn", 2), []
    for everywhere in -1e4, 1e4:
        network.layers["decoder"].get_layer("logit").bias.assign([everywhere])
        found.append(network.extractor("primary")(FIRST))
    assert np.abs(found[0] - found[1]).max() > 1e-3


@pytest.mark.parametrize("shuffled", [False, True])
def test_mb_dcnns_classifier_learns_from_masks_alone(shuffled):
    network, labels, inputs = network_of("mb-dcnn", 2), np.arange(384) % 2, keras.Input((16, 16))
    radius = np.where(RNG.permutation(labels) if shuffled else labels, 6, 3) + RNG.uniform(-1, 1, 384)
    masks = (np.hypot(*np.mgrid[-8:8, -8:8]) < radius[:, None, None]).astype("float32")
    same_image = keras.ops.repeat(keras.ops.expand_dims(0 * inputs + 128, -1), 3, -1)
    guide, backbone, classifier = map(network.layers.get, ("guide", "guided_backbone", "classifier"))
    maps = backbone(guide([same_image, inputs]), training=False)
    model = keras.Model(inputs, classifier(shared.pooled(maps)))
    model.compile(keras.optimizers.Adam(3e-3), keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(masks[:128], labels[:128], 16, 8, 0)
    assert roc_auc_score(labels[128:], model(masks[128:])) == pytest.approx(0.5 if shuffled else 1, abs=0.1)


def test_chunks_pass_the_gradient_on_to_what_learns_before_the_backbone():
    backbone, found = network_of("mb-dcnn", 1).layers["backbone"], []
    backbone.trainable = False  # Else chunks would change BatchNorm's batch.
    for plan in Plan(), Plan(chunks=2, to_input=True):
        with tf.GradientTape() as tape:
            tape.watch(FIRST)
            loss = tf.reduce_sum(tf.sin(TensorFlowPass(backbone).train(FIRST, plan)))
        found.append(tape.gradient(loss, FIRST))
    np.testing.assert_allclose(*found, atol=1e-6)


@pytest.fixture(scope="module")
def annotated(cohort, tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("annotated"), pd.read_csv(cohort / "table.csv")[:80]
    table["diagnosis"] = np.where(table["target"], "melanoma", np.resize(["nevus", "unknown", "BKL"], 80))
    for name in table["image_name"][:70]:
        dark = np.asarray(Image.open(cohort / "images" / f"{name}.jpg"))[..., 1] < 150
        Image.fromarray(dark).save(folder / f"{name}_segmentation.png")
    return api.prepare(cohort / "images", table, folder / "records", masks=folder, size=16, folds=2)


@pytest.mark.parametrize(
    ("architecture", "phases"), [("ci-net", 2), ("taxonomies", 1), ("l-cnn", 2), ("mb-dcnn", 3)]
)
def test_it_trains_resumes_predicts_evaluates_and_exports(annotated, tmp_path, architecture, phases):
    recipe = {
        "architecture": architecture,
        "config": Path(__file__).with_name("rivals_tiny.toml"),
        "fold": 0,
        **SMALL,
    }
    api.train(annotated.path, tmp_path / "run", epochs=[1] * phases, controls=True, **recipe)
    run = api.train(run=tmp_path / "run", epochs=[1] * (phases - 1) + [2], fold=0)
    assert not run.control.exists()  # A rival has no context to leave out.
    held_out = run.predictions(phases).set_index("image_name")["target"]
    scores = api.predict(run.path, records=annotated.path).set_index("image_name")["target"]
    np.testing.assert_allclose(scores[held_out.index], held_out, atol=1e-5)
    result = api.evaluate(run.path, resamples=100, report=tmp_path / "report.html")
    assert [one["phase"] for one in result["segmentation"]] == [1, 3] * (architecture == "mb-dcnn")
    image, expected = tf.io.decode_jpeg(annotated.jpeg(0))[None], scores[annotated.rows["image_name"][0]]
    serve = tf.saved_model.load(api.export(run.path, tmp_path / "model")).signatures["serving_default"]
    model = keras.saving.load_model(api.export(run.path, tmp_path / "model.keras", format="keras"))
    for found in serve(images=image), model({"primary": tf.cast(image, tf.float32)}):
        np.testing.assert_allclose(found["probability"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "mb-dcnn"}, "--masks"),
        ({"architecture": "taxonomies"}, "diagnosis"),
        ({"architecture": "l-cnn", "metadata": True}, "metadata"),
    ],
)
def test_what_a_rival_lacks_is_refused_before_training(cohort, tmp_path, settings, message):
    with pytest.raises(api.InputError, match=message):
        api.train(cohort / "records", tmp_path / "run", **settings, **SMALL)
    assert not (tmp_path / "run").exists()


def test_a_phase_that_a_rival_lacks_is_refused(annotated, tmp_path):
    with pytest.raises(api.InputError, match="--phase"):
        api.train(annotated.path, tmp_path / "run", architecture="l-cnn", phase=3, **SMALL)


@pytest.mark.parametrize("plan", [Plan(recomputed=99), Plan(chunks=2)])
def test_mb_dcnns_guide_learns_on_two_replicas_with_little_memory_and_mixed_precision(
    annotated, tmp_path, monkeypatch, plan
):
    """It comes before a backbone, whose chunks must therefore pass the gradient on."""
    monkeypatch.setattr(memory.Footprint, "choose_plan", lambda *_: memory.MemoryPlan(plan, 0, ""))
    if plan.chunks > 1:  # These need fixed statistics, as in fine-tuning.
        tiny = backbones._tiny
        monkeypatch.setattr(
            backbones, "_tiny", lambda size: backbones.freeze_statistics(one := tiny(size)) or one
        )
    recipe = {
        "architecture": "mb-dcnn",
        "epochs": (0, 1, 0),
        "cpu_replicas": 2,
        "precision": "mixed_bfloat16",
    }
    api.train(annotated.path, tmp_path / "run", fold=0, phase=1, **recipe, **SMALL)
    run = api.train(run=tmp_path / "run", fold=0, phase=2)
    with np.load(run.checkpoint(0, 2)) as stored:
        assert stored["optimizer/guide/taps/kernel/momentum"].any()
