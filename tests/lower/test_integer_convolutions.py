"""Convolutions of bytes, at sizes that reach every path and every vector width."""

import random

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import lazuli
from _lazuli.quantization.convolution import BLOCKS, OPERATOR, Layout
from support.compare import WIDTHS, assert_same, check_compiled, check_on_device, count
from support.fuzzer.data import random_filter

decomposed = torch.ops.quantized_decomposed


def random_case(rng):
    """An input, and the operator's other arguments."""
    dims, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 3, 8])
    inputs, outputs = (rng.choice([1, 1, 2, 3, 4, 5, 8, 16, 24, 48, 70]) * groups for _ in range(2))
    kernel, stride, dilation = (
        [rng.choice(x) for _ in range(dims)] for x in ([1, 2, 3], *[[1, 1, 2]] * 2)
    )
    words = Layout(inputs, outputs, groups).shape_of_words(kernel)[-1]
    block = rng.choice([n for n in BLOCKS if words % n == 0])
    x = torch.randn(rng.choice([1, 2]), *(rng.randint(5, 36 // dims) for _ in range(dims)), inputs)
    x = (x * 150).movedim(-1, 1)
    options = stride, [rng.randint(0, 2) for _ in range(dims)], dilation, groups
    filter = random_filter(inputs, outputs, groups, kernel, block, rng.randrange(999))
    return rng.choice([x, x.contiguous()]), filter, (*options, rng.choice([0, 30, 128]), block)


@pytest.mark.parametrize("bits", WIDTHS)
def test_any_shape(configure, bits):
    configure(vector_bits=bits)
    rng = random.Random(bits)
    for _ in range(14):
        x, filter, options = random_case(rng)
        moved = [tensor.to("lazuli") for tensor in (x, *filter)]
        for _ in range(3):  # The later runs read weights that have been packed.
            assert_same(OPERATOR(*moved, *options).relu(), OPERATOR(x, *filter, *options).relu())
        assert_same(moved[1:], filter, 0)
    assert count("replays") == 0 and count("weights_packed") > 0


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("block", BLOCKS)
def test_the_largest_sums_are_exact(configure, bits, block):
    configure(vector_bits=bits)
    layout, most = Layout(4800, 3, 1), 64 // block
    codes = torch.tensor([most, -most, 0])[:, None, None].repeat(1, 4800, 1)
    codes[2, :: 4 * block], codes[2, 1 :: 4 * block] = 127, -128
    numbers = torch.cat([torch.ones(4803), torch.zeros(3)]).view(torch.int32)
    x = torch.tensor([255.0, 0, 1e9, torch.inf, -torch.inf, torch.nan, 254.5]).expand(1, 4800, 7)
    operands = (tensor.to("lazuli") for tensor in (x, layout.pack(codes), numbers))
    got = OPERATOR(*operands, [1], [0], [1], 1, 0, block)
    wanted = codes.sum(1) * torch.tensor([255, 0, 255, 255, 0, 0, 254])
    assert_same(got[0], wanted.float(), 0)


def exact_filter(inputs, outputs, groups, side):
    """Its numbers are small multiples of powers of two, so no order of operations rounds."""
    codes = torch.randint(-2, 3, (outputs, inputs // groups, side, side))
    factors, scales = (2.0 ** torch.randint(-2, 1, (n,)) for n in (inputs, outputs))
    numbers = torch.cat([factors, scales / 16, torch.randint(-99, 99, (outputs,))])
    return Layout(inputs, outputs, groups).pack(codes), numbers.view(torch.int32)


@pytest.mark.parametrize("bits", WIDTHS)
def test_what_lies_between_two_is_folded_exactly(configure, bits):
    configure(vector_bits=bits)
    rng = random.Random(bits)
    activations = [F.relu, F.relu6, torch.neg, lambda x: x.clamp(-9, 30), lambda x: x.clamp(max=-2)]
    for _ in range(10):
        inputs, width = rng.choice([3, 4, 16]), rng.choice([16, 24, 70])
        layers = [
            (width if i else inputs, rng.choice([1, width]) if i else 1, rng.choice([1, 3]))
            for i in range(3)
        ]
        choices = [
            (rng.choice([0, 0, 64]), rng.choice(activations), rng.randrange(8)) for _ in layers
        ]

        def program(device, layers=layers, choices=choices, width=width):
            x = torch.randint(-50, 300, (2, layers[0][0], 7, 9)).float().to(device)
            for (channels, groups, side), (zero, act, parts) in zip(layers, choices, strict=True):
                filter = (t.to(device) for t in exact_filter(channels, width, groups, side))
                y = OPERATOR(x, *filter, [1, 1], [side // 2] * 2, [1, 1], groups, zero, 1)
                mean, weight, bias = torch.randint(-2, 3, (3, width)).float().to(device)
                y = y + bias[:, None, None] if parts & 1 else y
                if parts & 2:
                    y = F.batch_norm(y, mean, torch.full_like(mean, 3), weight, bias, eps=1)
                x = act(y + x if parts & 4 and x.shape == y.shape else y)
            return x

        check_on_device(program, 0)


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "xla"])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_back_ends_and_a_programs_own_padding(configure, backend, groups):
    configure(backend=backend)

    def program(device):
        x = (torch.randn(2, 6, 5, 4) * 99).to(device)
        filter = [tensor.to(device) for tensor in random_filter(6, 12, groups, (3, 2), 2)]
        inputs = x, x.bfloat16().float(), F.pad(x, (0, 1, 2, 0), value=7.5), x[:0]
        return [OPERATOR(x, *filter, [2, 1], [1, 0], [1, 2], groups, 64, 2) for x in inputs]

    check_on_device(program)


@pytest.mark.parametrize("device", ["cpu", "meta", "lazuli"])
def test_bad_arguments_are_named(device):
    x, words, numbers = (
        tensor.to(device) for tensor in (torch.ones(1, 8, 4), *random_filter(8, 3, 1, (3,), 1))
    )
    good = [x, words, numbers, [1], [0], [1], 1, 0, 1]
    for position, value, message in (
        (0, x.double(), "the input must be float32"),
        (0, x[0], "the filter's dimensions"),
        (0, x[:, :6], "must fit the input's channels"),
        (0, x[..., :2], "as large as the filter"),
        (1, words.long(), "must be int32"),
        (3, [0], "must be positive"),
        (4, [0, 0], "so must the options"),
        (7, 3, "an even byte"),
        (8, 4, "blocks must be whole"),
    ):
        with pytest.raises(RuntimeError, match=message):
            OPERATOR(*good[:position], value, *good[position + 1 :])


def decomposed_convolution(x, weight, scales, zeros, dtype, groups):
    limits = 0.03125, 3, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *limits), *limits)
    weight = decomposed.dequantize_per_channel(weight, scales, zeros, 0, -128, 127, torch.int8)
    return F.conv2d(x, weight, scales.float(), (1, 2), 1, 1, groups)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("groups", [1, 2, 18])
def test_quantized_decomposed(dtype, groups):
    weight = torch.randint(-192, 192, (36, 18 // groups, 3, 3)).clamp(-128, 127).to(torch.int8)
    for zeros in (None, torch.randint(4, (36,))):
        operands = torch.randn(2, 18, 7, 9) * 4, weight, torch.rand(36), zeros

        def run(function, device="cpu", operands=operands):
            return function(*(x if x is None else x.to(device) for x in operands), dtype, groups)

        got = run(decomposed_convolution, "lazuli")
        assert ("coded_dot" in lazuli.ir(got)) == (groups < 18)
        assert_same(got, run(decomposed_convolution), 1e-5)
        check_compiled(lambda compile, run=run: run(compile(decomposed_convolution)), 1e-5)


def test_a_programs_own_integers_are_not_folded():
    def program(device):
        x = torch.randint(10**7, 10**7 + 10, (2, 4, 8, 8)).to(device)
        return F.batch_norm(x.float() + -1e7, *(torch.rand(2, 4) + 1).to(device))

    check_on_device(program)
