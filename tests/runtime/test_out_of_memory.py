"""Whichever allocation fails, a step gives eager's result, or an error and what eager leaves."""

import contextlib
import copy
import itertools
import resource

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazuli
from _lazuli import _C
from support.compare import assert_same, compile_with_lazuli

# One failure leaves the replay its memory; failures without end leave it none.
FAILURES = pytest.mark.parametrize("failures", [1, 2, 10**9])
# The third run is the first that finds its weights packed.
EARLIER_RUNS = pytest.mark.parametrize("earlier_runs", [0, 1, 2])


def runs_out(work, good, failures):
    """Whether an allocation failed, and whether `work` raised for it."""
    _C.inject_allocation_failures(good, failures)
    try:
        work()
        raised = False
    except RuntimeError as error:
        if "cannot allocate" not in str(error):
            raise
        raised = True
    finally:
        failed = _C.inject_allocation_failures(0, 0)
    return failed > 0, raised


class Stateful(nn.Module):
    """Updates its buffers before, between and after products whose weights are packed."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(64, 64, 3, padding=1), nn.Linear(256, 200)
        self.norm = nn.BatchNorm1d(200)
        self.calls, self.total = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.zeros(200))
        self.image = nn.Buffer(torch.randn(1, 64, 16, 16))

    def stages(self):
        yield self.calls.add_(self.calls.sort()[0] + 1)
        yield self.image.mul_(0.5)
        hidden = self.linear(self.conv(self.image * self.calls[0]).view(64, 256))
        statistics = self.norm.running_mean, self.norm.running_var
        yield (hidden := F.batch_norm(hidden, *statistics, training=True))
        yield self.total.add_(hidden.amax(0))
        yield hidden.relu()

    def forward(self):
        return [*self.stages()][-1]


def is_same(actual, expected):
    with contextlib.suppress(AssertionError):
        assert_same(actual, expected, 1e-3)
        return True
    return False


def eager_states(model):
    """Its buffers before a run, and after each stage of it."""
    stages = itertools.chain([None], model.stages())
    return [copy.deepcopy(list(model.buffers())) for _ in stages]


@FAILURES
@EARLIER_RUNS
@pytest.mark.parametrize("front_end", ["device", "compile"])
@torch.no_grad()
def test_every_allocation_of_a_step_may_fail(front_end, earlier_runs, failures, compiled_forward):
    start, reference = Stateful(), Stateful()
    reference.load_state_dict(start.state_dict())
    for _ in range(earlier_runs):
        reference()
    wanted = copy.deepcopy(reference)()
    states = eager_states(reference)
    forward = Stateful.forward if front_end == "device" else compiled_forward
    outcomes = set()
    for good in itertools.count():
        model, results = copy.deepcopy(start).to("lazuli" if front_end == "device" else "cpu"), []

        def step(model=model, results=results):
            results.append(forward(model))
            lazuli.sync()

        for _ in range(earlier_runs):
            step()
        failed, raised = runs_out(step, good, failures)
        left = list(model.buffers())
        if raised:
            assert any(is_same(left, state) for state in states), good
        else:
            assert_same((results[-1], left), (wanted, states[-1]), 1e-3)
        if not failed:
            break
        outcomes.add(raised)
    assert (failures > 1) in outcomes


@pytest.fixture
def compiled_forward():
    return compile_with_lazuli(Stateful.forward)


@FAILURES
def test_every_allocation_of_a_training_step_may_fail(failures):
    start, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(4, 6)

    def trainer(device):
        model, batch = copy.deepcopy(start).to(device), x.to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return model, lambda: (model(batch).square().sum().backward(), optimizer.step())

    trained, step = trainer("cpu")
    step()
    for good in itertools.count():
        model, step = trainer("lazuli")
        failed, raised = runs_out(step, good, failures)
        weights = zip(model.parameters(), start.parameters(), trained.parameters(), strict=True)
        for weight, before, after in weights:
            assert is_same(weight, after) or (raised and is_same(weight, before)), good
        if not failed:
            break
    assert good > 3


@contextlib.contextmanager
def room(megabytes):
    """Lets the address space grow by only so much."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("front_end", ["device", "compile"])
@torch.no_grad()
def test_an_update_is_made_once_when_a_packed_weight_does_not_fit(front_end):
    def step(state):
        return F.linear(state.mul_(0.5), weight)[0, :4].clone()

    device = "lazuli" if front_end == "device" else "cpu"
    weight = nn.Parameter(torch.ones(4096, 8192).to(device))
    state = torch.ones(16, 8192).to(device)
    run = step if front_end == "device" else compile_with_lazuli(step)
    run(state).cpu()
    torch.lazuli.empty_cache()
    with room(100):
        results = [run(state).tolist() for _ in range(3)]
    assert results == [[8192 / 2**halvings] * 4 for halvings in (2, 3, 4)]
    assert state[0, :4].tolist() == [1 / 16] * 4


def test_the_pool_gives_up_unused_blocks_before_it_fails():
    torch.lazuli.empty_cache()
    unused = torch.ones(15 << 20, dtype=torch.uint8).to("lazuli")
    del unused
    source = torch.ones(12 << 20, dtype=torch.uint8)
    with room(6):
        assert source.to("lazuli").numel() == source.numel()


def test_draws_before_a_failure_are_not_made_twice():
    def work(x, index):
        return (x + torch.rand(4))[index]

    def program(run):
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            run(torch.ones(4), torch.tensor([7]))
        return torch.rand(3)

    assert_same(program(compile_with_lazuli(work)), program(work))
