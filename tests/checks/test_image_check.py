"""The check of each image, as `predict` and `evaluate --test` give it."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from ciffnet import api
from ciffnet.cli.predict import predict
from ciffnet.cli.train import train
from ciffnet.data import loading
from ciffnet.data.synthetic import generate
from ciffnet.runs import weights
from tfrecords_tools._support.program import make_app

SPOILT = {
    "NEW_000000": "unlike the training images",
    "NEW_000001": "blurred",
    "NEW_000002": "blank or nearly so",
    "NEW_000003": "far smaller than the model's size",
}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Three new patients, of whom the first has four bad images. Only the first two are positive."""
    folder = tmp_path_factory.mktemp("new")
    table = pd.read_csv(generate(folder, 3, seed=7, prefix="NEW"))
    table.assign(target=(table.index < 2).astype(int)).to_csv(folder / "table.csv", index=False)
    files = [folder / f"images/{name}.jpg" for name in SPOILT]
    with Image.open(files[1]) as second, Image.open(files[3]) as fourth:
        spoilt = [
            Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)),
            second.filter(ImageFilter.GaussianBlur(2)),
            Image.new("RGB", (32, 32), "grey"),
            fourth.resize((40, 12)),
        ]
    for image, file in zip(spoilt, files, strict=True):
        image.save(file, quality=95)
    api.prepare(folder / "images", folder / "table.csv", folder / "records", size=32, folds=1)
    return folder


def test_bad_images_are_named_with_their_reasons_and_siblings(trained, new, tmp_path, capsys, monkeypatch):
    decoded, decode = [], loading.decode_jpeg
    monkeypatch.setattr(loading, "decode_jpeg", lambda jpeg, into: decoded.append(jpeg) or decode(jpeg, into))
    found = api.predict(trained.path, images=new / "images", table=new / "table.csv", details=True, tta=2)
    assert len(found) == 34 and len(decoded) == 2 * trained.config.batch_size  # The last batch is padded.
    warnings = found.set_index("image_name")["warning"]
    assert found.columns[-1] == "warning" and set(warnings.index[warnings != ""]) == set(SPOILT)
    assert all(reason in warnings[name].split("; ") for name, reason in SPOILT.items())
    said = capsys.readouterr().err
    assert f"Warning: 4 of {len(found)} images failed the image check" in said
    siblings = min((found["patient_id"] == "NEW_P0000").sum() - 1, trained.config.scoring_context)
    assert f"NEW_000000: {warnings['NEW_000000']}. It was context for {siblings} lesions: NEW_0" in said

    page = tmp_path / "page.html"
    options = {"fold": 0, "phase": 1, "report": page, "patient": "NEW_P0000"}
    api.predict(trained.path, records=new / "records", **options)
    said = capsys.readouterr().err
    assert SPOILT["NEW_000003"] in said and "It was context" not in said
    assert "blank or nearly so" in page.read_text()


def test_swapped_red_and_blue_and_negatives_are_marked(trained, new):
    good = [np.asarray(Image.open(file)) for file in sorted((new / "images").iterdir())[4:]]
    for change, marked in (lambda x: x, False), (lambda x: x[..., ::-1], True), (lambda x: 255 - x, True):
        warnings = api.predict(trained.path, images=list(map(change, good)), details=True)["warning"]
        assert (warnings.str.contains("red and blue swapped, or a negative") == marked).all()


def test_a_profile_from_before_colours_opens_and_gains_them(trained, new, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    for file in run.glob("fold*/phase*/pictures.npz"):
        weights.save(file, {name: one for name, one in weights.load(file).items() if "colour" not in name})
    swapped = [np.asarray(Image.open(new / "images/NEW_000009.jpg"))[..., ::-1]]
    assert "swapped" not in api.predict(run, images=swapped, fold=0, details=True)["warning"][0]
    api.train(run=run, fold=0)
    assert "swapped" in api.predict(run, images=swapped, fold=0, details=True)["warning"][0]


def test_evaluate_gives_their_share(trained, new):
    result = api.evaluate(trained.path, test=new / "records", resamples=100)
    found = result["doubtful_pictures"]
    assert (found["images"], found["share_among_positives"]) == (4, 1)
    assert found["share"] == 4 / len(pd.read_csv(new / "table.csv"))
    assert found["by_reason"]["blank"] == found["by_reason"]["small"] == 1
    assert any("4 images" in note and "a sign" in note for note in result["notes"])


def test_a_run_without_profiles_scores_alike_and_gains_the_same_ones(trained, new, tmp_path, capsys):
    run = shutil.copytree(trained.path, tmp_path / "an old run")
    files = sorted(run.glob("fold*/phase*/pictures.npz"))
    before = [weights.load(file) for file in files]
    for file in files:
        file.unlink()
    checked, unchecked = (
        api.predict(one, records=new / "records", details=True) for one in (trained.path, run)
    )
    assert checked["target"].equals(unchecked["target"]) and set(unchecked["warning"]) == {""}
    [message] = [line for line in capsys.readouterr().err.splitlines() if "has no profile" in line]
    assert not message.startswith("Warning") and not any(file.exists() for file in files)

    for command in message.partition("trains nothing: ")[2].split(" && "):
        make_app(train, predict)(shlex.split(command)[1:], standalone_mode=False)
    assert "epoch" not in capsys.readouterr().err and len(files) == 5
    for file, arrays in zip(files, before, strict=True):
        for name, array in weights.load(file).items():
            np.testing.assert_allclose(array, arrays[name], rtol=1e-3, atol=1e-3)

    files[2].write_bytes(b"cut short")
    with pytest.raises(api.InputError, match=r"pictures\.npz is damaged.*--fold 0 --phase 3"):
        api.predict(run, records=new / "records")
