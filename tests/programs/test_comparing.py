"""`assert_same`, which most tests rely on, lets no error hide."""

import math

import pytest
import torch

from support.compare import assert_same

WANTED = torch.tensor([1e9, 1.0, -2.0, 3.0, 0.0, math.inf, math.nan])


def test_rounding_passes():
    assert_same(WANTED * (1 + 1e-5) + 1e-5, WANTED)


@pytest.mark.parametrize(
    ("position", "value"), [(0, 1.001e9), (1, 1.001), (4, 0.001), (4, math.nan), (5, 1e30), (6, 0)]
)
def test_an_error_shows_beside_a_huge_element(position, value):
    got = WANTED.clone()
    got[position] = value
    with pytest.raises(AssertionError):
        assert_same(got, WANTED)


def test_another_type_or_shape_fails():
    for got in (WANTED.double(), WANTED[None]):
        with pytest.raises(AssertionError):
            assert_same(got, WANTED)
