import numpy as np
import pytest
from experiments.heat_maps.methods import OURS, Methods
from scipy.ndimage import zoom

from ciffnet import backend
from ciffnet.data.loading import stored_inputs
from ciffnet.inference.heat_maps import SIDE, heat_maps
from ciffnet.inference.predictor import Passes
from ciffnet.models.builders import new_network
from tests.making import scramble
from tfrecords_tools.records import Records

ROWS = np.arange(5)


def test_under_average_pooling_it_is_the_class_activation_map_less_a_blank_images_and_its_mean(cohort):
    records, network = (
        Records(cohort / "records"),
        new_network(1, {"backbone": "tiny", "size": 32, "mksa": False}),
    )
    images = stored_inputs([records], network.config).take(ROWS, 0 * ROWS)
    blank = np.ones_like(images) * images.mean((1, 2), keepdims=True)
    maps = np.asarray(network.parts["backbone"](images) - network.parts["backbone"](blank))
    cam = maps @ network.parts["classifier"].get_layer("logit").kernel.numpy()
    centred, factor = (cam - cam.mean((1, 2), keepdims=True))[..., 0], SIDE / cam.shape[1]
    expected = np.maximum(zoom(centred, (1, factor, factor), order=1, mode="nearest", grid_mode=True), 0)
    found = heat_maps(Passes(backend.start(), network.config), [network], records, ROWS)
    np.testing.assert_allclose(found, expected / expected.max((1, 2), keepdims=True), atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"depths": 2, "beside": ["tiny"], "metadata": True}])
@pytest.mark.parametrize("part", ["backbone", "classifier"])
def test_it_changes_with_the_weights(cohort, settings, part):
    records, network = (
        Records(cohort / "records"),
        new_network(3, {"backbone": "tiny", "size": 32} | settings),
    )
    passes = Passes(backend.start(), network.config)
    before = heat_maps(passes, [network], records, ROWS)
    for seed in range(30):
        scramble(network.parts[part], seed)
    assert before.max() == 1 and np.abs(heat_maps(passes, [network], records, ROWS) - before).mean() > 0.02


def test_the_experiment_measures_the_maps_that_the_pages_show(cohort):
    records = Records(cohort / "records")
    network = new_network(1, {"backbone": "tiny", "size": 32, "depths": 2, "mksa": False, "metadata": True})
    passes = Passes(backend.start(), network.config)
    images = stored_inputs([records], network.config).take(ROWS, 0 * ROWS)
    methods = Methods(passes, network, network.metadata.of(records)[ROWS])
    measured = np.maximum(methods.maps([OURS], images)[OURS], 0)
    shown = heat_maps(passes, [network], records, ROWS)
    np.testing.assert_allclose(measured / measured.max((1, 2), keepdims=True), shown, atol=1e-3)


def test_the_experiments_integrated_gradients_add_up_to_the_rise_from_a_blank_image(cohort, monkeypatch):
    monkeypatch.setattr("experiments.heat_maps.methods._STEPS", 64)  # The sum is exact only in the limit.
    records = Records(cohort / "records")
    network = new_network(1, {"backbone": "tiny", "size": SIDE, "mksa": False})
    images = stored_inputs([records], network.config).take(ROWS, 0 * ROWS)
    blank = np.ones_like(images) * images.mean((1, 2), keepdims=True)
    model = network.compose()
    rise = np.ravel(model({"primary": images})["logit"] - model({"primary": blank})["logit"])
    methods = Methods(Passes(backend.start(), network.config), network, network.metadata.of(records)[ROWS])
    found = methods.maps(["integrated"], images)["integrated"].sum((1, 2))
    np.testing.assert_allclose(found, rise, atol=0.1 * np.abs(rise).max())
