"""--age, --sex and --site in the place of a table."""

import numpy as np
import pandas as pd
import pytest

from ciffnet import api
from ciffnet.data.synthetic import generate
from tests.making import SMALL

FACTS = {"age": 60, "sex": "F", "site": "Torso"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("patient"), 1, seed=3, prefix="NEW").parent / "images"


def test_they_score_as_an_equal_table_does(cohort, images, tmp_path, capsys):
    options = {"fold": 0, "phase": 1, "epochs": (1, 0, 0), "metadata": True}
    run = api.train(cohort / "records", tmp_path / "run", **options, **SMALL).path
    files = sorted(images.iterdir())
    table = pd.DataFrame({"image_name": [file.stem for file in files], "patient_id": "patient", **FACTS})
    expected = api.predict(run, images=images, table=table)
    assert api.predict(run, images=images, **FACTS).equals(expected)
    assert "Warning" not in capsys.readouterr().err
    assert not api.predict(run, images=images, age=60).equals(expected)
    assert "or give --sex." in capsys.readouterr().err
    [(_, from_table)] = api.model_inputs(run, images=images, table=table)
    [(_, from_flags)] = api.model_inputs(run, images=files, **FACTS)
    np.testing.assert_equal(from_flags, from_table)


def test_a_run_without_metadata_warns_and_still_shows_them(trained, images, capsys):
    found = api.predict(trained.path, images=images, details=True, **FACTS)
    assert "Warning: the scores ignore --age, --sex, --site" in capsys.readouterr().err
    assert found[["age", "sex", "site"]].drop_duplicates().to_numpy().tolist() == [[60, "female", "torso"]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"age": 1964}, "years from 0 to 110, not 1964"),
        ({"age": -1}, "years"),
        ({"age": float("nan")}, "years"),
        ({"age": "sixty"}, "years"),
        ({"sex": "w"}, "'w' is not known.*female"),
        ({"site": "rumpf"}, "'rumpf' is not known.*torso"),
        ({"age": 0, "table": "table.csv"}, "--age cannot go with --table"),
        ({"site": "back", "records": "records", "images": None}, "--site cannot go with --records"),
    ],
)
def test_what_cannot_be_meant_is_refused(trained, images, given, message):
    with pytest.raises(api.InputError, match=message):
        api.predict(trained.path, **{"images": images} | given)
