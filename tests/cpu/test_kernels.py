"""Products, convolutions and reductions at sizes that reach every path, at every vector width."""

import random

import pytest
import torch
import torch.nn.functional as F

import lazuli
from support.compare import WIDTHS, assert_same, check_on_device, count


@pytest.fixture(autouse=True, params=WIDTHS)
def every_width(request, configure):
    configure(vector_bits=request.param)
    yield
    assert count("replays") == 0


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def with_gradients(output, inputs):
    seed = torch.randn(output.shape, dtype=output.dtype).to(output.device)
    return output, torch.autograd.grad(output, inputs, seed)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12), (torch.bfloat16, 2e-2)]
)
def test_matmul_of_any_size_and_layout(dtype, tolerance):
    rng = random.Random(0)
    for _ in range(40):
        m, k, n = (rng.choice([1, 2, 3, 5, 7, 16, 33, 64, 97, 200, 700]) for _ in range(3))
        a, b = (
            torch.randn(shape[::-1]).to(dtype).t()
            if rng.random() < 0.5
            else torch.randn(shape).to(dtype)
            for shape in ((m, k), (k, n))
        )
        bias = torch.randn(n).to(dtype)
        operands = [t.to("lazuli") for t in (bias, a, b)]
        for _ in range(3):  # The later runs read weights that have been packed.
            assert_same(torch.addmm(*operands).relu(), torch.addmm(bias, a, b).relu(), tolerance)


def test_bfloat16_products_of_small_integers_are_exact():
    """A tolerance would hide one lost term. The sizes reach every edge of a matrix register."""
    rng = random.Random(1)
    for _ in range(30):
        batch, m = rng.choice([1, 1, 3]), rng.choice([7, 16, 17, 32, 33, 50, 150, 700])
        k = rng.choice([8, 24, 32, 37, 80, 148, 576, 2400, 9000])
        n = rng.choice([5, 16, 32, 40, 64, 100, 200])
        a, b = (torch.randint(-1, 2, shape).float() for shape in ((batch, m, k), (batch, k, n)))
        laid = [x.mT.contiguous().mT if rng.random() < 0.5 else x for x in (a, b)]
        left, right = (x.bfloat16().to("lazuli") for x in laid)
        for _ in range(3):
            assert torch.equal((left @ right).cpu(), (a @ b).bfloat16())


@pytest.mark.parametrize("seed", range(24))
def test_bfloat16_convolutions_are_exact_however_their_channels_lie(seed):
    """Channels are multiplied in pairs, which a slice, a group or an odd count must not split."""
    rng = random.Random(seed)
    dims, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    channels, filters = (groups * rng.choice([16, 32, 33, 34, 70]) for _ in range(2))
    kernel, skipped, side = rng.choice([1, 2, 3]), rng.choice([0, 0, 1, 2]), (90, 13, 7)[dims - 1]
    options = {"stride": rng.choice([1, 1, 2]), "padding": rng.choice([0, 1]), "groups": groups}
    options["dilation"] = rng.choice([1, 2])
    x = torch.randint(-1, 2, (2, channels + skipped, *[side] * dims)).float()
    w = torch.randint(-1, 2, (filters, channels // groups, *[kernel] * dims)).float()
    x, w = (
        t.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.5 else t for t in (x, w)
    )

    def run(x, w):
        convolve = getattr(F, f"conv{dims}d")
        y = convolve(x.requires_grad_()[:, skipped:], w.requires_grad_(), **options)
        return y, *torch.autograd.grad(y, (x, w), y.detach().sign())

    got = run(x.bfloat16().to("lazuli"), w.bfloat16().to("lazuli"))
    for ours, wanted in zip(got, run(x, w), strict=True):
        assert torch.equal(ours.cpu(), wanted.bfloat16())
    assert lazuli.metrics.fallbacks() == {}


@pytest.mark.parametrize(("side", "stride"), [(7, 1), (20, 1), (45, 1), (30, 2)])
def test_bfloat16_convolutions_of_small_integers_are_exact(side, stride):
    x, w = (torch.randint(-1, 2, shape).float() for shape in ((2, 40, side, side), (48, 40, 3, 3)))

    def run(x, w):
        y = F.conv2d(x.requires_grad_(), w.requires_grad_(), stride=stride, padding=1)
        return y, *torch.autograd.grad(y, (x, w), y.detach().sign())

    got = run(x.bfloat16().to("lazuli"), w.bfloat16().to("lazuli"))
    for ours, wanted in zip(got, run(x, w), strict=True):
        assert torch.equal(ours.cpu(), wanted.bfloat16())


def test_batched_matmul_with_broadcast_operands():
    def program(device):
        a, b, c = leaves(device, (3, 1, 19, 40), (1, 5, 40, 70), (70, 9))
        return with_gradients((a @ b).transpose(0, 1) @ c, [a, b, c])

    check_on_device(program, 1e-5)


@pytest.mark.parametrize("sides", [(3, 3, 3), (4, 4, 4), (3, 3, 1), (1, 2, 8), (8, 7, 5)], ids=str)
def test_many_tiny_products(sides):
    def program(device):
        rows, depth, columns = sides
        a, b = leaves(device, (301, rows, depth), (301, depth, columns))
        return with_gradients(a @ b, [a, b])

    check_on_device(program, 1e-5)


@pytest.mark.parametrize("width", [5, 64, 100])
def test_rows_picked_from_a_table_too_large_for_the_cache(width):
    def program(device):
        (table,) = leaves(device, (2_000_000 // width, width))
        rows = torch.randint(len(table), (41, 7)).to(device)
        picked = F.embedding(rows, table).sum(1) + F.embedding_bag(rows, table) * table[rows[:, 0]]
        return with_gradients(picked, [table])

    check_on_device(program, 1e-5)


CONVOLUTIONS = {
    "first layer": ((2, 3, 31, 33), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((2, 24, 9, 11), (70, 24, 1, 1), {}),
    "strided pointwise": ((1, 40, 9, 12), (24, 40, 1, 1), {"stride": 2}),
    "winograd 4": ((2, 64, 30, 27), (72, 64, 3, 3), {"padding": 1}),
    "winograd, no padding": ((1, 128, 17, 16), (128, 128, 3, 3), {}),
    "winograd 2": ((1, 256, 7, 7), (256, 256, 3, 3), {"padding": 1}),
    "strided": ((2, 32, 15, 14), (48, 32, 3, 3), {"stride": 2, "padding": 1}),
    "dilated": ((1, 8, 20, 21), (8, 8, 3, 2), {"stride": (2, 3), "dilation": (3, 2), "padding": 4}),
    "depthwise": ((2, 40, 13, 13), (40, 1, 3, 3), {"groups": 40, "padding": 1}),
    "depthwise, doubled": (
        (1, 12, 16, 16),
        (24, 1, 7, 7),
        {"groups": 12, "stride": 2, "padding": 3},
    ),
    "grouped": ((2, 32, 10, 10), (64, 8, 3, 3), {"groups": 4, "padding": 1}),
    "1-d": ((2, 20, 50), (36, 20, 5), {"stride": 2, "padding": 1}),
    "1-d depthwise": ((2, 20, 150), (20, 1, 9), {"groups": 20, "padding": 8}),
    "narrow groups": ((2, 24, 14, 15), (12, 4, 3, 3), {"groups": 6, "padding": 1}),
    "strided, of an image": ((2, 3, 21, 18), (20, 3, 4, 6), {"stride": (2, 3), "padding": (1, 4)}),
    "3-d": ((1, 6, 7, 8, 9), (10, 6, 3, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution_and_its_gradients(case):
    x_shape, filter_shape, options = CONVOLUTIONS[case]
    convolve = getattr(F, f"conv{len(x_shape) - 2}d")

    def program(device):
        inputs = leaves(device, x_shape, filter_shape, filter_shape[:1])
        results = [with_gradients(convolve(*inputs, **options).relu().add(1), inputs)[0]]
        results.append(with_gradients(convolve(*inputs, **options), inputs))
        for _ in range(3):
            lazuli.sync()
            with torch.no_grad():
                results.append(convolve(*inputs, **options).relu())
        return results

    check_on_device(program)


@pytest.mark.parametrize("kernel", [(4, 3), (5, 3), (2, 9)], ids=str)
def test_transposed_convolution(kernel):
    def program(device):
        inputs = leaves(device, (2, 12, 9, 8), (12, 10, *kernel), (20,))
        output = F.conv_transpose2d(*inputs, stride=(2, 3), padding=1, output_padding=1, groups=2)
        return with_gradients(output, inputs)

    check_on_device(program)


@pytest.mark.parametrize(
    ("mask", "queries"),
    [("none", 1), ("none", 37), ("causal", 37), ("blind rows", 1), ("blind rows", 37)],
)
def test_attention_with_grouped_heads(mask, queries):
    def program(device):
        inputs = leaves(device, (2, 6, queries, 24), (2, 2, 45, 24), (2, 2, 45, 24))
        allowed = (torch.rand(2, 1, queries, 45) > 0.3) & (torch.arange(2) > 0).view(2, 1, 1, 1)
        output = F.scaled_dot_product_attention(
            *inputs,
            attn_mask=allowed.to(device) if mask == "blind rows" else None,
            is_causal=mask == "causal",
            enable_gqa=True,
        )
        return with_gradients(output, inputs)

    check_on_device(program, 1e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(3, 250), (1, 700)])
def test_attention_in_tiles(batch, length, causal):
    def program(device):
        inputs = leaves(device, (batch, 4, length, 16), *[(batch, 2, length + 9, 16)] * 2)
        bias = None if causal else torch.randn(length, length + 9).to(device)
        output = F.scaled_dot_product_attention(*inputs, bias, is_causal=causal, enable_gqa=True)
        return with_gradients(output, inputs)

    check_on_device(program, 1e-5)


@pytest.mark.parametrize("shape", [(3, 100_003), (5003, 19), (7, 131, 9, 5), (1, 1 << 18)])
def test_long_reductions_along_every_dimension(shape):
    def program(device):
        x = torch.rand(shape).to(device)
        by_dim = [
            (x.sum(d), x.amax(d), x.argmin(d), x.var(d), x.softmax(d))
            for d in range(x.dim())
            if x.size(d) > 1
        ]
        return (
            by_dim,
            x.mean(),
            x.t().contiguous() if x.dim() == 2 else x.permute(3, 1, 0, 2).clone(),
        )

    check_on_device(program, 1e-5)


def test_a_long_sum_is_cascaded():
    assert torch.full((1 << 25,), 0.1).to("lazuli").sum().item() == pytest.approx(
        0.1 * 2**25, rel=2e-6
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(("depth", "width"), [(2, 2), (3, 3), (4, 3), (3, 1)])
def test_many_points_times_a_tiny_matrix(depth, width, dtype):
    def program(device):
        points, turn, shift = (
            (torch.randn(shape) * 4).to(dtype).to(device)
            for shape in ((5001, depth), (depth, width), (width,))
        )
        image = points[:4900].float().T.reshape(1, depth, 70, 70)
        return (
            torch.addmm(shift, points, turn),
            turn.T @ points.T,
            F.conv2d(image, turn.T.float()[..., None, None]),
            F.conv1d(image.view(depth, 1, -1), turn.T.float()[:, None], padding=1),
        )

    check_on_device(program, 1e-2 if dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.bfloat16]
)
def test_sweeps_of_narrow_elements_end_where_their_rows_do(dtype):
    def program(device):
        results = []
        for width in (1, 7, 16, 31, 32, 33, 64, 65, 127, 200, 1031):
            x, y = (torch.randint(3, (5, width + 2)).to(dtype).to(device) for _ in range(2))
            a, b = x[:, 1:-1], y[:, 2:]
            results += [a * b, a <= b[:1], a.flip(1), torch.full_like(a, 1), F.pad(a, (3, 2))]
            results += [torch.where(a == b, a, b[:, :1]), a.T.contiguous(), a.copy_(b).clone(), x]
        return results

    check_on_device(program, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_rows_that_lie_across_memory_are_picked_many_times(dtype):
    def program(device):
        table, cube = ((torch.randn(s) * 9).to(dtype).to(device) for s in ((37, 20), (3, 19, 20)))
        rows = torch.randint(20, (5, 41)).to(device)
        return (
            F.embedding(rows, table.T),
            (cube * 2).mT[:, rows],
            cube.permute(2, 0, 1).index_select(0, rows.flatten()),
            F.pdist(table.T.float(), 1),
        )

    check_on_device(program, 1e-6)


def test_a_gather_whose_indices_read_more_arrays_than_a_kernel_can():
    def program(device):
        table = torch.randn([2] * 6 + [1] * 18).to(device)
        rows = (torch.rand(24, 200) > 0.02).long().to(device)
        indices = [
            row.unfold(0, 48, 1).amin(1).clamp(max=size - 1)
            for row, size in zip(rows, table.shape, strict=True)
        ]
        return table[tuple(indices)]

    check_on_device(program)


@pytest.mark.parametrize(("groups", "channels"), [(8, 16), (8, 32), (3, 30), (2, 80)])
def test_group_norm_after_a_convolution(groups, channels):
    def program(device):
        layers = torch.nn.Conv2d(8, channels, 3), torch.nn.GroupNorm(groups, channels)
        torch.nn.init.normal_(layers[1].weight)
        x = (torch.randn(2, 8, 31, 27) + 3).to(device).requires_grad_()
        y = torch.nn.Sequential(*layers, torch.nn.SiLU()).to(device)(x)
        y.backward(torch.randn(y.shape).to(device))
        return y, x.grad, [parameter.grad for parameter in layers[1].parameters()]

    check_on_device(program)
