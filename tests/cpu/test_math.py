"""The inline math functions, against double precision, over the whole range of a float."""

import math

import pytest
import torch

from support.compare import WIDTHS

FUNCTIONS = ["exp", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos"]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 1e-39, 1.0, -1.0, 3e38, -3e38]


def floats():
    bits = torch.arange(-(2**31), 2**31, 1021).to(torch.int32).view(torch.float32)
    return torch.cat([bits, torch.linspace(-6, 6, 1 << 20), torch.linspace(-105, 90, 1 << 19)])


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp(name, bits, configure):
    configure(vector_bits=bits)
    function, x = getattr(torch, name), floats()
    got, exact = function(x.to("lazuli")).cpu(), function(x.double())
    rounded = exact.float()
    finite = rounded.isfinite()
    assert torch.equal(got[~finite].nan_to_num(0.5, 1, -1), rounded[~finite].nan_to_num(0.5, 1, -1))
    ulp = (rounded[finite].frexp().exponent - 24).double().exp2()
    ulp = ulp.where(rounded[finite] != 0, 0).clamp_min(2.0**-149)
    assert ((got[finite].double() - exact[finite]).abs() / ulp).max() <= 4


@pytest.mark.parametrize("name", [*FUNCTIONS, "sqrt", "rsqrt", "sigmoid", "relu", "round"])
def test_special_values_are_eagers(name):
    function, x = getattr(torch, name), torch.tensor(SPECIAL)
    got, wanted = function(x.to("lazuli")).cpu(), function(x)
    torch.testing.assert_close(got, wanted, rtol=5e-7, atol=2.0**-149, equal_nan=True)
    # In fp32 with AVX2, eager's log1p loses the sign of the smallest denormal.
    signs = function(x.double()).signbit()
    assert torch.equal(got.signbit()[~wanted.isnan()], signs[~wanted.isnan()])
