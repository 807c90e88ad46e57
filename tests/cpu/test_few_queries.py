"""Attention for few queries is one kernel, which reads keys in place and only within each range."""

import pytest
import torch
import torch.nn.functional as F

import lazuli
from _lazuli.generation.operator import paged_attention
from support.compare import WIDTHS, assert_same, using_threads


def check(function, *operands, tolerance=1e-4, kernels=1):
    with lazuli.explain() as explanation:
        got = function(*(x.to("lazuli") if torch.is_tensor(x) else x for x in operands))
        lazuli.sync()
    assert_same(got, function(*operands), tolerance)
    names = [kernel.name for trace in explanation.traces for kernel in trace._kernels]
    assert sum(name.startswith("attention o=") for name in names) == kernels


def attend(query, key, value, mask=None):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def operands(batch, heads, queries, keys, width, dtype=torch.float32):
    sizes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]
    return [torch.randn(batch, *size, width).to(dtype).transpose(1, 2) for size in sizes]


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_sizes_and_masks(configure, bits, threads):
    configure(vector_bits=bits)
    with using_threads(threads):
        for batch, heads, queries, keys, width in [
            (1, (9, 3), 1, 517, 64),
            (2, (7, 1), 1, 65, 17),
            (3, (2, 2), 8, 16, 100),
            (1, (1, 1), 1, 1000, 133),
        ]:
            tensors = operands(batch, heads, queries, keys, width)
            check(attend, *tensors)
            check(attend, *tensors, torch.rand(batch, 1, queries, keys) < 0.3)
            check(attend, *tensors, torch.randn(1, heads[0], queries, keys))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types(dtype):
    check(attend, *operands(2, (4, 2), 2, 300, 44, dtype), tolerance=2e-2)


def test_what_is_hidden_or_not_finite_gives_what_it_does_in_eager():
    query, key, value = operands(5, (1, 1), 1, 300, 16)
    mask = torch.zeros(5, 1, 1, 300)
    mask[0] = mask[1, ..., :200] = mask[2, ..., 7] = -torch.inf
    value[2, 0, 7, 3] = key[3, 0, 299, 0] = torch.nan
    check(attend, query, key, value, mask)


def test_the_gradient_follows_its_results():
    def gradients(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(attend(*leaves).square().sum(), leaves)

    check(gradients, *operands(1, (3, 3), 2, 400, 32))


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "xla"])
@pytest.mark.parametrize("seed", range(8))
def test_slots_and_ranges(configure, backend, seed):
    def pick(*choices):
        return choices[torch.randint(len(choices), ())]

    configure(backend=backend)
    torch.manual_seed(seed)
    batch, queries, rows, heads = pick(1, 3), pick(1, 2, 37), pick(5, 300), pick((6, 2), (3, 3))
    query, key, value = operands(batch, heads, queries, rows, pick(3, 16, 40))
    shared = pick(1, batch)
    keys = pick(1, 70, 400) if seed % 4 else rows
    slots = torch.randint(-2, rows + 2, (pick(1, batch), keys)).int() if seed % 4 else None
    first = torch.randint(-3, keys // 2 + 1, (pick(1, batch), pick(1, queries))).int()
    end = torch.randint(keys // 3, keys + 3, (pick(1, batch), pick(1, queries))).int()
    mask = pick(None, torch.randn(batch, 1, queries, keys), torch.randn(1, heads[0], 1, 1))
    arguments = (
        query,
        key[:shared],
        value[:shared, ..., 1:],
        slots,
        first,
        end,
        mask,
        pick(None, 0.3),
    )
    check(paged_attention, *arguments, kernels=backend == "cpu")


def test_what_lies_outside_a_range_is_not_read():
    query, key, value = operands(1, (2, 1), 1, 600, 16)
    ends = [torch.tensor([[end]], dtype=torch.int32) for end in (100, 333)]
    wanted = paged_attention(query, key, value, None, *ends)
    value[:, :, :100] = value[:, :, 333:] = torch.nan
    query, key, value, *ends = (x.to("lazuli") for x in (query, key, value, *ends))
    assert_same(paged_attention(query, key, value, None, *ends), wanted)


def test_operands_that_do_not_fit():
    query, key, value = (x.to("lazuli") for x in operands(1, (3, 2), 1, 5, 4))
    ends = torch.zeros(1, 1, dtype=torch.int32, device="lazuli")
    with pytest.raises(RuntimeError, match="heads and features must agree"):
        paged_attention(query, key, value, None, ends, ends)
