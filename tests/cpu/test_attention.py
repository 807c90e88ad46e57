"""Attention runs as one flash kernel each way, however it is written, and gives eager's results."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazuli
from support.compare import WIDTHS, assert_same, check_compiled, compile_with_lazuli, using_threads

BOTH = ["attention", "attention gradient"]


def operands(heads=(4, 4), positions=(150, 150), widths=(24, 24), dtype=torch.float32):
    """A query, a key, a value and the output's gradient, laid out as projections leave them."""
    sizes = [(0, 0), (1, 0), (1, 1), (0, 1)]
    return [
        torch.randn(2, positions[side], heads[side], widths[width], dtype=dtype).transpose(1, 2)
        for side, width in sizes
    ]


def check(attend, tensors, *others, kernels=BOTH, wanted=(0, 1, 2), tolerance=1e-4):
    def run(device):
        *inputs, grad = (tensor.detach().to(device) for tensor in tensors)
        leaves = [inputs[i].requires_grad_() for i in wanted]
        torch.manual_seed(1)
        output = attend(*inputs, *(other.to(device) for other in others))
        grads = torch.autograd.grad(output, leaves, grad) if leaves else ()
        lazuli.sync()
        return output.detach(), grads

    with lazuli.explain() as explanation:
        got = run("lazuli")
    assert_same(got, run("cpu"), tolerance)
    names = [kernel.name for trace in explanation.traces for kernel in trace._kernels]
    assert [name.split(" b=")[0] for name in names if name.startswith("attention")] == kernels


def fused(**options):
    return lambda q, k, v, mask=None: F.scaled_dot_product_attention(
        q, k, v, mask, enable_gqa=True, **options
    )


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("heads", "positions", "width"),
    [
        ((4, 4), (197, 197), 64),
        ((6, 2), (49, 301), 20),
        ((3, 1), (301, 130), 1),
        ((1, 1), (32, 128), 7),
        ((1, 1), (700, 700), 130),
    ],
)
def test_sizes(configure, bits, causal, heads, positions, width):
    configure(vector_bits=bits)
    check(fused(is_causal=causal), operands(heads, positions, (width, width)))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_threads_share_the_queries_of_few_heads(threads):
    with using_threads(threads):
        check(fused(is_causal=True), operands((2, 1), (500, 500)))


@pytest.mark.parametrize("wanted", [(), (0,), (1,), (2,)])
def test_only_some_gradients(wanted):
    check(fused(scale=-0.3), operands(), wanted=wanted, kernels=BOTH[: 1 + len(wanted)])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("positions", [(5, 7), (150, 600)])
def test_a_scale_of_any_sign(causal, positions):
    tensors = operands(positions=positions)
    for scale in (0.2, 0.0, 0.3, -0.3, -0.0, 0.1):
        is_ours = positions[0] > 5 and (scale > 0 or not causal)
        check(fused(scale=scale, is_causal=causal), tensors, kernels=BOTH if is_ours else [])


@pytest.mark.parametrize("batches", [[1] * 9 + [2], [1, 2, 1] * 6, [2] * 7 + [1] * 20])
def test_any_rank(batches):
    def spelled_out(q, k, v, bias):
        return (q @ k.mT * 0.25 + bias).softmax(-1) @ v

    tensors = [torch.randn(*batches, positions, 4) for positions in (32, 128, 128, 32)]
    # It moves along every other dimension, so that no two of them can be merged.
    bias = torch.randn(*(size if i % 2 else 1 for i, size in enumerate(batches)), 32, 128)
    check(spelled_out, tensors, bias)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 1e-2)])
def test_other_types(dtype, tolerance):
    check(fused(is_causal=True), operands(dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("positions", [(3, 150), (150, 40)])
def test_short_sequences_are_spelled_out(positions):
    check(fused(is_causal=True), operands((4, 2), positions), kernels=[])


def masks(size):
    query, key = torch.arange(size)[:, None], torch.arange(size)
    padded = (key >= torch.tensor([0, 2 * size // 3])[:, None])[:, None, None]
    return {
        "window": (query - key).abs() < 9,
        "left padding": padded,
        "padding that blinds some queries": padded & (key <= query),
        "packed sequences": query // 100 == key // 100,
        "by query": query % 3 > 0,
        "nothing": torch.zeros(size, size, dtype=torch.bool),
        "by head": torch.rand(1, 4, size, size) < 0.5,
        "bias": torch.randn(2, 4, size, size),
        "heads innermost": torch.randn(size, size, 4).permute(2, 0, 1)[None],
        "expanded": (key <= query).expand(2, 4, size, size),
    }


@pytest.mark.parametrize("name", masks(1))
def test_masks(name):
    check(fused(), operands((4, 2), (300, 300)), masks(300)[name])


@pytest.mark.parametrize("spoiled", range(4))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_mask_hides_nothing_that_is_not_finite(spoiled, value):
    def spelled_out(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    tensors = operands(positions=(300, 300))
    tensors[spoiled][1, 2, 290, 5] = value
    bias = torch.where(masks(300)["window"], 0.0, -math.inf)

    results = []
    for device in ("cpu", "lazuli"):
        *inputs, grad = (tensor.detach().to(device).requires_grad_() for tensor in tensors)
        output = spelled_out(*inputs, bias.to(device))
        results.append([output, *torch.autograd.grad(output, inputs, grad)])
    for got, wanted in zip(results[1], results[0], strict=True):
        assert torch.equal(got.isfinite().cpu(), wanted.isfinite())


SPELLED_OUT = {
    "plain": lambda q, k, v, m, b: (q @ k.mT).softmax(-1) @ v,
    "scaled query": lambda q, k, v, m, b: ((q * 0.2) @ k.mT + b).softmax(-1) @ v,
    "two biases": lambda q, k, v, m, b: (b[0] + (q @ k.mT) / 5 + b).softmax(-1) @ v,
    "filled": lambda q, k, v, m, b: (q @ k.mT * 0.2).masked_fill(~m, -math.inf).softmax(-1) @ v,
    "filled, then biased": lambda q, k, v, m, b: (
        ((q @ k.mT / 5).masked_fill(m, -3.0) + b).softmax(-1) @ v
    ),
    "whole rows at the least float": lambda q, k, v, m, b: (
        (q @ k.mT / 5).masked_fill(m[:, :1], torch.finfo().min).softmax(-1) @ v
    ),
    "dropout": lambda q, k, v, m, b: F.dropout((q @ k.mT / 5 + b).softmax(-1), 0.3) @ v,
    "dropout in the operator": lambda q, k, v, m, b: fused(dropout_p=0.3)(q, k, v, m),
    "causal dropout": lambda q, k, v, m, b: fused(dropout_p=0.3, is_causal=True)(q, k, v),
    "regrouped": lambda q, k, v, m, b: (
        ((q @ k.mT / 5).view(4, 2, 150, 150) + b[:2]).view(2, 4, 150, 150).softmax(-1) @ v
    ),
    "batched": lambda q, k, v, m, b: (
        torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).div(5).softmax(-1).bmm(v.flatten(0, 1))
    ).unflatten(0, (2, 4)),
}


@pytest.mark.parametrize("name", SPELLED_OUT)
@pytest.mark.parametrize("wanted", [(), (0, 1, 2), (0, 2)])
def test_spelled_out(name, wanted):
    mask, bias = masks(150)["window"], torch.randn(4, 150, 150)
    kernels = BOTH if wanted else BOTH[:1]
    check(SPELLED_OUT[name], operands(widths=(24, 10)), mask, bias, wanted=wanted, kernels=kernels)


LOOKALIKES = {
    "over the queries": lambda q, k, v: (q @ k.mT / 5).softmax(-2) @ v,
    "transposed weights": lambda q, k, v: (q @ k.mT / 5).softmax(-1).mT @ v,
    "weights used again": lambda q, k, v: (w := (q @ k.mT / 5).softmax(-1)) @ v + w[..., :24],
    "scores used again": lambda q, k, v: (s := q @ k.mT / 5).softmax(-1) @ v + s[..., :24],
    "scores added to themselves": lambda q, k, v: ((s := q @ k.mT / 9) + s).softmax(-1) @ v,
    "weights as values": lambda q, k, v: ((w := (q @ k.mT / 5).softmax(-1)) @ w)[..., :24] + v,
    "bias with a gradient": lambda q, k, v: (q @ k.mT / 5 + v[..., :1]).softmax(-1) @ v,
    "capped": lambda q, k, v: ((q @ k.mT / 50).tanh() * 10).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_attention(name):
    check(LOOKALIKES[name], operands(), kernels=[])


@pytest.mark.parametrize("scale", [None, -0.3])
def test_compiled(scale):
    def program(compile):
        *inputs, grad = (tensor.requires_grad_() for tensor in operands((4, 2)))
        output = compile(fused(is_causal=True, scale=scale))(*inputs)
        return output, torch.autograd.grad(output, inputs, grad)

    check_compiled(program)


@torch.no_grad()
def test_a_compiled_softmax_is_recognized():
    def attend(q, k, v):
        return (q @ k.mT / 5).softmax(-1) @ v

    tensors = operands()[:3]
    with lazuli.explain() as explanation:
        got = compile_with_lazuli(attend)(*tensors)
    assert_same(got, attend(*tensors))
    assert any(kernel.name.startswith("attention") for kernel in explanation.traces[-1]._kernels)
