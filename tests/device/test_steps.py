"""When steps end, and what they cost."""

import pytest
import torch

import lazuli
from _lazuli import _C
from support.compare import assert_same, check_on_device, count


def test_sync_with_nothing_pending_does_nothing():
    x = torch.ones(3).to("lazuli") + 1
    lazuli.sync()
    lazuli.metrics.reset()
    lazuli.sync()
    assert x.tolist() == [2, 2, 2]
    assert count("executions") == count("traces_compiled") == count("kernels_compiled") == 0


@pytest.mark.parametrize("value", [float, int, torch.tensor], ids=["float", "int", "tensor"])
@pytest.mark.parametrize("through_view", [False, True])
def test_element_writes_leave_nothing_pending_and_compile_once(value, through_view):
    base = torch.zeros(4, 1000).to("lazuli")
    views = [base.view(-1), base.t(), base[0]]
    target = views[0] if through_view else views[2]
    for step in range(1000):
        target[12] = value(step)
        # Data from the host goes straight to its place.
        assert _C.is_pending(base) == (value is not torch.tensor)
        lazuli.sync()
        assert not any(map(_C.is_pending, [base, *views]))
        if step == 0:
            lazuli.metrics.reset()
    assert count("traces_compiled") == count("kernels_compiled") == count("bytes_copied") == 0
    assert views[1][12, 0].item() == 999


def test_a_moving_offset_becomes_an_argument():
    def program(device):
        table, data = torch.zeros(50, 6, 8).to(device), torch.randn(50, 8).to(device)
        lazuli.metrics.reset()
        for i in range(49):
            table[i, i % 6] += data[i] * data[i + 1]
            lazuli.sync()
        return table

    check_on_device(program)
    assert count("traces_compiled") == 2
    assert count("bytes_copied") == 0


def test_updates_of_slices_never_copy_their_base():
    def program(device):
        base = torch.randn(300, 200).to(device)
        lazuli.metrics.reset()
        kept = base[0].clone()
        base[0] = base[1]
        base[1] = kept
        base[:, 5] *= 2
        base[torch.tensor([7, 9])] = 0
        base[2:4, 1::2].add_(base[10:12, ::2])
        return base

    check_on_device(program)
    assert count("bytes_copied") == 0


def test_changing_floats_compile_nothing():
    x = torch.ones(5).to("lazuli")
    results = [(x * (1.5 + k)).add(x, alpha=0.5 + k).sum().item() for k in range(20)]
    assert results == [10 + 10 * k for k in range(20)]
    assert count("traces_compiled") <= 1


def test_a_changing_exponent_stops_compiling():
    check_on_device(lambda device: [torch.rand(9).to(device).pow(k / 2).cpu() for k in range(30)])
    assert count("traces_compiled") <= 2


def test_the_step_ends_at_a_bound_on_operators(configure):
    configure(max_pending_ops=100)
    x = torch.zeros(3).to("lazuli")
    for _ in range(1050):
        x = x + 1
    assert count("executions") == 10
    assert x.tolist() == [1050] * 3


def test_the_step_ends_at_a_bound_on_dropped_bytes(configure):
    configure(max_pending_bytes=1 << 20)
    total = torch.zeros(()).to("lazuli")
    for _ in range(20):
        total += torch.ones(1 << 16).to("lazuli").sum()
    assert count("executions") >= 3
    assert total.item() == 20 << 16


def test_elementwise_chains_and_rows_are_one_kernel_each():
    x, w = torch.randn(40, 96).to("lazuli"), torch.randn(96, 96).to("lazuli")
    programs = [
        lambda: (x.t() * 2 + 1).sigmoid()[3:],
        lambda: (x + 1).softmax(1),
        lambda: torch.nn.functional.layer_norm(x + x.relu(), [96], w[0], w[1]),
        lambda: torch.nn.functional.gelu(x @ w + w[0]) + x,
    ]
    for program in programs:
        lazuli.metrics.reset()
        program().cpu()
        assert count("kernels_launched") == 1


def test_weights_are_packed_once_and_never_stale():
    layer, x = torch.nn.Linear(200, 300).requires_grad_(False), torch.randn(20, 200)
    weight, there = layer.weight.to("lazuli"), x.to("lazuli")
    for write in (
        lambda w: w.mul_(2),
        lambda w: w.copy_(torch.ones(300, 200)),
        lambda w: w[3].zero_(),
    ):
        lazuli.metrics.reset()
        for _ in range(4):
            assert_same(there @ weight.t(), x @ layer.weight.t())
        assert count("weights_packed") == 1
        write(weight), write(layer.weight)
        lazuli.sync()
    assert_same(there @ weight.t(), x @ layer.weight.t())


def test_ir_shows_what_a_tensor_waits_for():
    x = torch.ones(2, 3).to("lazuli")
    wanted, other = x.exp().sum(1), x.tanh()
    text = lazuli.ir(wanted)
    assert "exp %" in text and "{add} : f32[2,1]" in text and "tanh" not in text
    assert "tanh" in lazuli.ir()
    lazuli.sync()
    assert lazuli.ir(wanted, other) == ""
    with pytest.raises(ValueError, match="on cpu"):
        lazuli.ir(torch.ones(1))
    with pytest.raises(ValueError, match="formats are: text"):
        lazuli.ir(x, format="svg")
