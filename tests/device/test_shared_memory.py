"""A device tensor in shared memory is one tensor in all processes, as a CPU tensor is."""

import copy
import os
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import lazuli
from support.compare import check_on_device, compile_with_lazuli, printed


def in_child(work):
    """It ends with no `sync()`."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


SHARE = {
    "tensor": lambda x: x.share_memory_(),
    "view": lambda x: x[1:].share_memory_(),
    "storage": lambda x: x.untyped_storage().share_memory_(),
    "sent": lambda x: ForkingPickler.loads(ForkingPickler.dumps(x)),
}


@pytest.mark.parametrize("how", SHARE)
def test_writes_reach_other_processes_at_once_and_in_order(how):
    def program(device):
        x = torch.arange(6.0, device=device) * 2
        assert not x.is_shared()
        SHARE[how](x)
        before = x + 1
        in_child(lambda: (x.add_(1), x[:2].copy_(torch.ones(2)), x[4:].uniform_()))
        return before, x * 1, x.is_shared(), x[2:].is_shared(), copy.deepcopy(x).is_shared()

    check_on_device(program, 0)
    assert lazuli.metrics.fallbacks() == {}


@pytest.mark.parametrize("way", ["recorded", "compiled", "captured"])
def test_a_shared_model_follows_another_process_that_trains_it(way):
    def program(device):
        model, x = nn.Linear(200, 300).to(device), torch.randn(20, 200).to(device)
        wrap = {"compiled": compile_with_lazuli, "captured": lazuli.capture}.get(way)
        run = wrap(model) if wrap and device == "lazuli" else model

        def train():
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=5).step()

        outputs = []
        for _ in range(3):
            with torch.no_grad():
                outputs += [run(x).cpu() for _ in range(4)]
            model.share_memory()
            in_child(train)
        return outputs

    check_on_device(program)
    assert lazuli.metrics.fallbacks() == {}


def test_shared_memory_cannot_be_moved():
    x = torch.ones(3, device="lazuli").share_memory_()
    with pytest.raises(RuntimeError, match="not resizable"):
        x.untyped_storage().resize_(100)
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        with pytest.raises(RuntimeError, match="send a clone"):
            ForkingPickler.dumps(x)
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
    assert x.tolist() == [1, 1, 1]


def test_received_tensors_are_the_senders():
    def program(device):
        base = torch.arange(6.0, device=device) * 2
        sent = base, base[2:], nn.Parameter(base + 1), base[:0].clone(), base.to_sparse()
        received = ForkingPickler.loads(ForkingPickler.dumps(sent))
        assert [(type(t), t.device) for t in received] == [(type(t), t.device) for t in sent]
        assert received[0].untyped_storage() is received[1].untyped_storage()
        received[1].zero_()
        base[0] = 7
        return [t.to_dense() for t in (*sent, *received)]

    check_on_device(program, 0)


def test_a_spawned_process_writes_its_argument(tmp_path):
    (tmp_path / "script.py").write_text("""
import torch

def work(x):
    x += 1

if __name__ == "__main__":
    import lazuli
    x = torch.arange(3, device="lazuli")
    process = torch.multiprocessing.get_context("spawn").Process(target=work, args=(x,))
    process.start()
    process.join()
    print(x.tolist())
""")
    assert printed(tmp_path / "script.py").strip() == "[1, 2, 3]"
