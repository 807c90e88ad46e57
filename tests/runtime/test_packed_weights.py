"""A weight that only products read is held once, packed, and is whole for whoever else asks."""

import pytest
import torch
import torch.nn.functional as F

import lazuli
from _lazuli import _C
from support.compare import WIDTHS, assert_same, count

PRODUCTS = {
    "linear": (F.linear, (40, 600), (517, 600)),
    "matmul": (torch.matmul, (40, 517), (517, 600)),
    "batched": (torch.matmul, (3, 40, 300), (3, 300, 270)),
    "convolution": (lambda x, w: F.conv2d(x, w, stride=2), (1, 96, 15, 15), (203, 96, 3, 3)),
    "transposed": (F.conv_transpose2d, (1, 200, 6, 6), (200, 50, 5, 5)),
}


def settled(product, x, weight, runs=3):
    for _ in range(runs):
        result = product(x, weight).cpu()
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_packed_weight_reads_back_and_takes_a_write(name, dtype):
    product, *shapes = PRODUCTS[name]
    x, weight = (torch.randint(-2, 3, shape).to(dtype) for shape in shapes)
    there = x.to("lazuli"), weight.to("lazuli")
    for write in (lambda w: w[1].neg_(), lambda w: w.copy_(weight.flip(0)), lambda w: w):
        assert_same(settled(product, *there), product(x.double(), weight.double()).to(dtype), 0)
        assert_same(there[1], weight, 0)
        write(there[1]), write(weight)
    # For matrix registers, a bf16 weight that lies across the sum is copied into pairs at each run.
    is_copied = (
        dtype == torch.bfloat16
        and product is torch.matmul
        and "+amx-bf16" in _C.host_processor()[1]
    )
    assert count("weights_packed") > 0 or is_copied


def test_a_weight_is_held_once():
    before = _C.host_bytes_in_use()
    x, weight = torch.randn(16, 1024).to("lazuli"), torch.randn(1024, 1024).to("lazuli")
    for rows in (16, 1):
        settled(F.linear, x[:rows], weight)
        assert _C.host_bytes_in_use() - before < 1.2 * weight.nbytes
    assert count("weights_packed") == 1


def test_readers_that_take_turns_seldom_convert_it():
    x, weight = torch.randn(16, 512), torch.randn(512, 512)
    there = x.to("lazuli"), weight.to("lazuli")
    for _ in range(40):
        assert_same(settled(F.linear, *there, runs=1), F.linear(x, weight))
        assert_same(there[1].sum(1), weight.sum(1))
    assert count("weights_packed") <= 3


def test_a_failed_step_and_another_back_end_find_the_weight(configure):
    x, weight = torch.randn(16, 512), torch.randn(512, 512)
    there = x.to("lazuli"), weight.to("lazuli")
    settled(F.linear, *there)
    y = F.linear(*there)
    y[(y[0, :1] * 0 + 99).long()]
    with pytest.raises(IndexError):
        lazuli.sync()
    assert_same(y, F.linear(x, weight))
    for backend in ("cpu", "xla", "cpu"):
        configure(backend=backend)
        assert_same(settled(F.linear, *there, runs=9), F.linear(x, weight))


def test_slices_of_a_weight_keep_two_forms_at_most():
    x, weight = torch.randn(16, 256).to("lazuli"), torch.randn(2048, 256).to("lazuli")
    before = _C.host_bytes_in_use()
    for rows in range(1024, 1200, 16):
        settled(F.linear, x, weight[:rows])
    assert count("weights_packed") == 11
    assert _C.host_bytes_in_use() - before < 1.3 * weight.nbytes


def test_fewer_rows_keep_a_weight_packed():
    x, weight = torch.randn(16, 1024), torch.randn(1024, 1024)
    there = x.to("lazuli"), weight.to("lazuli")
    for rows in (16, 8, 16, 5, 12, 16):
        assert_same(settled(F.linear, there[0][:rows], there[1]), F.linear(x[:rows], weight))
    assert count("weights_packed") == 1


def test_a_tied_embedding_is_held_once():
    before = _C.host_bytes_in_use()
    tokens, weight = torch.randint(4096, (16,)), torch.randn(4096, 256)

    def tied(tokens, weight):
        return F.linear(F.embedding(tokens, weight).tanh(), weight)

    there = tokens.to("lazuli"), weight.to("lazuli")
    assert_same(settled(tied, *there, runs=6), tied(tokens, weight))
    assert _C.host_bytes_in_use() - before < 1.2 * weight.nbytes


def every_value(dtype, shape):
    """All finite ones, denormals and both zeros among them."""
    values = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).float()
    values = values[values.abs() < 1e30]
    return values[torch.randint(len(values), shape)]


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp32_that_is_exactly_narrow_is_read_so_with_the_same_bits(dtype, bits, configure):
    configure(vector_bits=bits)
    # Each row of the first picks single weights.
    x = torch.stack([F.one_hot(torch.tensor(7), 1003).float(), torch.randn(1003)])
    weight = every_value(dtype, (5001, 1003))
    there = x.to("lazuli"), weight.to("lazuli")
    first = settled(F.linear, *there, runs=1)
    assert count("weights_packed") == 0
    assert torch.equal(settled(F.linear, *there), first)
    assert torch.equal(first[0], weight[:, 7])
    assert count("weights_packed") == 1
    for inexact in (1 + 2**-20, 2**-30 + 2**-50, 65536.5):
        there[1][-1, 7] = inexact
        assert settled(F.linear, *there)[0, -1] == inexact
    assert count("weights_packed") == 1


def test_a_narrow_copy_is_not_read_after_a_write_in_the_same_step():
    x, weight = torch.randn(1, 1024), torch.randn(5000, 1024).bfloat16().float()
    there = x.to("lazuli"), weight.to("lazuli")

    def update(x, weight):
        weight[3] += 1
        picked = weight[:8, 0].topk(2).values  # The step is cut here.
        return F.linear(x, weight) + picked.sum()

    for _ in range(3):
        assert_same(settled(F.linear, *there), F.linear(x, weight))
        assert_same(update(*there), update(x, weight))
    assert count("weights_packed") > 0
