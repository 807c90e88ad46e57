"""Large calls that ATen's kernel runs faster are library calls, wherever there is an ATen."""

import pytest
import torch
import torch.nn.functional as F

import lazuli
from support.compare import assert_same

CALLS = {
    "power": (torch.pow, lambda n: (torch.randint(9, (n,)), torch.randint(9, (n,)))),
    "erfc": (torch.erfc, lambda n: (torch.randn(n),)),
    "erf": (torch.erf, lambda n: (torch.randn(n).double(),)),
    "bags": (F.embedding_bag, lambda n: (torch.randint(99, (n // 64, 4)), torch.randn(99, 16))),
}
LARGE = 1 << 17


@pytest.mark.parametrize("size", [128, LARGE])
@pytest.mark.parametrize("name", CALLS)
def test_only_large_calls_go_to_aten(name, size):
    function, make = CALLS[name]
    operands = make(size)
    assert_same(function(*(x.to("lazuli") for x in operands)), function(*operands), 1e-5)
    has_better = torch.backends.mkl.is_available() or not name.startswith("erf")
    assert bool(lazuli.metrics.library_calls()) == (size == LARGE and has_better)


@pytest.mark.parametrize("name", CALLS)
def test_a_package_has_kernels_for_them(name, tmp_path):
    function, make = CALLS[name]
    operands = make(LARGE)
    lazuli.package(lambda *x: function(*x), [operands], tmp_path / "model.lazuli")
    assert_same(lazuli.load(tmp_path / "model.lazuli")(*operands), function(*operands), 1e-5)


def test_large_bags_train_and_check_their_indices():
    indices, table = CALLS["bags"][1](LARGE)
    moved = table.to("lazuli").requires_grad_()
    F.embedding_bag(indices, table.requires_grad_()).square().sum().backward()
    F.embedding_bag(indices.to("lazuli"), moved).square().sum().backward()
    assert_same(moved.grad, table.grad)
    bad = indices.clone()
    bad[0, 0] = len(table)  # With more, ATen's message depends on which of its threads is first.
    with pytest.raises(RuntimeError) as eagers:
        F.embedding_bag(bad, table)
    with pytest.raises(RuntimeError) as ours:
        F.embedding_bag(bad.to("lazuli"), moved).cpu()
    assert str(eagers.value).splitlines()[0] in str(ours.value)
