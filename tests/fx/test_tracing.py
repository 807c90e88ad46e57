"""Where PyTorch's tracing would part from eager, a compiled function does not."""

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.compare import check_compiled, check_on_device, compile_with_lazuli, count


def peek(y):
    return y.as_strided((3, 4), (5, 1)) + 1


def written_through(y):
    y.as_strided((3, 4), (5, 1), 2).zero_()
    return y


PEEKS = {
    "roll": lambda x: peek(x.roll(2, 1)),
    "further on": lambda x: peek((x.roll(2, 1) * 2).flip(0)[1:]),
    "several": lambda x: [
        peek(y) for y in (x.sort(1)[0], x.softmax(1), F.pad(x, (1, 1)), x.cumsum(1), x.tril())
    ],
    "decomposed": lambda x: [peek(y) for y in (x.rot90(), x.frac(), F.dropout(x.roll(1, 1)))],
    "a write": lambda x: written_through(x.roll(2, 1)),
    "a scatter": lambda x: x.roll(2, 1).as_strided_scatter(x[0, :3, 0], (3, 2), (5, 1)),
    "asked strides": lambda x: (lambda y: y.as_strided(y.shape, y.stride()))(x.roll(2, 1)),
}


@pytest.mark.parametrize("name", PEEKS)
def test_as_strided_sees_eagers_layout(name):
    x = torch.arange(120.0).view(3, 4, 2, 5).permute(0, 3, 1, 2)
    check_compiled(lambda compile: compile(PEEKS[name])(x))


PERMUTED = {
    "roll": lambda x: x.roll(2, 1).roll(1, 1),
    "fftshift": lambda x: torch.fft.fftshift(x, 1),
    "shuffle": lambda x: F.channel_shuffle(x, 2),
    "copysign": lambda x: torch.copysign(x, x[0, 0].T.contiguous().T),
    "floor": lambda x: x // 0.3 + torch.div(x, 0.3, rounding_mode="floor"),
    "logsigmoid": F.logsigmoid,
    "rrelu": F.rrelu,
    "batch norm": lambda x: F.batch_norm(x.flatten(2), None, None, training=True),
    "pad": lambda x: F.pad(x.unflatten(2, (2, 2)), (1,) * 6, "reflect"),
}


@pytest.mark.parametrize("name", PERMUTED)
def test_a_mask_is_drawn_in_eagers_order_after(name):
    x = torch.randn(3, 4, 2, 6).permute(0, 3, 1, 2).requires_grad_(name == "batch norm")

    def program(compile):
        y = compile(lambda t: F.dropout(PERMUTED[name](t)), dynamic=name == "batch norm")(x)
        return y, y.stride()

    check_compiled(program)


def test_as_strided_with_changing_sizes_and_a_gradient():
    def program(compile):
        run, results = compile(PEEKS["roll"], dynamic=True), []
        for batch in (3, 6):
            x = torch.randn(batch, 4, 2, 5).permute(0, 3, 1, 2).requires_grad_()
            results += [y := run(x), torch.autograd.grad(y.square().sum(), x)]
        return results

    check_compiled(program)


def resized(x):
    planes = [
        F.interpolate(x, scale_factor=scale, mode=mode)
        for mode in ("bilinear", "bicubic", "nearest", "nearest-exact")
        for scale in (1.01, (1.05, 2.05))
    ]
    line = F.interpolate(x[0], scale_factor=1.01, mode="linear")
    return [*planes, line, F.interpolate(x[None], scale_factor=1.01, mode="trilinear")]


def test_resizing_is_eagers_kernel():
    x = torch.randn(1, 2, 16, 18)
    check_compiled(lambda compile: compile(resized)(x))


def test_resizing_trains_with_changing_sizes_in_one_graph():
    def work(x):
        return [F.interpolate(x, None, 1.5, mode) for mode in ("bilinear", "nearest")]

    def program(compile):
        run, results = compile(work, dynamic=True), []
        for size, stance in ((6, "default"), (9, "fail_on_recompile")):
            x = torch.randn(2, 3, size, size + 1, requires_grad=True)
            with torch.compiler.set_stance(stance):
                images = run(x)
            results += [images, torch.autograd.grad(sum(y.square().sum() for y in images), x)]
        return results

    formulas = dict(torch.ops.aten.upsample_bilinear2d.vec.py_kernels)
    check_compiled(program)
    assert torch.ops.aten.upsample_bilinear2d.vec.py_kernels == formulas


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad + torch.rand(grad.shape, device=grad.device)


def unused_draws(x):
    torch.rand(5), torch.randn_like(x), F.dropout(x, 0.3), x.clone().exponential_()
    return F.dropout(x, 1.0) + x * torch.randn_like(x) * torch.randn_like(x)


DRAWS = {
    "unused": unused_draws,
    "dropout": lambda x: F.dropout(F.dropout(x * x, 0.5).sin() @ x.t(), 0.2).tanh(),
    "noise": lambda x: (x * torch.randn_like(x)).sin() * torch.rand(6, device=x.device),
    "in backward": lambda x: NoisyGradient.apply(F.dropout(x)) * torch.rand_like(x),
    "checkpoint": lambda x: checkpoint(unused_draws, F.dropout(x), use_reentrant=False).sin(),
}


def train(function, device="cpu"):
    x = torch.randn(5, 6).to(device).requires_grad_()
    y, between = function(x), torch.rand(3)
    return y, between, torch.autograd.grad(y.sum(), x), torch.rand(3)


def test_unused_draws_move_the_generator_in_inference():
    check_compiled(lambda compile: (compile(unused_draws)(torch.ones(6)), torch.rand(3)))


@pytest.mark.parametrize(
    ("name", "budget"), [*((name, b) for name in DRAWS for b in (0.0, 1.0)), ("dropout", 0.3)]
)
def test_each_draw_is_made_once_and_in_its_pass(name, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_compiled(lambda compile: train(compile(DRAWS[name])))


def test_a_draw_is_repeated_for_device_tensors():
    def program(device):
        function = DRAWS["dropout"]
        return train(compile_with_lazuli(function) if device == "lazuli" else function, device)

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        check_on_device(program)
    assert count("replays") == 0


NOT_DENSE = {
    "windows": lambda y: y.unfold(1, 4, 3),
    "patches": lambda y: y.unfold(0, 3, 1).unfold(1, 3, 2),
    "strided": lambda y: y.as_strided((5, 7), (2, 1)),
    "expanded": lambda y: y[:, None].expand(-1, 3, -1),
    "every other": lambda y: y.t()[::2],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", NOT_DENSE)
def test_the_gradient_of_an_output_that_is_not_dense(name, dynamic):
    def program(compile):
        x = torch.randn(6, 13, requires_grad=True)
        y = compile(lambda x: NOT_DENSE[name](x.tanh()), dynamic=dynamic)(x)
        return y, y.stride(), torch.autograd.grad(y, x, torch.randn(y.shape))

    check_compiled(program)
