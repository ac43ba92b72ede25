"""Figures have the digits that their intervals support."""

import pytest

from ciffnet.evaluation.formatting import bounded, signed


@pytest.mark.parametrize(
    ("bounds", "text"),
    [
        ([0.71234, 0.97891], "0.91 (0.71 to 0.98)"),
        ([0.89012, 0.93456], "0.912 (0.890 to 0.935)"),
        ([0.91012, 0.91456], "0.9123 (0.9101 to 0.9146)"),
        ([0.91234, 0.91235], "0.9123 (0.9123 to 0.9123)"),
        (None, "0.91"),
    ],
)
def test_a_figure_has_the_digits_that_its_interval_supports(bounds, text):
    assert bounded({"auc": 0.91234, "auc_ci": bounds}) == text


def test_a_gain_has_them_too():
    assert signed(0.01234, [-0.00312, 0.02789]) == "+0.012 (-0.003 to +0.028)"
    assert signed(0.1234, [-0.0312, 0.2789]) == "+0.12 (-0.03 to +0.28)"
    assert signed(None, None) == "undefined"


@pytest.mark.parametrize(
    ("bounds", "text"),
    [([0.0031, 0.2436], "+0.123 (+0.003 to +0.244)"), ([-0.0004, 0.2472], "+0.1234 (-0.0004 to +0.2472)")],
)
def test_rounding_does_not_hide_on_which_side_of_0_an_interval_ends(bounds, text):
    assert signed(0.1234, bounds) == text
