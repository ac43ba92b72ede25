"""The tests of `evaluation` share this study, which is trained once."""

import pytest

from tests.evaluation.making import train_study


@pytest.fixture
def study(tmp_path_factory):
    return train_study(tmp_path_factory.getbasetemp() / "study")
