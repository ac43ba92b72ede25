import numpy as np
import pytest
from scipy.ndimage import zoom

from ciffnet import backend
from ciffnet.data.loading import Images
from ciffnet.inference.heat_maps import SIDE, heat_maps
from ciffnet.inference.predictor import Predictor
from ciffnet.models.builders import new_network, seeded
from tests.making import scramble
from tfrecords_tools.records import Records

ROWS = np.arange(5)


def test_under_average_pooling_it_is_the_class_activation_map_less_a_blank_images_and_its_mean(cohort):
    records = Records(cohort / "records")
    with seeded(0):
        network = new_network(1, {"backbone": "tiny", "size": 32, "mksa": False})
    images = Images([records], network.config).take(ROWS, 0 * ROWS)
    blank = np.ones_like(images) * images.mean((1, 2), keepdims=True)
    maps = np.asarray(network.layers["backbone"](images) - network.layers["backbone"](blank))
    cam = maps @ network.layers["classifier"].get_layer("logit").kernel.numpy()
    centred, factor = (cam - cam.mean((1, 2), keepdims=True))[..., 0], SIDE / cam.shape[1]
    expected = np.maximum(zoom(centred, (1, factor, factor), order=1, mode="nearest", grid_mode=True), 0)
    found = heat_maps(Predictor(backend.start(), network.config), [network], records, ROWS)
    np.testing.assert_allclose(found, expected / expected.max((1, 2), keepdims=True), atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"depths": 2, "beside": ["tiny"], "metadata": True}])
def test_it_changes_with_the_weights_of_the_classifier_and_of_the_backbone(cohort, settings):
    records = Records(cohort / "records")
    with seeded(0):
        network = new_network(3, {"backbone": "tiny", "size": 32} | settings)
    predictor = Predictor(backend.start(), network.config)
    before = heat_maps(predictor, [network], records, ROWS)
    assert before.max() == 1
    for layer in map(network.layers.get, ("classifier", "backbone")):
        start = layer.get_weights()
        for seed in range(30):
            scramble(layer, seed)
        assert np.abs(heat_maps(predictor, [network], records, ROWS) - before).mean() > 0.02
        layer.set_weights(start)
