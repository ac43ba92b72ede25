"""The check on pairings, tried on eleven public models' scores for ISIC 2020."""

from itertools import combinations

import pandas as pd
import pytest

from ciffnet.blending.likeness import doubts
from ciffnet.blending.submissions import Submission, side_by_side
from ciffnet.runs.members import read_members
from ciffnet.runs.score_files import read_test_scores


def test_true_pairings_raise_no_doubt_and_most_swaps_do(sample_data):
    files = sorted(sample_data.glob("isic2020/public_scores/oof_*.csv"))
    if not files:
        pytest.skip("The sample data has no public scores")
    members = read_members([], files, [sample_data / "isic2020/tables/train.csv"], None, None, None, True)
    read = [
        read_test_scores(file.with_name(file.name.replace("oof", "submission")), "melanoma", {})
        for file in files
    ]
    true = [
        Submission(f.stem, f.name, column, "order", one) for f, (column, one) in zip(files, read, strict=True)
    ]
    scores = side_by_side(true, members)
    assert doubts(true, scores, members) == []

    # The names of the images are beside the point here, and checking them all is slow.
    members = members._replace(rows=members.rows[:1])
    caught = 0
    for one, other in combinations(true, 2):
        swapped = pd.DataFrame({one.member: scores[other.member], other.member: scores[one.member]})
        two = members._replace(scores=members.scores[list(swapped)])
        caught += any("If they are swapped" in doubt for doubt in doubts([one, other], swapped, two))
    assert caught >= 50
