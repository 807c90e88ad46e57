"""Programs that read and change Python state give what they give uncaptured."""

import collections
import contextvars
import dataclasses
import enum
import functools
import io
import itertools
import logging
import operator
import os
import random
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

import lazuli
from support.compare import count

KINDS = {}


def kind(make):
    """`make()` gives a new piece of state, as a function that reads it and one that sets it."""
    KINDS[make.__name__] = make
    return make


class Plain:
    pass


def _attribute_of(owner, name="value"):
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _item_of(container, key):
    return lambda: container[key], lambda value: operator.setitem(container, key, value)


@kind
def cell():
    value = 1

    def put(new):
        nonlocal value
        value = new

    return lambda: value, put


@kind
def global_of_another_file():
    module = types.ModuleType("other")
    exec(
        "value = 1\ndef get(): return value\ndef put(new):\n global value\n value = new",
        vars(module),
    )
    return lambda: module.get(), module.put


@kind
def shadowed_builtin():
    scope = {}
    exec("def get(): return abs(-1)", scope)
    return scope["get"], lambda value: scope.update(abs=lambda _: value)


@kind
def attribute():
    owner = Plain()

    def put(value):
        owner.value = value

    put(1)
    return lambda: owner.value, put


@kind
def absent_attribute():
    owner = Plain()

    def put(value):
        vars(owner).pop("value", None) if value % 2 else setattr(owner, "value", value)

    return lambda: getattr(owner, "value", 1), put


@kind
def computed_name():
    owner = types.SimpleNamespace(weight_3=1)
    return lambda: getattr(owner, f"weight_{1 + 2}"), _attribute_of(owner, "weight_3")[1]


@kind
def far_away():
    end = start = types.SimpleNamespace(value=1)
    for _ in range(9):
        start = types.SimpleNamespace(next=[{"key": (start,)}])

    def get():
        link = start
        while hasattr(link, "next"):
            (link,) = link.next[0]["key"]
        return link.value

    return get, _attribute_of(end)[1]


@kind
def attribute_of_a_base():
    base = type("Base", (), {"value": 1})
    owner = type("Middle", (type("Between", (base,), {}),), {})()
    places = [base, type(owner).__base__, owner]
    return lambda: owner.value, lambda value: setattr(places[value % 3], "value", value)


@kind
def through_super():
    class Base:
        def get(self):
            return 1

    class Derived(Base):
        def get(self):
            return super().get()

    owner = Derived()
    return owner.get, lambda value: setattr(Base, "get", lambda _: value)


@kind
def special_method():
    cls = type("Number", (), {"__len__": lambda _: 1})
    return lambda: len(cls()), lambda value: setattr(cls, "__len__", lambda _: value)


@kind
def changed_class():
    classes = [type("Kind", (Plain,), {"__int__": lambda _, i=i: i}) for i in range(8)]
    owner = classes[1]()
    return lambda: int(owner), lambda value: setattr(owner, "__class__", classes[value % 8])


@kind
def replaced_table():
    owner = Plain()
    owner.value = 1
    return lambda: owner.value, lambda value: setattr(owner, "__dict__", {"value": value})


@kind
def slot():
    owner = dataclasses.make_dataclass("Slotted", ["value"], slots=True)(1)
    return lambda: owner.value, _attribute_of(owner)[1]


@kind
def behind_a_property():
    cls = type("Owner", (), {"value": property(lambda self: self.hidden[0])})
    owner = cls()
    owner.hidden = [1]
    return lambda: owner.value, _item_of(owner.hidden, 0)[1]


@kind
def behind_getattr():
    class Options(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    options = Options(value=1)

    def put(value):
        options.value = value

    return lambda: options.value, put


@kind
def default_argument():
    def get(value=1):
        return value

    return lambda: get(), lambda value: setattr(get, "__defaults__", (value,))


@kind
def mutable_default():
    def get(*, values=[1]):  # noqa: B006
        return values[-1]

    return get, get.__kwdefaults__["values"].append


@kind
def replaced_code():
    def get():
        return 1

    codes = [eval(f"lambda: {i}").__code__ for i in range(8)]
    return lambda: get(), lambda value: setattr(get, "__code__", codes[value % 8])


@kind
def function_attribute():
    def owner():
        pass

    owner.value = 1
    return lambda: owner.value, _attribute_of(owner)[1]


@kind
def partial_keyword():
    get = functools.partial(lambda value: value, value=1)
    return lambda: get(), _item_of(get.keywords, "value")[1]


@kind
def list_item():
    return _item_of([0, 1, 2], -2)


@kind
def list_slice():
    rows = [[0], [1], [2]]
    return lambda: rows[1:][0][0], _item_of(rows[1], 0)[1]


@kind
def list_length():
    items = [0]
    return lambda: len(items), lambda value: operator.setitem(items, slice(None), [0] * value)


@kind
def emptiness():
    items = []
    return lambda: 2 if items else 1, lambda value: items.clear() if value % 2 else items.append(0)


@kind
def nested_in_c():
    rows = [[1], [0]]
    return lambda: sum(itertools.chain.from_iterable(r for r in rows)), _item_of(rows[0], 0)[1]


@kind
def through_a_view():
    table = {"a": [1]}
    return lambda: max(table.values())[0] + any(table.values()), (
        lambda value: table["a"].insert(0, value)
    )


@kind
def kept_view():
    table = {"a": 1}
    values = table.values()
    return lambda: sum(values), _item_of(table, "a")[1]


@kind
def mapped_method():
    table = {"a": 1}
    get = table.get
    return lambda: sum(map(get, "a")), _item_of(table, "a")[1]


@kind
def unpacked():
    options = {"value": 1}
    return lambda: (lambda value: value)(**options), _item_of(options, "value")[1]


@kind
def formatted():
    items = [1]
    return lambda: int(f"{items}"[1:-1]), _item_of(items, 0)[1]


@kind
def compared():
    items = [[1]]
    return lambda: 1 + (items == [[1]]), _item_of(items[0], 0)[1]


@kind
def matched():
    owner = types.SimpleNamespace(value=[1])

    def get():
        match owner:
            case types.SimpleNamespace(value=[value]):
                return value

    return get, _item_of(owner.value, 0)[1]


@kind
def member():
    members = set()
    return lambda: 1 + (3 in members), lambda value: members.symmetric_difference_update(
        {value % 4}
    )


@kind
def queue():
    last = collections.deque([1], maxlen=2)
    return lambda: sum(last), last.append


@kind
def order():
    table = collections.OrderedDict.fromkeys(range(4))
    return lambda: next(iter(table)), lambda value: table.move_to_end(value % 4, last=False)


@kind
def counter():
    return _item_of(collections.defaultdict(int), "key")


@kind
def chained():
    top = {}
    table = collections.ChainMap(top, {"key": 1})
    return lambda: table["key"], _item_of(top, "key")[1]


@kind
def environment():
    os.environ["LAZULI_TEST_VALUE"] = "1"
    return lambda: int(os.getenv("LAZULI_TEST_VALUE")), lambda value: os.environ.update(
        LAZULI_TEST_VALUE=str(value)
    )


@kind
def enumeration():
    modes = list(enum.IntEnum("Mode", "a b c"))
    holder = [modes[0]]
    return lambda: holder[0].value, lambda value: operator.setitem(holder, 0, modes[value % 3])


@kind
def array_item():
    get, put = _item_of(np.ones((3, 3), int), (1, 2))
    return lambda: int(get()), put


@kind
def array_sum():
    array = np.ones(3, int)
    return lambda: int(array.T.sum()), array.fill


@kind
def byte():
    return _item_of(bytearray(b"\1"), 0)


@kind
def cpu_tensor():
    tensor = torch.ones(4, dtype=torch.long)
    return lambda: int(tensor[1:3].sum()), lambda value: tensor.numpy().fill(value)


@kind
def cpu_tensor_as_a_list():
    tensor = torch.ones(1, dtype=torch.long)
    return lambda: tensor.tolist()[0], tensor.fill_


@kind
def tensor_attribute():
    tensor = torch.ones(1, device="lazuli")
    tensor.value = 1
    return lambda: tensor.value, _attribute_of(tensor)[1]


@kind
def tensor_shape():
    tensor = torch.ones(1, device="lazuli")
    return lambda: tensor.shape[0], lambda value: tensor.resize_(value)


@kind
def context_variable():
    variable = contextvars.ContextVar("value", default=1)
    return variable.get, variable.set


@kind
def thread_local():
    local = threading.local()
    return lambda: getattr(local, "value", 1), _attribute_of(local)[1]


@kind
def weakly_held():
    table, held = weakref.WeakValueDictionary(), [None]

    def put(value):
        held[0] = table["key"] = Plain()
        held[0].value = value

    put(1)
    return lambda: table["key"].value, put


@kind
def memoized():
    get = functools.cache(lambda: types.SimpleNamespace(value=1))
    return lambda: get().value, lambda value: setattr(get(), "value", value)


@kind
def cleared_cache():
    source = [1]
    get = functools.lru_cache(lambda: source[0])
    return get, lambda value: (operator.setitem(source, 0, value), get.cache_clear())


REPLAYED = list(KINDS)


@kind
def iterator():
    numbers = itertools.count()
    return lambda: next(numbers), lambda _: next(numbers)


@kind
def iterator_behind_a_method():
    numbers = (i for i in itertools.count())
    owner = type("Stream", (), {"__iter__": lambda _: numbers})()
    return lambda: next(itertools.islice(owner, 1)), lambda _: next(numbers)


@kind
def python_generator():
    generator = random.Random(0)
    return lambda: generator.randrange(8), generator.seed


@kind
def numpy_generator():
    generator = np.random.default_rng(0)
    return lambda: int(generator.integers(8)), lambda _: generator.random()


@kind
def file():
    text = io.StringIO("1")
    return lambda: len(text.getvalue()), lambda value: print(value, file=text)


@kind
def got_by_c():
    owner = types.SimpleNamespace(value=1)
    return functools.partial(operator.attrgetter("value"), owner), _attribute_of(owner)[1]


def _reads(get, put):
    return get()


def _counts(get, put):
    put(get() % 7 + 1)
    return 0


def _assigns(get, put):
    put(3)
    return 0


def _assigns_and_reads(get, put):
    put(4)
    return get()


def _restores(get, put):
    before = get()
    put(5)
    during = get()
    put(before % 8)
    return during


USES = [_reads] * 8 + [_counts, _assigns, _assigns_and_reads, _restores]


def run_program(seed, capture):
    """A few pieces of state, which the function uses, and the caller changes at random times."""
    rng = random.Random(seed)
    pieces = [KINDS[name]() for name in rng.sample(list(KINDS), rng.randint(1, 3))]
    uses = [(rng.choice(USES), *rng.choice(pieces)) for _ in range(rng.randint(1, 4))]
    gate, total = rng.choice(pieces)[0], torch.zeros(2, device="lazuli")
    is_gated = rng.random() < 0.3

    @capture
    def function(x):
        for use, get, put in uses:
            if not is_gated or gate() % 2:
                x = x * 0.5 + use(get, put)
        total.add_(x)
        return x

    seen = []
    for call in range(14):
        if rng.random() < 0.3:
            rng.choice(pieces)[1](rng.randint(1, 7))
        seen.append(function(torch.full((2,), float(call), device="lazuli")).tolist())
        if rng.random() < 0.3:
            seen.append([get() for get, _ in pieces])
    return seen, total.tolist()


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs(first):
    for seed in range(first, first + 100):
        assert run_program(seed, lazuli.capture) == run_program(seed, lambda f: f), seed
    assert count("captured_calls") > 300


@pytest.mark.parametrize("name", KINDS)
def test_a_change_takes_effect_and_nothing_else_captures_again(name, caplog):
    results = []
    for capture in (lambda function: function, lazuli.capture):
        get, put = KINDS[name]()
        get()
        function, x = capture(lambda x, get=get: x * get()), torch.ones((), device="lazuli")
        seen = []
        for value in (2, 3, 6):
            seen += [function(x).item() for _ in range(3)]
            put(value)
        results.append(seen)
    assert results[0] == results[1]
    assert len(set(results[0])) > 1
    if name in REPLAYED:
        assert count("captures") <= 3
        assert count("captured_calls") >= 6
    assert len(caplog.records) == (name not in REPLAYED)
    assert name in REPLAYED or "test_python_state.py:" in caplog.text


def test_the_clock_is_read_at_each_call():
    function = lazuli.capture(lambda: time.perf_counter_ns())
    assert len({function() for _ in range(5)}) == 5


def test_what_is_not_read_costs_nothing():
    trainer = types.SimpleNamespace(
        step=0, log=[], batches=iter(()), table=dict.fromkeys(range(9999), 2)
    )
    function = lazuli.capture(
        lambda x: x * trainer.table[5] if x.dim() < 9 else next(trainer.batches)
    )
    for trainer.step in range(6):
        trainer.log.append(function(torch.ones((), device="lazuli")).item())
        trainer.table[-trainer.step] = 0
    assert trainer.log == [2] * 6
    assert count("captures") == 1
    assert len(function._replays.last.guards._names) < 100


def test_printing_and_logging_do_not_count(capsys):
    @lazuli.capture
    def function(x):
        print("called with", x.shape)
        logging.getLogger("mine").warning("called with %s", x.shape)
        warnings.warn("called", stacklevel=1)
        return x + 1

    with pytest.warns(UserWarning, match="called"):
        for _ in range(2):
            function(torch.ones(1, device="lazuli"))
    assert (count("captures"), capsys.readouterr().out.count("called")) == (1, 1)


@pytest.mark.parametrize("rows", [1, 100_000])
def test_what_is_not_read_of_an_argument_soon_costs_nothing(rows):
    state = types.SimpleNamespace(step=0, scale=2, data=[0] * rows)
    function, x = lazuli.capture(lambda x, state: x * state.scale), torch.ones((), device="lazuli")
    for state.step in range(12):
        state.scale = 2 + (state.step > 8)
        assert function(x, state).item() == state.scale
    assert count("captures") == (4 if rows == 1 else 3)
    assert function(x, types.SimpleNamespace(scale=5)).item() == 5
