"""The format and the operator, against their description in plain Python."""

import struct

import pytest
import torch

from _lazuli.quantization.operator import OPERATOR, decomposed, quantized_linear
from _lazuli.quantization.rounding import rounded
from _lazuli.quantization.words import CODES, dequantize, pack


def random_words(rows, columns, bits, group_size):
    groups = -(-columns // group_size)
    low, high = CODES[bits]
    codes = torch.randint(low, high + 1, (rows, groups, group_size))
    return pack(codes, torch.randn(rows, groups) / high, torch.randn(rows, groups), bits)


def weight_by_hand(words, bits, row, column):
    size = (words.shape[-1] - 1) * 32 // bits
    data = struct.pack(f"<{words.shape[-1]}i", *words[row, column // size].tolist())
    scale, offset = (struct.unpack("<f", b"\0\0" + data[i : i + 2])[0] for i in (0, 2))
    j = column % size
    if bits == 8:
        return scale * struct.unpack_from("b", data, 4 + j)[0] + offset
    return scale * (data[4 + j // 8 * 4 + j % 4] >> (j % 8 // 4 * 4) & 15) + offset


@pytest.mark.parametrize("bits", CODES)
def test_the_words_are_as_described(bits):
    words = random_words(3, 37, bits, 16)
    wanted = [[weight_by_hand(words, bits, row, j) for j in range(37)] for row in range(3)]
    assert torch.equal(dequantize(words, bits, 37), torch.tensor(wanted))
    codes = torch.randint(CODES[bits][0], CODES[bits][1] + 1, (3, 2, 16))
    words = pack(codes, torch.full((3, 2), 0.5), torch.full((3, 2), -3.0), bits)
    assert torch.equal(dequantize(words, bits, 32), codes.flatten(1) / 2 - 3)


@pytest.mark.parametrize("bits", CODES)
def test_the_input_is_rounded_by_groups(bits):
    words = random_words(5, 11, bits, 8)
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.6, 0, 0, 0, -254, 3, 5], [0.0] * 11])
    seen = torch.tensor([[127, 0, 2, 2, -1, 0, 0, 0, -254, 4, 4], [0.0] * 11])
    torch.testing.assert_close(OPERATOR(x, words, bits), seen @ dequantize(words, bits, 11).T)
    for bad in (torch.nan, torch.inf, -torch.inf):
        x[0, 9] = bad
        assert OPERATOR(x, words, bits).isnan().tolist() == [[True] * 5, [False] * 5]


def test_an_outlier_coarsens_only_its_block():
    x = torch.randn(50, 256)
    x[:, 70] = 200
    errors = (rounded(x, 8, 256) - x).abs()
    assert errors[:, 64:80].max() > 0.5 and errors[:, :64].max() < 0.03 > errors[:, 80:].max()


@pytest.mark.parametrize("shape", [(1000,), (0, 1000), (2, 3, 1000)])
def test_chunks_make_the_whole(shape):
    words, x = random_words(1100, 1000, 4, 32), torch.randn(shape)
    torch.testing.assert_close(OPERATOR(x, words, 4), decomposed(x, words, 4), atol=1e-3, rtol=0)


def test_pytorch_accepts_its_registrations():
    x = torch.randn(3, 2, 20).transpose(0, 1).requires_grad_()
    torch.library.opcheck(OPERATOR, (x, random_words(5, 20, 8, 8), 8))


def test_the_gradient_passes_straight_through():
    words, x, grad = random_words(5, 20, 4, 8), torch.randn(3, 20), torch.randn(3, 5)
    quantized_linear(x.requires_grad_(), words, 4).backward(grad)
    torch.testing.assert_close(x.grad, grad @ dequantize(words, 4, 20))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_it(dtype):
    words, x = random_words(5, 20, 8, 8), torch.randn(3, 20)
    with torch.autocast("cpu", dtype):
        got = quantized_linear(x, words, 8)
    torch.testing.assert_close(got, OPERATOR(x.to(dtype), words, 8), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta", "lazuli"])
def test_bad_arguments_are_named(device):
    words, x = random_words(5, 20, 8, 8).to(device), torch.randn(3, 20).to(device)
    for arguments, message in (
        ((x, words, 2), "bits must be 8 or 4"),
        ((x.double(), words, 8), "the input must be float32"),
        ((x[0, 0], words, 8), "must have a dimension"),
        ((x, words.long(), 8), "must be int32"),
        ((x, words[0], 8), r"\[rows, groups, words\]"),
        ((x, words[..., :2], 8), "a multiple of 8 codes"),
        ((x[:, :16], words, 8), r"just cover.*\[3, 16\].*\[5, 3, 3\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            OPERATOR(*arguments)
