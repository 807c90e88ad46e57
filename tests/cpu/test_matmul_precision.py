"""`torch.set_float32_matmul_precision("high")`: 16-bit integers, where they are as true as TF32."""

import copy

import pytest
import torch
from torch import nn

import lazuli
from support.compare import WIDTHS, assert_same, compile_with_lazuli, count, precision

pytestmark = pytest.mark.skipif(max(WIDTHS) < 256, reason="only x86's wide vectors gain")


def product(a, b, name="high"):
    with precision(name):
        return a.to("lazuli") @ b.to("lazuli")


def as_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).double()


def spread(*shape, octaves=12):
    return 2 ** (torch.rand(shape) * 2 * octaves - octaves)


def with_outliers(x, size):
    return x * torch.where(torch.rand_like(x) < 0.002, size, 1)


def with_one_large_column(x):
    return x.index_fill(1, torch.tensor(5), 1e5)


# Each changes two normal matrices. The first few must stay with the integers.
KINDS = {
    "normal": lambda a, b: (a, b),
    "rows and columns": lambda a, b: (a * spread(len(a), 1), b * spread(b.shape[1])),
    "zero rows": lambda a, b: (a * (torch.arange(len(a)) % 3)[:, None], b),
    "after a ReLU": lambda a, b: (a.relu(), b),
    "positive": lambda a, b: (a.abs(), b.abs() + 3),
    "opposed depths": lambda a, b: (a * (s := spread(len(b), octaves=4)), b / s[:, None]),
    "outliers": lambda a, b: (with_outliers(a, 30), with_outliers(b, 1000)),
    "depths": lambda a, b: (a * spread(len(b)), b),
    "lost in a step": lambda a, b: (with_one_large_column(a.abs() / 2), b.abs() + 3),
    "tiny": lambda a, b: (a * 1e-25, b * 1e-5),
    "huge": lambda a, b: (a * 1e25, b * 1e5),
}
IN_INTEGERS = list(KINDS)[:6]


@pytest.mark.parametrize("depth", [300, 2001, 65536])
@pytest.mark.parametrize("kind", KINDS)
def test_each_row_and_column_is_within_twice_tf32s_error(kind, depth):
    a, b = KINDS[kind](torch.randn(270, depth), torch.randn(depth, 260))
    exact, got = a.double() @ b.double(), product(a, b).cpu()
    errors, allowed = got - exact, as_tf32(a) @ as_tf32(b) - exact
    for dim in (0, 1):
        assert (errors.norm(dim=dim) <= 2 * allowed.norm(dim=dim)).all()
    assert kind not in IN_INTEGERS or errors.norm() > allowed.norm() / 10
    assert count("replays") == 0


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_largest_sums_in_any_layout(configure, bits):
    configure(vector_bits=bits)
    a = torch.randn(300, 770)
    a[0], a[1] = 1, torch.arange(770) < 2
    for left in (a, a.T.contiguous().T):
        for right in (a.T, -a.T.contiguous()):
            assert_same(product(left, right), left @ right, 3e-3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_row(bad):
    a, b = torch.randn(300, 200), torch.randn(200, 300)
    a[3, 4] = bad
    assert_same(product(a, b), a @ b)


def test_each_product_has_the_precision_that_it_was_called_with():
    a, b = torch.randn(300, 200), torch.randn(200, 300)
    wanted = product(a, b, "highest").cpu()
    moved = a.to("lazuli"), b.to("lazuli")
    for multiply, operands in (
        (torch.mm, moved),
        (lazuli.capture(torch.mm), moved),
        (compile_with_lazuli(lambda a, b: a @ b), (a, b)),
    ):
        before = [multiply(*operands) for _ in range(3)][-1]
        with precision("high"):
            loose = [multiply(*operands) for _ in range(3)][-1]
            assert torch.equal(before.cpu(), wanted)
        assert torch.equal(multiply(*operands).cpu(), wanted)
        assert not torch.equal(loose.cpu(), wanted)
        assert_same(loose, wanted, 3e-3)


def test_a_loss_curve_stays_on_fp32s():
    start = nn.Sequential(nn.Linear(300, 400), nn.GELU(), nn.Linear(400, 300)).to("lazuli")
    x, curves = torch.randn(384, 300).to("lazuli"), []
    for name in ("highest", "high"):
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters())
        with precision(name):
            for _ in range(20):
                optimizer.zero_grad()
                losses.append(nn.functional.mse_loss(model(x), x))
                losses[-1].backward()
                optimizer.step()
        curves.append(torch.stack(losses).cpu())
    assert curves[0][-1] < 0.7 * curves[0][0] and not torch.equal(*curves)
    assert_same(*curves, 1e-4)
