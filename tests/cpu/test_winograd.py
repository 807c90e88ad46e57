"""Winograd's algorithm runs where it should, and never where it would cost an output its digits."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazuli
from support.compare import compile_with_lazuli, count, using_threads


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


def operands(side=(30, 27)):
    return torch.randn(2, 64, *side), torch.randn(72, 64, 3, 3) / 24


def assert_close_to_fp64(got, wanted):
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


@torch.no_grad()
def test_ordinary_data_takes_winograd():
    x, weight = operands()
    there = x.to("lazuli"), weight.to("lazuli")
    with lazuli.explain() as explanation:
        got = convolve(*there).cpu()
    assert any("winograd" in kernel.name for kernel in explanation.traces[-1]._kernels)
    assert count("weights_packed") == 1  # Only the launch that ran can have packed the filter.
    assert "winograd" in explanation.text()  # The branch that never ran has no time.
    assert_close_to_fp64(got, convolve(x.double(), weight.double()))


@pytest.mark.parametrize("front_end", ["device", "compile"])
@pytest.mark.parametrize("side", [(32, 32), (30, 27), (9, 9)])
@torch.no_grad()
def test_an_outlier_reaches_only_the_outputs_that_read_it(front_end, side):
    x, weight = operands(side)
    device = "lazuli" if front_end == "device" else "cpu"
    run = convolve if front_end == "device" else compile_with_lazuli(convolve, dynamic=False)
    kept = weight.to(device)
    # Ordinary data comes between, since the choice is made anew at each run.
    for value in (1.0, -1e9, 1.0, 3e4, math.inf, math.nan, 1.0):
        for row, column in ((5, 6), (side[0] - 1, 0)):
            image = x.clone()
            image[1, 7, row, column] = value
            got = run(image.to(device), kept).cpu()
            wanted = convolve(image.double(), weight.double())
            assert torch.equal(got.isfinite(), wanted.isfinite())
            for result in (got, wanted):
                result[1, :, row - 1 : row + 2, max(column - 1, 0) : column + 2] = 0
            assert_close_to_fp64(got, wanted)


def test_a_region_without_data_stays_out_of_the_gradients():
    x, weight = operands((32, 32))
    x[:, :, :, 19:] = -1e9
    grad = torch.randn(2, 72, 32, 32) / 32
    grad[:, :, :, 18:] = 0

    def gradients(x, weight, grad):
        inputs = x.requires_grad_(), weight.requires_grad_()
        return torch.autograd.grad(convolve(*inputs), inputs, grad)

    got = gradients(x.to("lazuli"), weight.to("lazuli"), grad.to("lazuli"))
    wanted = gradients(x.double(), weight.double(), grad.double())
    for pair in zip(got, wanted, strict=True):
        assert_close_to_fp64(*pair)
    assert got[0][..., 19:].count_nonzero().item() == 0


@torch.no_grad()
def test_the_transform_does_not_overflow_where_the_result_fits():
    x, weight = operands()
    got = convolve((x * 1e37).to("lazuli"), weight.to("lazuli")) / 1e37
    assert_close_to_fp64(got, convolve(x.double(), weight.double()))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("images", "channels", "filters", "side"),
    [(1, 192, 200, 15), (3, 320, 211, 7), (2, 144, 161, 30)],
)
def test_a_large_filter_is_transformed_in_chunks(images, channels, filters, side, threads):
    x, grad = (torch.randn(images, size, side, side) for size in (channels, filters))
    weight = torch.randn(filters, channels, 3, 3) / channels**0.5 / 3
    weight = weight.contiguous(memory_format=torch.channels_last) if images == 2 else weight

    def results(x, weight, grad):
        y = convolve(x.requires_grad_(), weight.requires_grad_())
        return y, *torch.autograd.grad(y, x, grad)

    with using_threads(threads), lazuli.explain() as explanation:
        got = results(*(t.to("lazuli") for t in (x, weight, grad)))
        lazuli.sync()
    assert any("winograd" in kernel.name for kernel in explanation.traces[-1]._kernels)
    assert count("weights_packed") == 0
    for pair in zip(got, results(x.double(), weight.double(), grad.double()), strict=True):
        assert_close_to_fp64(*pair)


@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 32, 150, 131), 1), ((23, 32, 30, 27), 0), ((1, 32, 701, 790), 1), ((2, 32, 530, 515), 0)],
)
@torch.no_grad()
def test_large_images_go_by_in_bands_and_strips(shape, padding):
    x, weight = torch.randn(shape), torch.randn(40, 32, 3, 3) / 17
    got = F.conv2d(x.to("lazuli"), weight.to("lazuli"), padding=padding)
    torch.testing.assert_close(got.cpu(), F.conv2d(x, weight, padding=padding), atol=1e-4, rtol=0)


@pytest.mark.parametrize("row", [0, 300, 700])
@torch.no_grad()
def test_each_strip_has_its_own_guard(row):
    x, weight = torch.randn(1, 32, 701, 790), torch.randn(32, 32, 3, 3) / 17
    x[0, 5, row, 40] = math.inf
    got = convolve(x.to("lazuli"), weight.to("lazuli")).cpu()
    torch.testing.assert_close(got, convolve(x, weight), atol=1e-4, rtol=0, equal_nan=True)
