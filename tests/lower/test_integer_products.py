"""Products with weights of 8 and 4 bits, at sizes that reach every path and every vector width."""

import random

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

from _lazuli.quantization.operator import quantized_linear
from _lazuli.quantization.words import CODES, pack
from support.compare import WIDTHS, assert_same, check_compiled, check_on_device, count, run_python
from support.fuzzer.data import random_words

decomposed = torch.ops.quantized_decomposed


@pytest.fixture(params=WIDTHS)
def every_width(request, configure):
    configure(vector_bits=request.param)
    yield
    assert count("replays") == 0


def random_bytes(*shape):
    """A third are the extremes, at which 16-bit sums would saturate."""
    return torch.randint(-192, 192, shape).clamp(-128, 127).to(torch.int8)


def check_with_packing(function, *operands, tolerance=1e-5):
    moved = [x.to("lazuli") for x in operands]
    for _ in range(3):  # The later runs read weights that have been packed.
        assert_same(function(*moved), function(*operands), tolerance)
    assert_same(moved, list(operands), 0)


@pytest.mark.parametrize("bits", [8, 4])
def test_groups_of_any_size(every_width, bits):
    rng = random.Random(bits)
    for _ in range(16):
        m, k, n = (rng.choice([1, 2, 3, 5, 7, 16, 33, 64, 97, 200, 700]) for _ in range(3))
        k = rng.choice([k, k, 9000])
        words = random_words(n, k, bits, rng.choice([8, 24, 32, 64, 136, 256]))
        check_with_packing(
            lambda x, words, bias: (quantized_linear(x, words, bits) + bias).relu(),
            *(torch.randn(m, k), words, torch.randn(n)),
            tolerance=2e-5,
        )


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [1 << 16, 1 << 21])
def test_a_large_groups_sum_does_not_wrap(every_width, bits, size):
    codes = torch.tensor(CODES[bits])[:, None, None].expand(2, 1, size)
    words = pack(codes, torch.ones(2, 1), torch.zeros(2, 1), bits)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, size)
    got = quantized_linear(x.to("lazuli"), words.to("lazuli"), bits)
    assert_same(got, (x.double() @ codes[:, 0].double().T).float(), 1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [32, 40, 64, 256])
def test_sums_of_16_bits_hold_the_extremes(every_width, bits, size):
    """Each pattern of signs and zeros meets the same pattern of the lowest and highest codes."""
    signs = torch.randint(-1, 2, (45, 16)) * (torch.rand(45, 16) < torch.rand(45, 1))
    signs[0], signs[1], signs[2] = 1, -1, torch.arange(16) % 2 * 2 - 1
    signs = signs.repeat(1, 16)[:, :size]
    codes = torch.tensor(CODES[bits])[(torch.cat([signs, -signs]) > 0).long()]
    words = pack(codes[:, None], torch.ones(90, 1), torch.zeros(90, 1), bits)
    for magnitude in (1.0, 1e-30, 1e30):
        check_with_packing(lambda x, w: quantized_linear(x, w, bits), signs * magnitude, words)


@pytest.mark.parametrize("size", [16, 48])
@pytest.mark.parametrize("backend", ["cpu", "interpreter", "xla"])
@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_infinities_and_views(configure, backend, bits, size):
    configure(backend=backend)

    def program(device):
        x = torch.randn(44, 3, 2)
        x[:, 0, 0], x[16:32, 0, 1], x[5, 1, 0], x[40, 1, 1] = 0, 0, torch.inf, torch.nan
        words = random_words(40, 44, bits, size).to(device)
        x = x.to(device).permute(1, 2, 0)
        return [quantized_linear(x, part, bits) for part in (words, words[3:20], words[::2])]

    check_on_device(program, 1e-5)


@pytest.mark.parametrize(("bits", "size"), [(8, 32), (8, 96), (4, 64)])
def test_xla_rounds_ties_as_eager_does(configure, bits, size):
    configure(backend="xla")
    x, words = torch.randint(-127, 128, (300, 192)).float(), random_words(9, 192, bits, size)
    got = quantized_linear(x.to("lazuli"), words.to("lazuli"), bits)
    assert_same(got, quantized_linear(x, words, bits), 2e-5)


def test_a_wrong_weight_is_refused_as_in_eager():
    x, words = torch.randn(2, 99).to("lazuli"), random_words(4, 64, 8, 32).to("lazuli")
    with pytest.raises(RuntimeError, match="groups must just cover"):
        quantized_linear(x, words, 8)


def test_int_mm_is_exact(every_width):
    rng = random.Random(0)
    for _ in range(16):
        m, k, n = (rng.choice([1, 2, 3, 4, 7, 16, 33, 64, 97, 200, 700]) for _ in range(3))
        k = rng.choice([k, k, 9000])
        a = random_bytes(m, k)
        b = random_bytes(n, k).t() if rng.random() < 0.7 else random_bytes(k, n)
        moved = a.to("lazuli"), b.to("lazuli")
        for _ in range(3):
            # Without VNNI, eager's own kernel may saturate.
            assert_same(torch._int_mm(*moved), (a.long() @ b.long()).int())


@pytest.mark.skipif(torch.__version__ < "2.12", reason="_int_mm takes only signed bytes")
def test_int_mm_of_unsigned_rows():
    a, b = random_bytes(9, 70).view(torch.uint8), random_bytes(40, 70).t()
    assert_same(torch._int_mm(a.to("lazuli"), b.to("lazuli")), (a.long() @ b.long()).int())


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_int8_weights_with_float_inputs(every_width, rows):
    operands = torch.randn(rows, 320), random_bytes(1000, 320), torch.rand(1000)
    check_with_packing(torch._weight_int8pack_mm, *operands)
    check_with_packing(lambda x, w, s: (x @ w.t().float()) * s, *operands)
    check_with_packing(lambda x, w, s: F.linear(x, w * s[:, None]), *operands)
    check_with_packing(lambda x, w, s: x.bfloat16() @ w.t().bfloat16(), *operands, tolerance=1e-2)


@pytest.mark.parametrize("columns", [16, 128, 176])
@pytest.mark.parametrize("rows", [1, 20])
def test_atens_int4_layout(rows, columns):
    codes = torch.randint(16, (columns, 128), dtype=torch.int32)
    check_with_packing(
        lambda x, w, factors: torch._weight_int4pack_mm_for_cpu(x, w, 32, factors),
        torch.randn(rows, 128),
        torch._convert_weight_to_int4pack_for_cpu(codes, 1),
        torch.randn(4, columns, 2),
    )


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_atens_int4_layout_with_narrower_vectors(capability, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    run_python("""
        import torch, lazuli
        for columns in (16, 48, 176):
            codes = torch.randint(16, (columns, 64), dtype=torch.int32)
            weight = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
            x, factors = torch.eye(64), torch.ones(2, columns, 2)
            x, weight, factors = (operand.to("lazuli") for operand in (x, weight, factors))
            got = torch._weight_int4pack_mm_for_cpu(x, weight, 32, factors)
            assert torch.equal(got.cpu(), codes.T - 7.0)
        assert not lazuli.metrics.fallbacks()
    """)


def decomposed_linear(x, weight, scales, zeros):
    x = decomposed.quantize_per_tensor(x, 0.03125, 3, -128, 127, torch.int8)
    x = decomposed.dequantize_per_tensor(x, 0.03125, 3, -128, 127, torch.int8)
    weight = decomposed.dequantize_per_channel(weight, scales, zeros, 0, -128, 127, torch.int8)
    return F.linear(x, weight)


@pytest.mark.parametrize("rows", [1, 20])
def test_quantized_decomposed(rows):
    operands = torch.randn(rows, 96), random_bytes(70, 96), torch.rand(70), torch.randint(4, (70,))
    check_with_packing(decomposed_linear, *operands)
    check_compiled(lambda compile: compile(decomposed_linear)(*operands), 1e-5)


@pytest.mark.parametrize("size", [8, 32, 64, 136, 192])
def test_a_table_that_is_looked_up_in_is_multiplied_as_it_lies(every_width, size):
    def tied(x, words, tokens):
        return quantized_linear(x, words, 8), F.embedding(tokens, words.flatten(1))

    words = random_words(203, 300, 8, size)
    for rows in (1, 2, 3, 4, 6, 7):
        check_with_packing(tied, torch.randn(rows, 300), words, torch.arange(2), tolerance=2e-5)
    assert count("weights_packed") == 0
