"""Chains of kernels that pass on large arrays run an image, or some rows, at a time."""

import copy

import pytest
import torch
from torch import nn

import lazuli
from support.compare import assert_same, assuming_cache, using_threads


class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.mix(x.mean([2, 3], keepdim=True)).sigmoid()


class Centered(nn.Module):
    """No band can do without the others."""

    def forward(self, x):
        return x - x.mean(0)


class Numbered(nn.Module):
    def forward(self, x):
        return x + torch.arange(len(x), device=x.device).view(-1, 1, 1, 1)


def inverted_residual(middle):
    return nn.Sequential(
        nn.Conv2d(8, 48, 1),
        nn.BatchNorm2d(48),
        nn.ReLU6(),
        nn.Conv2d(48, 48, 3, padding=1, groups=48),
        nn.SiLU(),
        middle,
        nn.Conv2d(48, 8, 1),
    ).eval()


def banded_kernels(model, x, threads=1):
    """Runs it three times, on other data each time: its weights are packed by then."""
    there = copy.deepcopy(model).to("lazuli")
    with assuming_cache(32 << 10), using_threads(threads), torch.no_grad():
        for scale in (1, 2, 3):
            with lazuli.explain() as explanation:
                got = there((x * scale).to("lazuli")).cpu()
            assert_same(got, model(x * scale))
    return [kernel.name for kernel in explanation.traces[-1]._kernels if "bands" in kernel.name]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("images", [6, 7, 16])
@pytest.mark.parametrize("middle", [nn.Identity, Numbered])
def test_expansion_depthwise_and_projection(threads, images, middle):
    names = banded_kernels(inverted_residual(middle()), torch.randn(images, 8, 30, 31), threads)
    assert any("k=8 n=48" in name for name in names)
    assert any("k=48 n=8" in name for name in names)


def test_a_gate_whose_mean_is_summed_in_parts_ends_the_bands():
    assert banded_kernels(inverted_residual(Gate(48)), torch.randn(8, 8, 30, 31)) == []


def test_what_mixes_the_images_ends_the_bands():
    names = banded_kernels(inverted_residual(Centered()), torch.randn(8, 8, 30, 31))
    assert not any("k=48 n=8" in name for name in names)


def test_the_rows_of_a_perceptron():
    model = nn.Sequential(nn.Linear(16, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 10))
    assert len(banded_kernels(model, torch.randn(3000, 16))) == 3


def test_small_arrays_stay_whole():
    assert banded_kernels(inverted_residual(nn.Identity()), torch.randn(4, 8, 9, 9)) == []


@torch.no_grad()
def test_an_update_in_place_waits_for_the_last_band():
    def step(x, first, second):
        x += (x @ first).tanh() @ second
        return x

    tensors = torch.randn(4096, 16), torch.randn(16, 200), torch.randn(200, 16) / 14
    with assuming_cache(32 << 10):
        got = step(*(tensor.to("lazuli") for tensor in tensors)).cpu()
    assert_same(got, step(*tensors))
