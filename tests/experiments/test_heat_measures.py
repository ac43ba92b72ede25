import numpy as np
import pytest

from experiments.heat_maps import measures
from experiments.heat_maps.verdict import Scores, misses

HEAT = np.array([[[0, 1], [3, 0]], [[2, 2], [0, 1]], [[0, 0], [0, 0]]], float)
TOP_RIGHT = np.array([[[0, 1], [0, 0]]] * 3, bool)


def test_the_share_and_the_pointing_game_with_a_tie_and_with_no_heat():
    assert measures.share_inside(HEAT, TOP_RIGHT).tolist() == [1 / 4, 2 / 5, 1 / 4]
    assert measures.points_inside(HEAT, TOP_RIGHT).tolist() == [0, 1 / 2, 1 / 4]


def test_every_map_gives_up_the_same_area_and_only_ties_are_broken():
    holes = measures.hottest(HEAT, 0.5, tie_breaker=np.array([[[1, 2], [3, 4]]] * 3))
    assert holes.astype(int).tolist() == [[[0, 1], [1, 0]], [[1, 1], [0, 0]], [[0, 0], [1, 1]]]


def test_a_deleted_spot_becomes_skin_and_a_kept_one_stays():
    expected = np.full((1, 64, 64, 3), (200, 150, 130), np.uint8)
    expected[0, 54:60, 54:60] = 40
    images, holes = expected.copy(), np.zeros((1, 32, 32), bool)
    images[0, 6:14, 10:18], holes[0, 2:8, 4:10] = 40, True
    np.testing.assert_array_equal(measures.deleted(images, holes), expected)


@pytest.mark.parametrize(("number", "start"), [(0, (40, 40)), (1, (40, 10)), (2, (10, 40)), (3, (10, 10))])
def test_a_crop_takes_a_central_lesion_off_the_centre(number, start):
    mask = np.zeros((90, 90), bool)
    mask[40:55, 40:57] = True
    crop = measures.corner(mask, number)
    assert crop.shape == (60, 60) and tuple(np.argwhere(crop)[0]) == start
    assert measures.is_off_centre(crop) and not measures.is_off_centre(mask)
    assert not measures.is_off_centre(~crop)


def test_darkness_points_at_a_spot_that_the_blob_misses():
    images = np.full((1, 64, 64, 3), 200, np.uint8)
    images[0, 4:20, 40:56] = 60
    maps, masks = measures.baselines(images, 64, np.random.default_rng(0)), images[..., 0] < 100
    assert [measures.points_inside(maps[name], masks)[0] for name in ("darkness", "blob")] == [1, 0]


def test_a_gain_counts_if_its_paired_interval_is_above_zero():
    """The gains 1, 2, 3, 2 have the interval 0.70 to 3.30, and -1, 2, 3, 0 have -1.91 to 3.91."""
    level, positive = np.array([10.0, -20, 30, 0]), np.array([True, True, False, False])
    sure, unsure = level - [1, 2, 3, 2], level - [-1, 2, 3, 0]
    own = {"share": level, "pointing": level, "deletion": level}
    maps = {"ours": own} | {name: dict.fromkeys(own, sure) for name in ("blob", "random", "darkness")}
    assert misses(Scores(maps, dict.fromkeys(own, positive)), "ours") == []
    maps["darkness"] = dict.fromkeys(own, unsure)
    assert misses(Scores(maps, dict.fromkeys(own, positive)), "ours") == ["darkness in deletion"]
