"""A step gives the same bits at every call, whether or not its weights have been packed."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import WIDTHS, assert_same, assuming_cache, count


def check_calls(function, x, weight):
    there = x.to("lazuli"), weight.to("lazuli")
    first, *later = [function(*there).cpu() for _ in range(4)]
    assert_same(first, function(x, weight), 2e-4)
    assert count("weights_packed") > 0
    assert_same(later, [first] * len(later), 0)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("cache", [0, 128 << 10])
@pytest.mark.parametrize(("channels", "side"), [(64, 28), (256, 14), (384, 9)])
def test_convolutions(configure, bits, cache, channels, side):
    configure(vector_bits=bits)
    x, weight = torch.randn(1, channels, side, side), torch.randn(channels, channels, 3, 3)
    with assuming_cache(cache):
        check_calls(lambda x, weight: F.conv2d(x, weight, padding=1), x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [1, 7, 20, 100])
@pytest.mark.parametrize("depth", [300, 2500])
def test_a_weight_that_is_first_read_in_place(dtype, rows, depth):
    x, weight = torch.randn(rows, depth, dtype=dtype), torch.randn(depth, 330, dtype=dtype)
    with assuming_cache(512 << 10):
        check_calls(torch.matmul, x, weight)


def test_a_number_that_has_changed_in_between():
    x = torch.rand(1000).to("lazuli")
    first, _, _, again = [(x**exponent).cpu() for exponent in (3.0, 2.5, 1.5, 3.0)]
    assert_same(again, first, 0)
