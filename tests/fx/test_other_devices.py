"""A graph with tensors of another device runs as PyTorch traced it."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lazuli
from _lazuli.backend import compile_graph
from support.compare import assert_same, compile_with_lazuli, count

pytestmark = pytest.mark.falls_back


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op))
        return op(*args, **kwargs or {})


def block(x):
    return checkpoint(lambda t: torch.dropout(t, 0.5, True).cos(), x, use_reentrant=False)


def test_a_checkpointed_dropout_on_another_device_is_left_to_pytorch():
    x = torch.ones(4, device="meta", requires_grad=True)
    compile_with_lazuli(block)(x).sum().backward()
    assert (x.grad.device, x.grad.shape) == (x.device, x.shape)
    assert lazuli.metrics.fallbacks() == {"lazuli::other_device": 1}
    with lazuli.strict(), pytest.raises(lazuli.FallbackError, match="on meta"):
        compile_with_lazuli(block)(x)


def test_a_graph_of_cuda_tensors_makes_eagers_calls():
    def function(x):
        return torch.nn.functional.dropout(x).roll(1).as_strided((2,), (2,))

    with FakeTensorMode():
        x = torch.empty(4, device="cuda")
        run = compile_graph(torch.fx.symbolic_trace(function), [x])
        with Calls() as got:
            run(x)
        with Calls() as wanted:
            function(x)
    assert got.names == wanted.names


def test_the_other_device_may_appear_only_inside():
    def function(x):
        return x.sin(), x.to("meta") + 1

    x = torch.randn(3)
    result, other = compile_with_lazuli(function)(x)
    assert_same(result, x.sin(), 0)
    assert other.is_meta and count("executions") == 0
