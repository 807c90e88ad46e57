"""Means, variances, norms and normalization layers are as close to fp64 as eager's, on any data."""

import math

import pytest
import torch
import torch.nn.functional as F

from support.compare import compile_with_lazuli
from support.fuzzer.data import normal

LONG_BATCH, LONG_ROWS = (3000, 4, 6), (3, 16, 771)
DATA = {
    "offset": {"offset": 1000},
    "far_offset": {"offset": 1e6},
    "constant": {"scale": 0, "offset": 3.3},
    "huge": {"scale": 1e20},
    "tiny": {"scale": 1e-25},
    "outlier": {"outlier": -1e9},
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


STATISTICS = {
    "var_mean_of_columns": lambda x: torch.stack(torch.var_mean(x, 0, correction=0)),
    "norm_of_channels": lambda x: x.norm(dim=(0, 2)),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    "mean_of_channels": lambda x: x.mean((0, 2)),
    "var_of_channels": lambda x: x.var((0, 2)),
    "std_of_rows": lambda x: x.std(-1),
    "std_of_all": lambda x: x.std(),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-2:], eps=1e-12),
    "group_norm": lambda x: F.group_norm(x, 2, eps=1e-12),
    "instance_norm": F.instance_norm,
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    "batch_norm_channels_last": lambda x: F.batch_norm(channels_last(x), None, None, training=True),
    "batch_norm_of_a_slice": lambda x: F.batch_norm(x[..., 1:], None, None, training=True),
    "inference_on_a_slice": lambda x: F.batch_norm(
        x[..., 1:], x.detach()[0, :, 0].clone(), x.new_ones(x.size(1))
    ),
}


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    (grad,) = torch.autograd.grad(y, x, normal(y.shape, seed=1).to(y))
    return y.detach().cpu().double(), grad.cpu().double()


def size(tensor):
    return tensor.square().mean().sqrt().nan_to_num(math.inf, math.inf).item()


def assert_as_accurate(actual, function, x):
    """The test of the conformance run: thrice eager's error against fp64, and one rounding."""
    references = with_gradient(function, x), with_gradient(function, x.double())
    for got, eager, exact in zip(actual, *references, strict=True):
        assert size(got - exact) <= 3 * size(eager - exact) + torch.finfo(x.dtype).eps * size(exact)


@pytest.mark.parametrize("shape", [LONG_BATCH, LONG_ROWS], ids=["long_batch", "long_rows"])
@pytest.mark.parametrize("name", STATISTICS)
def test_as_accurate_as_eager(name, shape):
    for options in DATA.values():
        x = normal(shape, seed=0, **options)
        assert_as_accurate(with_gradient(STATISTICS[name], x.to("lazuli")), STATISTICS[name], x)


@pytest.mark.parametrize("name", ["var_of_channels", "std_of_all", "layer_norm", "batch_norm"])
def test_as_accurate_when_compiled(name):
    compiled = compile_with_lazuli(STATISTICS[name])
    for options in DATA.values():
        x = normal(LONG_BATCH, seed=0, **options)
        assert_as_accurate(with_gradient(compiled, x), STATISTICS[name], x)


def test_channel_statistics_of_a_long_batch():
    readings = torch.rand(50000, 16, 8) + 1000
    exact = [t.float() for t in torch.var_mean(readings.double(), (0, 2))]
    x = readings.to("lazuli")
    running = [torch.zeros(16, device="lazuli") for _ in range(2)]
    F.batch_norm(x, running[1], running[0], training=True, momentum=1.0)
    for actual in (torch.var_mean(x, (0, 2)), running):
        torch.testing.assert_close([t.cpu() for t in actual], exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [3, 100, 768, 70_001])
def test_constant_data_has_no_spread(count, dtype):
    values = torch.tensor([0.1, 0.7, 3.3, -1234.567], dtype=dtype)
    columns = values.repeat(count, 1).to("lazuli")
    rows = values[:, None].repeat(1, count).to("lazuli")
    for deviation, center in (torch.std_mean(columns, 0), torch.std_mean(rows, 1)):
        assert not deviation.any()
        assert torch.equal(center.cpu(), values)
    assert not F.layer_norm(rows, (count,), eps=1e-12).any()
    assert not F.group_norm(rows[None], 4, eps=1e-12).any()
    assert not F.batch_norm(columns, None, None, training=True, eps=1e-12).any()


@pytest.mark.parametrize("scale", [1e20, 1e37, 1e-25, 1e-36])
def test_deviation_covers_the_float_range(scale):
    x = torch.rand(10, 1000) * scale
    for dim in (0, 1, None):
        exact = x.double().std(dim).float()
        torch.testing.assert_close(x.to("lazuli").std(dim).cpu(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_bad_value_spoils_only_its_own_row(value):
    x = torch.rand(3, 40)
    x[1, 7] = value
    for function in (lambda x: x.var(1), lambda x: F.layer_norm(x, (40,))):
        torch.testing.assert_close(function(x.to("lazuli")).cpu(), function(x), equal_nan=True)


def test_a_channels_last_gradient_with_a_dimension_of_one():
    """Eager misreads this one, so the formula is the judge."""
    x, variance = torch.randn(5, 48, 1, 4, 12), torch.rand(48) + 0.5
    grad = torch.randn(x.numel()).as_strided(x.shape, (2304, 1, 1, 576, 48))
    there = x.to("lazuli").requires_grad_()
    y = F.batch_norm(there, torch.zeros(48, device="lazuli"), variance.to("lazuli"), eps=0.01)
    y.backward(grad.to("lazuli"))
    torch.testing.assert_close(there.grad.cpu(), grad / (variance.view(48, 1, 1, 1) + 0.01).sqrt())
