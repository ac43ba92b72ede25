"""Data in memory gives what its files would, and is matched by name wherever it has names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from ciffnet import api
from tfrecords_tools.images import pixels
from tfrecords_tools.prepare import prepare_for_scoring
from tfrecords_tools.tables.files import as_sources

RUN = Path(__file__).parents[1] / "fixtures/v2/run"
RNG = np.random.default_rng(0)
NAMES = [f"lesion_{n}" for n in RNG.permutation(24)]
TABLE = pd.DataFrame({"image_name": NAMES, "patient_id": np.arange(24) // 2, "target": [0, 0, 1] * 8})
SCORES = pd.Series((RNG.random(24) + 0.4 * TABLE["target"].to_numpy()) / 1.4, NAMES)
FEATURES = pd.DataFrame(RNG.normal(size=(24, 3)).astype("float32"), NAMES, ["hue", "area", "edge"])
IMAGES = dict(zip(NAMES, RNG.integers(0, 256, (24, 32, 32, 3), np.uint8), strict=True))
SEEDS = range(3)


def shuffled(data, seed):
    if isinstance(data, dict):
        return {key: data[key] for key in np.random.default_rng(seed).permutation(list(data)).tolist()}
    if isinstance(data, pd.DataFrame):
        data = data.sample(frac=1, axis=1, random_state=seed)
    return data.sample(frac=1, random_state=seed + 100)


@pytest.fixture
def stored(tmp_path_factory):
    """A function that gives each image's JPEG by name, as `predict` would store it and in its order."""

    def jpegs(images, table=None):
        out = tmp_path_factory.mktemp("stored") / "records"
        records = prepare_for_scoring(images, None, as_sources(table, "table"), out, 32, "crop", {})
        return {records.rows["image_name"][row]: records.jpeg(row) for row in records.in_table_order()}

    return jpegs


@pytest.fixture
def folder(tmp_path):
    (tmp_path / ".hidden").mkdir()
    for name, picture in IMAGES.items():
        Image.fromarray(picture).save(tmp_path / ".hidden" / f"{name}.png")
    return tmp_path / ".hidden"


@pytest.mark.parametrize("empty", [[], (), {}, "", np.empty((0, 8, 8, 3)), pd.Series(), [""]])
@pytest.mark.parametrize("function", [api.predict, api.model_inputs])
def test_no_images_are_not_the_current_folder(function, empty, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(api.InputError, match="`images` (is empty|has an empty path)"):
        function(RUN, images=empty)


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (api.predict, {"run": ""}, "run"),
        (api.predict, {"run": RUN, "records": ""}, "records"),
        (api.predict, {"run": RUN, "features": []}, "features"),
        (api.predict, {"run": RUN, "images": IMAGES, "table": []}, "table"),
        (api.predict, {"run": RUN, "images": IMAGES, "table": TABLE[:0]}, "table"),
        (api.predict, {"run": RUN, "images": IMAGES, "out": ""}, "out"),
        (api.prepare, {"images": IMAGES, "table": TABLE, "out": ""}, "out"),
        (api.prepare, {"images": IMAGES, "table": TABLE, "out": "o", "masks": []}, "masks"),
        (api.train, {"records": ""}, "records"),
        (api.train, {"records": "r", "extra": ["e", ""]}, "extra"),
        (api.train, {"records": "r", "fine_tune": ""}, "fine_tune"),
        (api.evaluate, {"run": RUN, "test": ""}, "test"),
        (api.evaluate, {"predictions": [], "table": TABLE}, "predictions"),
        (api.export, {"run": RUN, "out": ""}, "out"),
        (api.load, {"run": []}, "run"),
        (api.baselines, {"records": "r", "out": ""}, "out"),
        (api.ph2_baselines, {"ph2": "", "out": "o"}, "ph2"),
    ],
)
def test_an_empty_argument_is_refused_and_nothing_is_written(
    function, arguments, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(api.InputError, match=f"`{name}` is empty"):
        function(**arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bits", [8, 16])
def test_grey_in_memory_is_scaled_as_its_file_is(bits, stored, tmp_path):
    shades = IMAGES[NAMES[0]][..., 0]
    samples = shades if bits == 8 else shades.astype(np.uint16) << (bits - 8)
    Image.fromarray(samples).save(tmp_path / "0.png")
    expected = stored({"0": np.dstack([shades] * 3)})
    assert stored(tmp_path) == expected
    for form in (
        samples,
        samples[..., None],
        [samples],
        Image.fromarray(samples),
        Image.open(tmp_path / "0.png"),
    ):
        assert stored(form) == expected


def test_colour_of_16_bits_and_alpha_give_the_plain_picture(stored):
    picture = IMAGES[NAMES[0]]
    opaque = np.dstack([picture, np.full((32, 32), 255, np.uint8)])
    assert stored(picture.astype(np.uint16) * 257) == stored(opaque) == stored(Image.fromarray(picture))


def test_a_pictures_exif_turns_it_once():
    picture = Image.fromarray(IMAGES[NAMES[0]])
    picture.getexif()[0x0112] = 3
    picture.info["exif"] = picture.getexif().tobytes()
    np.testing.assert_array_equal(pixels.eight_bit_rgb(picture), IMAGES[NAMES[0]][::-1, ::-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_images_with_names_are_matched_by_them_in_any_order(seed, stored, folder):
    expected = stored(folder, TABLE)
    pictures = shuffled(IMAGES, seed)
    paths = {name: folder / f"{name}.png" for name in pictures}
    forms = [pictures, pd.Series(list(pictures.values()), list(pictures)), paths, pd.Series(paths)]
    forms += [list(paths.values()), map(str, paths.values()), pd.Series(list(paths.values()))]
    for form in forms:
        assert stored(form, shuffled(TABLE, seed)) == expected


def test_a_list_of_paths_without_a_table_keeps_its_order(stored, folder):
    chosen = NAMES[:5]
    found = stored([folder / f"{name}.png" for name in chosen])
    assert list(found) == chosen != sorted(chosen)
    assert found == stored({name: IMAGES[name] for name in chosen})


def test_paths_with_one_stem_stay_apart(stored, tmp_path):
    paths = [tmp_path / side / "a.png" for side in ("right", "left")]
    for path, name in zip(paths, NAMES, strict=False):
        path.parent.mkdir()
        Image.fromarray(IMAGES[name]).save(path)
    expected = list(stored([IMAGES[name] for name in NAMES[:2]]).values())
    assert list(stored(paths).values()) == expected
    table = pd.DataFrame({"image_name": ["right/a", "left/a"]})
    assert list(stored(paths[::-1], table).values()) == expected


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((8, 8, 3)), "float64 of shape .* must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "several grey images as a list"),
        (Image.new("F", (8, 8)), "floating-point"),
        ({1: IMAGES[NAMES[0]], "1": IMAGES[NAMES[1]]}, "repeated names: 1, 1"),
        ({"": IMAGES[NAMES[0]]}, "cannot name an image"),
        (["a.png", "./a.png"], "repeats .*a.png"),
        (["absent.png"], "absent.png, which does not exist"),
        (["a.png", IMAGES[NAMES[0]]], "mixes paths"),
        (TABLE, "cannot be a data frame"),
        (3, "must be uint8"),
    ],
)
def test_images_that_cannot_be_read_rightly_are_refused(images, message, stored):
    with pytest.raises(api.InputError, match=message):
        stored(images)


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_are_matched_by_name_in_any_order(seed):
    expected = api.evaluate(predictions=SCORES.to_numpy(), table=TABLE, resamples=100)
    assert expected["auc"] == pytest.approx(roc_auc_score(TABLE["target"], SCORES))
    scores = shuffled(SCORES, seed)
    frame = scores.rename_axis("image_name").reset_index(name="score")
    for form in scores, scores.rename_axis("id"), scores.to_dict(), shuffled(frame, seed):
        assert api.evaluate(predictions=form, table=shuffled(TABLE, seed + 1), resamples=100) == expected


def test_tables_may_have_their_names_in_an_index_or_under_another_heading():
    expected = roc_auc_score(TABLE["target"], SCORES)
    renamed = {"table": TABLE.rename(columns={"image_name": "photo"}), "columns": {"image_name": "photo"}}
    for labels in (
        {"table": TABLE.set_index(["patient_id", "image_name"])},
        {"table": TABLE.set_index("image_name")["target"]},
        renamed,
    ):
        for scores in SCORES[::-1], SCORES.tolist():
            assert api.evaluate(predictions=scores, resamples=100, **labels)["auc"] == pytest.approx(expected)


def test_a_series_of_row_numbers_must_have_the_tables_order(stored):
    table, pictures = shuffled(TABLE, 0), pd.Series(list(IMAGES.values()))
    assert stored(pictures[table.index], table) == stored(pictures, TABLE) == stored(IMAGES, TABLE)
    with pytest.raises(api.InputError, match="only row numbers"):
        stored(pictures, table)


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (SCORES.to_numpy()[1:], "has 23 rows, and the table 24"),
        (SCORES.sort_values().reset_index(drop=True), "only row numbers"),
        (np.zeros((24, 2)), "give the positive one's"),
        (pd.concat([SCORES, SCORES[:1] / 2]), NAMES[0]),
        ({"a": SCORES, "b": SCORES}, "one at a time"),
        ({1: SCORES, "1": SCORES}, "read alike"),
    ],
)
def test_scores_that_cannot_be_matched_are_refused(predictions, message):
    with pytest.raises(api.InputError, match=message):
        api.evaluate(predictions=predictions, table=TABLE)


@pytest.mark.parametrize("seed", SEEDS)
def test_features_are_matched_by_name_in_any_order(seed, tmp_path):
    frame = shuffled(FEATURES, seed)
    forms = [
        frame,
        {"image_name": frame.index, "features": frame},
        {name: shuffled(row, seed + n) for n, (name, row) in enumerate(frame.iterrows())},
        pd.Series({name: row.to_dict() for name, row in frame.iterrows()}),
    ]
    for n, form in enumerate(forms):
        records = api.prepare(features=form, table=shuffled(TABLE, seed), out=tmp_path / str(n), folds=2)
        found = pd.DataFrame(records.vectors, records.rows["image_name"], records.manifest.feature_names)
        np.testing.assert_array_equal(found.loc[NAMES, FEATURES.columns], FEATURES)


def test_names_and_rows_of_features_in_two_orders_are_refused(tmp_path):
    features = {"image_name": TABLE["image_name"], "features": shuffled(FEATURES.reset_index(drop=True), 0)}
    with pytest.raises(api.InputError, match="not in one order"):
        api.prepare(features=features, table=TABLE, out=tmp_path / "records")


def test_the_same_arrays_find_their_finished_records(tmp_path, capsys):
    for _ in range(2):
        api.prepare(IMAGES, TABLE, tmp_path / "records", size=16)
    assert "already prepared" in capsys.readouterr().err
