"""A probe finds eager's layouts at little cost, and a trace holds only what decides its work."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import lazuli
from _lazuli import _C
from support.compare import assert_same, check_compiled, check_on_device, count
from support.soak import resident_bytes


def rows(x):
    return torch.zeros(x.size(0), dtype=torch.long, device=x.device)


def like(x):
    return torch.zeros_like(x, dtype=torch.long)


CALLS = {
    "clone": torch.clone,
    "product": lambda x: x * x[:1, :, :1],
    "cat": lambda x: (torch.cat([x, x[:, :3]], 1), torch.cat([x, x.new_empty(0), x], -1)),
    "stack": lambda x: (torch.stack([x] * 3, 1), torch.stack([x], -1)),
    "roll": lambda x: (x.roll(3, 1), x.roll((0, 4), (2, -1)), x.roll(5), x.roll(x.size(1), 1)),
    "flip": lambda x: x.flip(1, 3),
    "triangle": lambda x: x.tril(2),
    "sort": lambda x: (x.sort(1)[0], x.topk(3, -1)[0]),
    "glu": lambda x: F.glu(x, 2),
    "index": lambda x: (x[rows(x)], x[:, :, rows(x)], x[rows(x), :, rows(x)]),
    "index_put": lambda x: x.index_put((rows(x),), x),
    "index_add": lambda x: (x.index_add(0, rows(x), x), x.index_fill(0, rows(x), 2)),
    "gather": lambda x: (x.gather(1, like(x)[:, :3]), x.scatter_add(1, like(x), x)),
    "embedding": lambda x: F.embedding(like(x)[..., 0], x[0, 0]),
    "reductions": lambda x: (x.prod(1), x.logsumexp((0, 2), True), *torch.std_mean(x, -1)),
    "losses": lambda x: (F.mse_loss(x, x * 2, reduction="none"), F.huber_loss(x, x * 2)),
    "activations": lambda x: (F.logsigmoid(x), F.prelu(x, x[0, :, 0, 0]), F.softplus(x)),
    "layer norm": lambda x: F.layer_norm(x, x.shape[2:], x[0, 0], x[0, 0]),
    "group norm": lambda x: (F.group_norm(x, 1), F.group_norm(x, x.size(1), x[0, :, 0, 0])),
    "pooling": lambda x: (F.max_pool2d(x, 3, 2), F.avg_pool2d(x, 3)),
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (4, 1))),
    "resizing": lambda x: (F.interpolate(x, (3, 4)), F.interpolate(x, None, 1.5, "bilinear")),
    "padding": lambda x: (F.pad(x, (1, -2, 3, 0)), F.pad(x, (1, 2, 3, 0), "reflect")),
    "parts": lambda x: (x[:, 0], x[..., 2:9:2], x.diagonal(1, 2, 3), x.select_scatter(x[0], 0, 0)),
}
# To check indices or to look for zeros, so that the step runs.
BACKWARD_READS_DATA = ("sort", "gather", "embedding", "reductions")
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "with gaps": lambda x: x[:, 1:, :, 2:],
    "every other": lambda x: x[..., :31].contiguous(memory_format=torch.channels_last)[:, ::5],
    "one sample": lambda x: x[2:3, :7],
    "one channel": lambda x: x.transpose(0, 1)[:1].transpose(0, 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_a_miniature_finds_eagers_layouts(name):
    def layouts(device, lay_out):
        # Not `empty`: the layout of `prod`'s gradient depends on whether there is a zero.
        x = lay_out(torch.ones(5, 12, 30, 32, device=device)).detach().requires_grad_()
        results = tree_leaves(CALLS[name](x))
        gradients = [torch.autograd.grad(y, x, y.detach(), retain_graph=True)[0] for y in results]
        return [(tensor.shape, tensor.stride()) for tensor in results + gradients]

    for layout, lay_out in LAYOUTS.items():
        assert layouts("lazuli", lay_out) == layouts("cpu", lay_out), layout


@pytest.mark.parametrize("name", CALLS)
def test_recording_takes_no_memory_for_data(name):
    def peak_bytes():
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) for line in file if "VmHWM" in line) << 10

    x = torch.empty(256, 256, 30, 32, device="lazuli", requires_grad=True)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = resident_bytes()
    for y in tree_leaves(CALLS[name](x)):
        if name not in BACKWARD_READS_DATA:
            torch.autograd.grad(y, x, y.detach(), retain_graph=True)
    assert peak_bytes() - before < x.nbytes / 8


PARTS = {
    "row": lambda x, i: x[i],
    "column": lambda x, i: x[:, i],
    "window": lambda x, i: x[i : i + 3, 1::2],
    "triangle": lambda x, i: x.tril(i + 2),
    "select_scatter": lambda x, i: x.select_scatter(x[0] * 2, 0, i),
    "slice_scatter": lambda x, i: x.slice_scatter(x[:2] * 2, 0, i, i + 2),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_position_is_in_no_signature(name):
    def program(device):
        x = torch.randn(24, 24).to(device).requires_grad_()
        for i in range(20):
            if i == 4:
                lazuli.metrics.reset()
            PARTS[name](x, i).square().sum().backward()
            lazuli.sync()
        return x.grad

    check_on_device(program)
    assert (lazuli.metrics.timer("probe")["count"], count("traces_compiled")) == (0, 0)


def test_backward_through_a_loop_over_rows_takes_little_memory():
    def program(device):
        x = torch.randn(300, 2048).to(device).requires_grad_()
        before = resident_bytes()
        sum(x[i].square().sum() for i in range(len(x))).backward()
        gradient = x.grad.cpu()
        assert device == "cpu" or resident_bytes() - before < 30 * x.nbytes
        return gradient

    check_on_device(program)


LAST = {
    "token": lambda x: x[:, -1:, 0].contiguous() * 2,
    "copy": lambda x: x[:, -1:].clone().tanh(),
    "logits": lambda x: x[:, -1].softmax(-1),
    "product": lambda x: x[:, -1:] @ x[0, -1:].t(),
}


@pytest.mark.parametrize("name", LAST)
def test_the_stride_of_a_single_row_makes_no_new_trace(name):
    _C.clear_trace_cache()
    for width in range(2, 9):
        x = torch.randn(1, width, 6)
        got, wanted = LAST[name](x.to("lazuli")), LAST[name](x)
        assert got.stride() == wanted.stride()
        assert_same(got, wanted)
    assert count("traces_compiled") == 1


def test_nor_does_it_under_torch_compile():
    def program(compile):
        run = compile(lambda x: x * 2, dynamic=True)
        return [run(torch.randn(1, width, 6)[:, -1:]) for width in range(2, 9)]

    _C.clear_trace_cache()
    check_compiled(program)
    assert count("traces_compiled") == 1


def test_an_idle_stride_that_chooses_the_layout_is_kept():
    def program(device):
        image, filters = torch.randn(2, 1, 6, 6).to(device), torch.randn(4, 1, 3, 3).to(device)
        results = [F.conv2d(image.as_strided(image.shape, (36, s, 6, 1)), filters) for s in (36, 1)]
        return results, [result.stride() for result in results]

    check_on_device(program)


def test_an_overlap_is_found_among_many_tensors():
    def program(device):
        flat = torch.randn(200, 4).to(device)
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            torch.cat(list(flat[:100]), out=flat.view(-1)[398:798])
        return torch.cat(list(flat[:100]), out=flat.view(-1)[400:])

    check_on_device(program)


def test_the_gradient_of_a_filled_value_counts_each_index_once():
    """It calls `_unique`, whose size no probe can tell, and which PyTorch 2.11 does not tag so."""

    def program(device):
        x, value = torch.randn(5, 3).to(device), torch.tensor(2.0).to(device).requires_grad_()
        filled = x.index_fill(0, torch.tensor([3, 1, 3, 0]).to(device), value)
        return torch.autograd.grad((filled * x).sum(), value)

    check_on_device(program)
