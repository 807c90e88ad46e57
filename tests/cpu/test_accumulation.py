"""Every term of a scatter or a sum counts, however uniform the terms and however many."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import check_compiled, check_on_device


def uniform(kind, value, shape, like, dtype=None):
    """An operand whose elements the compiler can see to be all the same."""
    if kind == "constant":
        return like.new_full(shape, value, dtype=dtype)
    return (like.flatten()[0] * 0 + value).to(dtype or like.dtype).expand(shape)


def scatters(base, kind):
    index = uniform(kind, 1, (10,), base, torch.long)
    spread = uniform(kind, 1, (10, 3), base, torch.long)
    rows = uniform(kind, 2, (10, 3), base)
    return [
        base.index_add(0, index, rows),
        base[:, 0].index_add(0, index, rows[:, 0]),
        base.index_put((index,), rows, accumulate=True),
        base.index_put((index, index), rows[0, 0], accumulate=True),
        base.index_put((spread, spread), rows, accumulate=True),
        base.scatter_add(0, spread, rows),
        base.t().scatter_add(1, spread.t(), rows.t()),
        *(
            base.scatter_reduce(0, spread, rows, how, include_self=own)
            for how in ("sum", "prod", "mean", "amax")
            for own in (False, True)
        ),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("kind", ["constant", "expanded"])
def test_a_uniform_scatter_counts_every_update(kind, dtype):
    base = torch.arange(15).view(5, 3).to(dtype)
    check_on_device(lambda device: scatters(base.to(device), kind), 1e-6)


@pytest.mark.parametrize("kind", ["constant", "expanded"])
def test_a_uniform_scatter_counts_every_update_when_compiled(kind):
    check_compiled(lambda compile: compile(scatters)(torch.arange(15.0).view(5, 3), kind), 1e-6)


def test_a_row_looked_up_everywhere_gets_every_gradient():
    def program(device):
        table = torch.randn(2, 4).to(device).requires_grad_()
        ids = torch.zeros(2, 5, dtype=torch.long, device=device)
        lookups = F.embedding(ids, table), table[ids], table.gather(0, ids[:, :4])
        return [torch.autograd.grad(found.sum(), table) for found in lookups]

    check_on_device(program, 1e-6)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((50_000, 16, 8), (0, 2)), ((3, 16, 771), None), ((20, 1 << 18), 1), ((200_000, 8), 0)],
)
def test_a_mean_does_not_lose_digits_with_its_length(shape, dims):
    for x in (torch.rand(shape) + 1000, torch.full(shape, 3.3)):
        got = x.to("lazuli").mean(dims).cpu().double()
        torch.testing.assert_close(got, x.double().mean(dims), rtol=3e-7, atol=0)
