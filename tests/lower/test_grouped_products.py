"""The products of a mixture of experts."""

import random

import pytest
import torch

import lazuli
from support.compare import check_on_device, count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_each_routing_takes_the_same_trace(rows, transposed, dtype):
    def program(device):
        weights = torch.randn(4, 24, 24).to(device, dtype)
        results = []
        for _ in range(4):
            ends = torch.randint(4, (rows,)).bincount(minlength=4).cumsum(0).to(device, torch.int32)
            x = torch.randn(rows, 24).to(device, dtype)
            results.append(torch._grouped_mm(x, weights.mT if transposed else weights, ends).cpu())
        return results

    check_on_device(program, 1e-4 if dtype == torch.float32 else 2**-7)
    assert count("traces_compiled") <= 1
    assert not lazuli.metrics.library_calls()


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "xla"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients(dtype, backend, configure):
    configure(backend=backend)

    def program(device):
        x, weights = (
            torch.randn(shape).to(device, dtype).requires_grad_()
            for shape in ((40, 16), (4, 16, 24))
        )
        ends = torch.tensor([8, 8, 24, 40], dtype=torch.int32).to(device)
        y = torch._grouped_mm(x, weights, ends)
        return y, torch.autograd.grad(y, (x, weights), torch.randn(40, 24).to(device, dtype))

    check_on_device(program, 1e-4 if dtype == torch.float32 else 2**-7)
    assert not lazuli.metrics.library_calls()


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("seed", range(12))
def test_any_sizes_and_layouts(seed, backend, configure):
    """The rows, the columns or the sum are in groups, some of them empty, and some large."""
    configure(backend=backend)
    pick = random.Random(seed).choice
    groups, form = pick([1, 2, 5, 9]), seed % 4
    m, k, n = pick([4, 28, 100, 700]), pick([4, 36, 1100]), pick([4, 12, 68, 200])
    total = (m, n, k, 0)[form]
    ends = sorted(pick([0, total, *range(total)]) for _ in range(groups - 1))
    is_transposed = pick([False, True]), pick([False, True])

    def operand(device, is_stacked, rows, columns, transposed):
        stack = (groups,) if is_stacked else ()
        if transposed:
            return torch.randn(*stack, columns, rows).to(device).mT
        return torch.randn(*stack, rows, columns).to(device)

    def program(device):
        a = operand(device, form in (1, 3), m, k, is_transposed[0])
        b = operand(device, form in (0, 3), k, n, is_transposed[1])
        offsets = torch.tensor([*ends, total], dtype=torch.int32).to(device) if total else None
        return torch._grouped_mm(a, b, offsets)

    check_on_device(program, 1e-4)
    assert not lazuli.metrics.library_calls()


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_no_group_reads_rows_of_another_or_past_the_last(backend, configure):
    configure(backend=backend)

    def program(device):
        x, grad, weights = torch.randn(40, 16), torch.randn(40, 8), torch.randn(3, 16, 8)
        x[30:] = grad[30:] = x[3] = weights[1] = torch.nan
        x, grad, weights = x.to(device), grad.to(device), weights.to(device)
        ends = torch.tensor([7, 7, 30], dtype=torch.int32).to(device)
        return torch._grouped_mm(x, weights, ends)[:30], torch._grouped_mm(x.T, grad, ends)

    check_on_device(program, 1e-4)


def test_chosen_matrices_are_not_copied():
    def program(device):
        weights, x = torch.randn(6, 64, 48).to(device), torch.randn(3, 48, 1).to(device)
        with lazuli.explain() as explanation:
            y = (weights[torch.tensor([5, 0, 5], device=device)] @ x).cpu()
        kernels = [kernel for trace in explanation.traces for kernel in trace._kernels]
        assert sum(kernel.bytes > 64 * 48 * 4 for kernel in kernels) <= 1
        return y

    check_on_device(program)
