"""Each thread has a step of its own, and tensors pass between threads at any time."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lazuli
from _lazuli import _C
from support import handovers
from support.compare import assert_same, check_on_device, count


@pytest.fixture
def other():
    """Runs a function on one other thread, which lives on."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result(60)


def test_a_read_leaves_the_work_of_other_readers_pending(other):
    weight = torch.ones(3).to("lazuli")
    theirs = other(lambda: weight * 2)
    assert (weight * 3).tolist() == [3] * 3
    lazuli.sync()
    assert _C.is_pending(theirs)
    torch.accelerator.synchronize()
    assert not _C.is_pending(theirs)


def test_work_keeps_its_order_across_a_hand_over(other):
    def program(device):
        x = torch.ones(3, device=device)
        before = x * 2
        after = other(lambda: x.add_(before) + 1)
        x.mul_(10)
        return before, after, x

    check_on_device(program, 0)


def test_the_work_of_a_thread_that_has_gone_is_not_lost():
    x = torch.zeros(3).to("lazuli")
    thread = threading.Thread(target=lambda: x.add_(1))
    thread.start(), thread.join()
    assert x.tolist() == [1] * 3


@pytest.mark.parametrize("ends_it", [False, True])
def test_an_error_is_raised_in_the_thread_that_caused_it(other, ends_it):
    table = torch.arange(4.0).to("lazuli")
    row = other(lambda: table[torch.tensor([2]).to("lazuli") * 3])
    if ends_it:
        table.add_(0)
    assert (table * 2).sum().item() == 12
    with pytest.raises(IndexError):
        other(row.item)
    assert other(lambda: table.sum().item()) == 6


@pytest.mark.parametrize("is_read", [True, False])
def test_the_error_of_a_thread_that_has_gone(is_read, caplog):
    x, rows = torch.zeros(4).to("lazuli"), torch.tensor([1]).to("lazuli")
    thread = threading.Thread(target=lambda: x.index_fill_(0, rows + 10, 1).add_(1))
    thread.start(), thread.join()
    if is_read:
        with pytest.raises(IndexError):
            x.cpu()
    lazuli.sync()
    assert ("a thread has ended" in caplog.text) != is_read
    assert x.tolist() == [0] * 4


def test_a_joined_threads_work_is_run_by_sync():
    x = torch.zeros(4).to("lazuli")
    for _ in range(300):
        thread = threading.Thread(target=x.add_, args=(1,))
        thread.start(), thread.join()
        lazuli.sync()
        assert not _C.is_pending(x)
    assert x.tolist() == [300] * 4


entered, released = threading.Event(), threading.Event()


@torch.library.custom_op("lazuli_tests::held", mutates_args=(), device_types="cpu")
def held(x: torch.Tensor) -> torch.Tensor:
    entered.set()
    assert released.wait(60)
    return x + 1


held.register_fake(torch.empty_like)


@pytest.mark.falls_back
def test_requests_are_compiled_and_served_while_another_one_runs():
    weight = torch.ones(5, 5).to("lazuli")
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(lambda: held(weight @ weight).sum().item())
        assert entered.wait(60)
        short = [(weight[:rows] @ weight).sum().item() for rows in (1, 2, 3)]
        released.set()
        assert (short, long.result()) == ([25, 50, 75], 150)


@torch.no_grad()
def test_threads_share_a_captured_model():
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 256))
    batches = [torch.randn(8 * (1 + i % 3), 64) for i in range(120)]
    wanted = list(map(model, batches))
    served = torch.no_grad()(lazuli.capture(model.to("lazuli")))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda x: served(x.to("lazuli")).cpu(), batches)), wanted)
    assert count("captured_calls") > 90


@pytest.mark.parametrize("seed", range(6))
def test_random_hand_overs(seed):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        handovers.check(seed)
    finally:
        sys.setswitchinterval(before)
