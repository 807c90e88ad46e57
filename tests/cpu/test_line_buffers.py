"""A window, what writes its operand and what reads its result, fused a line at a time."""

import copy
import random

import pytest
import torch
from torch import nn

import lazuli
from support.compare import WIDTHS, assert_same, assuming_cache, count, using_threads
from support.quantized import error_of

CACHE = 64 << 10


class Block(nn.Sequential):
    def __init__(self, kernel=3, stride=1, padding=1, dilation=1, middle=None):
        depthwise = nn.Conv2d(24, 24, kernel, stride, padding, dilation, 24)
        expansion = nn.Conv2d(8, 24, 1), nn.BatchNorm2d(24), nn.ReLU6()
        super().__init__(*expansion, middle or depthwise, nn.SiLU(), nn.Conv2d(24, 8, 1))
        self.eval()

    def forward(self, x):
        y = super().forward(x)
        return x + y if x.shape == y.shape else y


@torch.no_grad()
def fused_launches(model, x, threads=1, check=assert_same):
    """Runs it three times, on other data each time: its weights are packed by then."""
    there = copy.deepcopy(model).to("lazuli")
    with assuming_cache(CACHE), using_threads(threads):
        for scale in (1, 0.5, -1):
            with lazuli.explain() as explanation:
                got = there((x * scale).to("lazuli")).cpu()
            check(got, model(x * scale))
    assert count("replays") == 0
    names = (kernel.name for trace in explanation.traces for kernel in trace._kernels)
    return [name for name in names if name.startswith("lines of")]


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("images", "threads"), [(1, 1), (1, 2), (3, 2), (2, 5)])
def test_expansion_depthwise_and_projection(configure, bits, images, threads):
    configure(vector_bits=bits)
    (name,) = fused_launches(Block(), torch.randn(images, 8, 53, 41), threads)
    assert "k=8 n=24" in name and "k=24 n=8" in name


def test_any_window():
    rng, fused = random.Random(0), 0
    for _ in range(16):
        kernel, stride, dilation = (
            [rng.choice(x) for _ in "hw"] for x in ([2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
        )
        model = Block(kernel, stride, [rng.randint(0, 3) for _ in "hw"], dilation)
        x = torch.randn(rng.randint(1, 2), 8, rng.randint(40, 70), rng.randint(30, 80))
        fused += len(fused_launches(model, x, rng.randint(1, 3)))
    assert fused >= 8


@pytest.mark.parametrize(
    "middle",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.Sequential(nn.ConstantPad2d((0, 1, 0, 1), 7.0), nn.Conv2d(24, 24, 3, 2, groups=24)),
    ],
    ids=["pool", "padded at one end"],
)
def test_other_borders(middle):
    assert fused_launches(Block(middle=middle), torch.randn(2, 8, 50, 60), 2)


def test_bytes():
    x = torch.randn(1, 8, 70, 90)
    model = lazuli.quantize(Block(), calibration=[x, -x])

    def check(got, wanted):
        assert error_of(got, wanted) < 1e-3  # A last bit may round an input the other way.

    assert fused_launches(model, x, 2, check)


def test_a_stencil_goes_down_each_plane():
    class Blur(nn.Module):
        def forward(self, x):
            x = nn.functional.pad(x.sin(), (1, 1, 1, 1))
            return x[..., :-2, 1:-1] + x[..., 2:, 1:-1] - x[..., 1:-1, :-2] * x[..., 1:-1, 2:]

    assert fused_launches(Blur(), torch.randn(3, 60, 300), 2)


def test_an_operand_that_another_reads_stays_whole():
    class Twice(nn.Conv2d):
        def forward(self, x):
            x = nn.functional.pad(x, (1, 1, 1, 1))
            return super().forward(x) + x.mean()

    model = Block(middle=Twice(24, 24, 3, groups=24))
    assert fused_launches(model, torch.randn(1, 8, 53, 41)) == []


def test_an_operand_of_many_pieces_stays_whole():
    class Stacked(nn.Module):
        def forward(self, x):
            x = torch.stack([row * 2 for row in x])
            return x[2:, 1:-1] + x[:-2, 1:-1]

    assert fused_launches(Stacked(), torch.randn(80, 400)) == []


def test_small_images_stay_whole():
    assert fused_launches(Block(), torch.randn(1, 8, 14, 26)) == []


@torch.no_grad()
def test_an_input_is_overwritten_only_after_the_last_line():
    model, x = Block(), torch.randn(1, 8, 53, 41).contiguous(memory_format=torch.channels_last)
    there, moved = copy.deepcopy(model).to("lazuli"), x.to("lazuli")
    with assuming_cache(CACHE), using_threads(2):
        assert_same(moved.copy_(there(moved)), model(x))


@torch.no_grad()
def test_a_package_keeps_its_rings(tmp_path):
    model, x = Block(), torch.randn(1, 8, 300, 400)  # Too large for any processor's caches.
    lazuli.package(model, [(x,)], tmp_path / "block.lazuli")
    for threads in (1, 3):
        assert_same(lazuli.load(tmp_path / "block.lazuli", threads=threads)(x), model(x))
