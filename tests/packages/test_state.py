"""What a model changes as it runs is carried or refused, and the model itself is left whole."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import lazuli_runtime
from support.compare import assert_same

pytestmark = pytest.mark.usefixtures("without_gradients")

Pair = collections.namedtuple("Pair", "h c")
Phase = enum.Enum("Phase", "ON OFF")


@dataclasses.dataclass(slots=True)
class Slots:
    h: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    h: torch.Tensor
    scale: float = 0.5


class Model(nn.Module):
    """Its `forward` is `step(self, x)`."""

    def __init__(self, step):
        super().__init__()
        self.step, self.layer, self.lstm = step, nn.Linear(2, 2), nn.LSTM(2, 2)
        self.register_buffer("mean", torch.tensor([3.0, 4.0]))
        zeros = torch.zeros(1, 2)
        self.h, self.g, self.pair, self.named = zeros, zeros, (zeros, zeros), Pair(zeros, zeros)
        self.slots, self.frozen = Slots(torch.ones(2)), Frozen(torch.ones(2))
        self.table, self.nested = {"h": zeros, "calls": 0}, [{"h": (zeros,)}]
        self.window = collections.deque([torch.ones(1, 2), zeros], maxlen=2)
        self.rows, self.space = list(self.window), types.SimpleNamespace(h=zeros)
        self.line = (zeros,) * 4
        self.calls, self.log, self.seen, self.phase = 0, [], set(), Phase.ON
        self.array, self.numbers = np.ones(2, np.float32), itertools.count()
        self.random, self.generator = random.Random(0), np.random.default_rng(0)

    def forward(self, x):
        return self.step(self, x)


def snapshot(value):
    if isinstance(value, torch.Tensor):
        grad = value.grad if value.is_leaf else None
        return id(value), type(value), value.tolist(), value._version, value.requires_grad, grad
    if isinstance(value, dict):
        return id(value), [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, tuple | list | collections.deque):
        return id(value), [snapshot(item) for item in value]
    if isinstance(value, nn.Module | types.SimpleNamespace | Frozen):
        return id(value), snapshot(vars(value))
    if isinstance(value, Slots):
        return id(value), snapshot(value.h)
    if isinstance(value, random.Random | np.random.Generator):
        return copy.deepcopy(value).random()
    return repr(value)


@contextlib.contextmanager
def left_whole(model):
    def now():
        draws = random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
        return snapshot(model), list(vars(Model)), draws, torch.is_grad_enabled()

    before = now()
    yield
    assert now() == before


CARRIED, REFUSED = [], []


def carried(step):
    CARRIED.append(step)


def refused(message):
    """The message also names the line after the `def`."""
    return lambda step: REFUSED.append(pytest.param(step, message, id=step.__name__))


@carried
def lstm_pair(m, x):
    y, m.pair = m.lstm(x, m.pair)
    return y


@carried
def named_tuple(m, x):
    m.named = Pair(m.named.c + x, m.named.h)
    return m.named.h


@carried
def slot(m, x):
    m.slots.h = m.slots.h * x[0]
    return m.slots.h


@carried
def new_objects(m, x):
    m.slots = Slots(m.slots.h + m.frozen.h)
    m.frozen = dataclasses.replace(m.frozen, h=m.frozen.h * m.frozen.scale + x[0])
    m.space = types.SimpleNamespace(h=m.space.h + m.slots.h)
    return m.space.h


@carried
def nests(m, x):
    m.nested = [{"h": (m.nested[0]["h"][0] + m.table["h"],)}]
    m.table["h"] = m.table["h"] + x * len(m.table.items())
    return m.nested[0]["h"][0]


@carried
def delay(m, x):
    y, m.g, m.h = m.g, m.h, x
    return y


@carried
def windows(m, x):
    m.window.append(x + m.window[0])
    m.rows.append(x)
    return sum(m.window) + m.rows.pop(0)


@carried
def data(m, x):
    old = m.mean.data
    m.mean.data = 0.9 * m.mean + 0.1 * x[0]
    m.mean.data += 1
    return x - m.mean * old


@carried
def data_of_a_parameter(m, x):
    m.layer.weight.data = m.layer.weight.data * 0.5
    y = m.layer(x * 5)
    y.data = y.data.round()
    return y + 1


@carried
def in_place(m, x):
    m.layer.weight.mul_(0.5)
    m.layer.bias.requires_grad = False
    m.mean[:1].add_(1)
    return m.layer(x) + m.mean


@carried
def statistics(m, x):
    m.calls += 1
    m.table["calls"] = m.table["calls"] + x.shape[0]
    m.log.append(x.sum())
    m.last = x
    print(f"call {m.calls:3d}")
    return x + 1


@carried
def warning_once(m, x):
    if "warned" not in m.seen:
        m.seen.add("warned")
    return x + 1


@carried
def constants(m, x):
    return x * m.mean.tolist()[0] + float(m.mean.numpy()[1]) + torch.from_numpy(m.array)


@functools.cache
def ramp(size):
    return torch.arange(float(size))


@carried
def memoized(m, x):
    return x + ramp(2)


@carried
def long_delay(m, x):
    m.line = (*m.line[1:], x)
    return m.line[0]


LOCK = threading.Lock()


@carried
def wrappers(m, x):
    with LOCK:
        y = torch.vmap(torch.sin)(x) + torch.utils.checkpoint.checkpoint(
            m.layer, x, use_reentrant=False
        )
    m.h = COMPILED(m.h, y)
    return m.h


COMPILED = torch.compile(lambda a, b: a + b, backend="eager")


@pytest.mark.parametrize("step", CARRIED)
def test_state_is_carried(step, packaged):
    model, xs = Model(step), torch.randn(6, 1, 2)
    with left_whole(model):
        loaded = packaged(model, (xs[0],))
    assert_same([loaded(x) for x in xs], [model(x).clone() for x in xs])


@refused("change of calls")
def counter_that_acts_later(m, x):
    m.calls += 1
    return x * 2 if m.calls % 100 == 0 else x


@refused("change of table.calls")
def counter_in_a_table(m, x):
    m.table["calls"] += 1
    return x * 2 if m.table["calls"] > 1000 else x


@refused("change of Model.count")
def counter_in_a_class(m, x):
    Model.count = getattr(Model, "count", 0) + 1
    return x * min(Model.count // 50, 1)


@refused("change of log")
def growing_list(m, x):
    m.log.append(0)
    return x * (len(m.log) > 50)


@refused("change of phase")
def alternation(m, x):
    m.phase = Phase.OFF if m.phase is Phase.ON else Phase.ON
    return x * (m.phase is Phase.ON)


@refused("change of array")
def array(m, x):
    m.array += 1
    return x * bool(m.array[0] > 50)


@refused("change of pair")
def growing_state(m, x):
    m.pair = (torch.cat([m.pair[0], x]), x)
    return m.pair[0].sum()


@refused("values that are taken")
def array_written_as_a_tensor(m, x):
    return torch.from_numpy(m.array)[:1].add_(x[0, 0]) * 1


@refused("values that are taken")
def list_of_a_written_buffer(m, x):
    y = x * m.mean.tolist()[0]
    m.mean.data[0] += 1
    return y


@refused("values that are taken")
def tensor_written_as_an_array(m, x):
    m.mean.numpy()[0] += 1
    return x + m.mean


@refused("only ATen")
def other_storage(m, x):
    m.mean.set_(x[0] + m.mean)
    return x + m.mean


@refused("it uses")
def swap(m, x):
    torch.utils.swap_tensors(m.mean, x[0] + m.mean)
    return x + m.mean


@refused("shape or type")
def data_of_another_shape(m, x):
    m.mean.data = torch.cat([m.mean, x[0]])
    return m.mean.sum()


@refused("on the host")
def apply(m, x):
    return x + m.mean.apply_(lambda value: value + 1)


@refused("shares its memory")
def shared_state(m, x):
    m.h = m.h.add_(x) * 2
    return m.h + m.g


@refused("iterator")
def iterator(m, x):
    try:
        return x + next(m.numbers)
    finally:
        m.calls += 1
        m.h = x


@pytest.mark.parametrize(("step", "message"), REFUSED)
def test_what_cannot_be_carried_is_refused_with_its_line(step, message, packaged):
    model, line = Model(step), step.__code__.co_firstlineno + (3 if message == "iterator" else 2)
    with left_whole(model), pytest.raises(ValueError, match=f"cannot package.*{message}") as caught:
        packaged(model, (torch.ones(1, 2),))
    assert f"{__file__}:{line}" in str(caught.value)


@pytest.mark.parametrize(
    "draw",
    [
        lambda m: np.random.randn(),
        lambda m: np.random.default_rng().random(),
        lambda m: m.generator.normal(),
        lambda m: random.gauss(0, 1) * random.choice([1, 2]),
        lambda m: m.random.random(),
        lambda m: random.Random().random(),
        lambda m: time.time(),
        lambda m: datetime.datetime.now().year,
        lambda m: sum(itertools.islice(m.numbers, 2)),
    ],
)
def test_draws_and_the_clock_are_refused_before_they_are_used(draw, packaged):
    def step(m, x):
        with contextlib.suppress(BaseException):
            return x + draw(m)
        return x

    model, line = Model(step), draw.__code__.co_firstlineno
    with left_whole(model), pytest.raises(ValueError, match=f"it uses .*{__file__}:{line}"):
        packaged(model, (torch.ones(1, 2),))


def test_a_model_that_raises_is_left_whole(packaged):
    def step(m, x):
        m.mean.data, m.layer.bias.grad, m.slots.h, m.extra = x[0], x[0], x, nn.Identity()
        del m.g, m.table["h"]
        m.rows.clear()
        m.eval().requires_grad_(False)
        torch.set_grad_enabled(True)
        raise KeyError("its own")

    model = Model(step)
    with left_whole(model), pytest.raises(KeyError, match="its own"):
        packaged(model, (torch.ones(1, 2),))


def test_a_model_is_observed_at_a_debuggers_prompt(packaged):
    model, x, loaded = Model(CARRIED[0]), torch.ones(1, 2), []

    def prompt(*_):
        sys.settrace(earlier)
        loaded.append(packaged(model, (x,)))

    with left_whole(model):
        earlier = sys.gettrace()
        sys.settrace(prompt)
        (lambda: None)()
    assert_same([loaded[0](x) for _ in "ab"], [model(x) for _ in "ab"])


def test_one_example_must_not_change_what_another_does(packaged):
    def step(m, x):
        if len(x) == 1:
            m.log.append(0)
            return x
        return x * (len(m.log) > 50)

    with pytest.raises(ValueError, match="change of log"):
        packaged(Model(step), (torch.ones(1, 2),), (torch.ones(3, 2),))


def test_examples_share_state_that_only_one_assigns(packaged):
    def step(m, x):
        if len(x) == 3:
            m.pair = (x.sum(0, keepdim=True), m.pair[0])
        return x + m.pair[1]

    model, xs = Model(step), [torch.randn(rows, 2) for rows in (1, 3, 1, 3, 1)]
    loaded = packaged(model, (xs[0],), (xs[1],))
    assert_same([loaded(x) for x in xs], [model(x) for x in xs])


def test_a_model_updates_its_arguments(packaged, path):
    def step(x, cache, batch):
        cache[0] = cache[0] + x
        cache[1].h = cache[1].h * cache[0]
        cache[2].append(x - 1)
        cache[2].pop(0)
        batch["features"] = (batch.pop("labels") + cache[2][0], 7)
        return cache[0]

    def results(run, convert=lambda x: x):
        first = convert(torch.ones(2))
        cache, seen = [first, Slots(first), [first, first]], []
        for i in range(3):
            batch = {"labels": first}
            y = run(convert(torch.full((2,), i + 2.0)), cache, batch)
            assert (list(batch), batch["features"][1], y is cache[0]) == (["features"], 7, True)
            seen += [y, cache[1].h, *cache[2], batch["features"][0], first]
        return [torch.as_tensor(value) for value in seen]

    x = torch.ones(2)
    loaded = packaged(step, (x, [x, Slots(x), [x, x]], {"labels": x}))
    assert_same(results(loaded), results(step))
    assert_same(results(lazuli_runtime.load(path), torch.Tensor.numpy), results(step))
    assert [t.name for t in loaded.signatures[0].outputs][:2] == ["output", "updated.cache.1.h"]


def test_an_argument_gets_what_is_assigned_to_its_data(packaged):
    def step(x):
        x.data = x * 2
        return x + 1

    x = torch.ones(2)
    assert (packaged(step, (x,))(x).tolist(), x.tolist()) == ([3, 3], [2, 2])


def test_a_model_on_the_device_is_left_whole(packaged):
    (step,) = (each for each in CARRIED if each.__name__ == "data")
    model, x = Model(step).to("lazuli"), torch.ones(1, 2)
    with left_whole(model):
        loaded = packaged(model, (x.to("lazuli"),))
    assert_same([loaded(x) for _ in "abc"], [model(x.to("lazuli")).cpu() for _ in "abc"])
