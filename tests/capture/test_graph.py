"""torch.accelerator.Graph behaves as a CUDA graph does."""

import copy

import pytest
import torch
from torch import nn

from support.compare import assert_same, count

pytestmark = pytest.mark.skipif(
    not hasattr(torch.accelerator, "Graph"), reason="this PyTorch has no torch.accelerator.Graph"
)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_it_runs_only_when_replayed(backend, configure):
    configure(backend=backend)
    x, total = torch.empty(4, device="lazuli"), torch.zeros(4, device="lazuli")
    graph = torch.accelerator.Graph()
    with torch.Stream(), graph:
        assert torch.accelerator.current_stream().is_capturing()
        y = total.add_(x) * torch.rand_like(x)
    assert not torch.accelerator.current_stream().is_capturing()
    assert not total.any()
    for call in range(1, 4):
        x.fill_(call)
        torch.manual_seed(call)
        graph.replay()
        torch.manual_seed(call)
        assert_same(y, torch.rand(4) * sum(range(call + 1)))
    assert count("captured_calls") == 3


def test_a_training_step():
    model = nn.Linear(8, 2)
    moved, there = copy.deepcopy(model).to("lazuli"), torch.empty(4, 8, device="lazuli")
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, moved)]

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    graph = torch.accelerator.Graph()
    with graph:
        loss = step(moved, optimizers[1], there)
    for x in torch.randn(3, 4, 8):
        there.copy_(x)
        graph.replay()
        assert_same(loss, step(model, optimizers[0], x))
    assert_same((moved.weight, moved.weight.grad), (model.weight, model.weight.grad))


def test_bad_use_is_named(tmp_path):
    graph, x = torch.accelerator.Graph(), torch.ones(2, device="lazuli")
    with pytest.raises(RuntimeError, match="has not been captured"):
        graph.replay()
    with pytest.raises(RuntimeError, match="needs a capture_begin"):
        graph.capture_end()
    with pytest.raises(RuntimeError, match=r"a host read.*test_graph\.py"), graph:
        x.add_(1).sum().item()
    with graph:
        x.mul_(3)
    with pytest.raises(RuntimeError, match="captured already"):
        graph.capture_begin()
    graph.replay()
    graph.debug_dump(str(tmp_path / "graph"))
    assert (tmp_path / "graph").read_text() == "aten::mul_(f32[2])\n"
    assert x.tolist() == [3, 3]


def test_a_copy_from_the_host_reads_it_at_each_replay():
    host, x = torch.zeros(4).pin_memory(), torch.ones(4, device="lazuli")
    graph = torch.accelerator.Graph()
    with graph:
        x.copy_(host, non_blocking=True)
    for value in (7, 8):
        host.fill_(value)
        graph.replay()
        assert x.tolist() == [value] * 4
