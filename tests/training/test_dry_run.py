import re

import pytest

from ciffnet import api
from tests.making import SMALL, odd_vectors


@pytest.mark.parametrize("kind", ["frozen backbone", "features"])
def test_it_estimates_each_phase_without_any_cache_and_writes_nothing(cohort, tmp_path, capsys, kind):
    records, settings = cohort / "records", SMALL | {"freeze_backbone": True, "mksa": False}
    if kind == "features":
        table, vectors = odd_vectors(40, 4)
        records, settings = api.prepare(features=vectors, table=table, out=tmp_path / "set", folds=2).path, {}
    planned = api.train(records, tmp_path / "run", dry_run=True, controls=True, **settings)
    printed = capsys.readouterr().out
    assert re.findall(r"phase (\d)", printed) == ["1", "2", "3"]
    assert ("cache, for all folds" in printed) == bool(settings)
    assert not planned.path.exists()
