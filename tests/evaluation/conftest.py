"""A trained study, which the tests of `reporting` share, and the inputs of a blend."""

import pandas as pd
import pytest

from ciffnet import api
from tests.evaluation.making import scored_models, train_study


@pytest.fixture
def study(tmp_path_factory):
    return train_study(tmp_path_factory.getbasetemp() / "study")


@pytest.fixture
def given():
    """The arguments of a sound blend. `test_table` keeps its labels, which the blend does not read."""
    (table, predictions), (test_table, submission) = scored_models(0, "train"), scored_models(1, "test")
    return {"table": table, "predictions": predictions, "test_table": test_table, "submission": submission}


@pytest.fixture
def blended(given, tmp_path):
    """Blends with some arguments replaced, and gives the summary and the submission's scores by name."""

    def run(**changes):
        summary = api.blend(**given | changes, out=tmp_path / "out")
        return summary, pd.read_csv(tmp_path / "out/submission.csv", index_col=0)["target"].sort_index()

    return run
