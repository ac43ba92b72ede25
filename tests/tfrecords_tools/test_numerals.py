from pathlib import Path

import pandas as pd
import pytest

from tfrecords_tools import command
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.features import read_features


def features(folder, area, other=("1", "2")):
    table = pd.DataFrame({"image": ["a", "b"], "Area px": area, "Other": other})
    table.to_csv(folder / "f.csv", index=False)
    return read_features(folder / "f.csv")


@pytest.mark.parametrize(
    ("area", "other", "expected"),
    [
        (["1,234", "987.5"], ["1", "2"], [1234, 987.5]),
        (["1,234", "1,234,567"], ["1", "2"], [1234, 1234567]),
        (["1,234", "987"], ["0.5", "2"], [1234, 987]),
        (["1,234", "0,987"], ["0.5", "2"], [1.234, 0.987]),
        (["1,234", "987"], ["0,5", "2"], [1.234, 987]),
        (["1.234", "987"], ["0,5", "2"], [1234, 987]),
        (["1.234", "987"], ["1", "2"], [1.234, 987]),
        (["\N{MINUS SIGN}1.5", "\N{MINUS SIGN}1,234"], ["1", "2"], [-1.5, -1234]),
        (["1.234,5", "-2.000"], ["1", "2"], [1234.5, -2000]),
        (["1\u202f234,5", "1'234.5"], ["1", "2"], [1234.5, 1234.5]),
    ],
)
def test_thousands_separators(tmp_path, area, other, expected):
    assert features(tmp_path, area, other).vectors[:, 0].tolist() == pytest.approx(expected)


def test_a_comma_that_could_be_either_is_refused(tmp_path):
    with pytest.raises(InputError, match="column Area px has '1,234', which may be"):
        features(tmp_path, ["1,234", "987"])


def test_features_are_printed_and_blamed_as_typed(tmp_path, capsys):
    cases = Path(__file__).parents[1] / "cases"
    table = pd.read_csv(cases / "features/id-column.csv").set_axis(["ID", "Asym", "Border px", "RGB"], axis=1)
    table.to_csv(tmp_path / "f.csv", index=False)
    command.prepare(tmp_path / "a", [cases / "tables/labels.csv"], features=tmp_path / "f.csv", folds=2)
    assert "The features are Asym, Border px, RGB." in capsys.readouterr().out
    table.assign(RGB=table["RGB"].mask(table.index == 3)).to_csv(tmp_path / "f.csv", index=False)
    with pytest.raises(InputError, match=r"img03: a feature is blank.*\(RGB\)"):
        command.prepare(tmp_path / "b", [cases / "tables/labels.csv"], features=tmp_path / "f.csv", folds=2)
