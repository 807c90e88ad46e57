"""Ordinary programs give eager's results when they are captured, whether or not they replay."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lazuli
from support.compare import assert_same, count

PROGRAMS = {}


def program(replays):
    """A function of a device and of `capture`. It must replay at least so often; with 0, it must
    say once why it does not."""

    def register(function):
        PROGRAMS[function.__name__] = function, replays
        return function

    return register


def net_on(device):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)


def batches(device, calls=12):
    return [torch.randn(6, 4).to(device) for _ in range(calls)]


def trained(device, capture, make_optimizer, change=lambda net, optimizer: None, inside=None):
    net = net_on(device)
    optimizer = make_optimizer(net)

    @capture
    def step(x):
        net.zero_grad()
        net(x).square().mean().backward()
        if inside is not None:
            inside(net)
        optimizer.step()

    for i, x in enumerate(batches(device)):
        if i == 5:
            change(net, optimizer)
        step(x)
    return net.state_dict()


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def adam(net):
    on_device = not net[0].weight.is_cpu
    return torch.optim.Adam(net.parameters(), 0.05, eps=1e-3, capturable=on_device)


@program(replays=0)
def a_counter_decides(device, capture):
    net, calls = net_on(device), 0
    optimizer = sgd(net)

    @capture
    def step(x):
        nonlocal calls
        net(x).square().mean().backward()
        calls += 1
        if calls % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    for x in batches(device):
        step(x)
    return net.state_dict(), calls


@program(replays=0)
def adafactor(device, capture):
    options = {"lr": 0.1, "relative_step": False, "scale_parameter": False}
    return trained(device, capture, lambda net: hf.Adafactor(net.parameters(), **options))


@program(replays=6)
def optimizer_state_is_reset(device, capture):
    return trained(device, capture, adam, lambda _, optimizer: optimizer.state.clear())


@program(replays=6)
def optimizer_state_is_loaded(device, capture):
    def rewind(_, optimizer):
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][0]["exp_avg"].zero_()
        optimizer.load_state_dict(state)

    return trained(device, capture, adam, rewind)


@program(replays=6)
def a_new_parameter_group(device, capture):
    def grow(net, optimizer):
        optimizer.add_param_group({"params": net[0].parameters()})

    return trained(device, capture, lambda net: sgd(net[2]), grow)


def _halve_gradient(weight):
    weight.grad.mul_(0.5)


LATER = {
    "a gradient hook": lambda net, _: net[2].weight.register_hook(torch.zeros_like),
    "a hook after accumulation": lambda net, _: net[0].bias.register_post_accumulate_grad_hook(
        _halve_gradient
    ),
    "a module's backward hook": lambda net, _: net[1].register_full_backward_hook(
        lambda _, inputs, __: (inputs[0] * 3,)
    ),
    "an optimizer's hook": lambda net, optimizer: optimizer.register_step_pre_hook(
        lambda *_: _halve_gradient(net[0].weight)
    ),
    "a frozen layer": lambda net, _: net[0].requires_grad_(False),
    "a parametrization": lambda net, _: nn.utils.parametrize.register_parametrization(
        net[0], "weight", nn.Tanh()
    ),
}
for _name, _change in LATER.items():
    PROGRAMS[_name] = functools.partial(trained, make_optimizer=sgd, change=_change), 5


@program(replays=2)
def a_hook_on_the_accumulator(device, capture):
    kept = []

    def hook(net, _):
        kept.append(net[0].bias.view(-1).grad_fn.next_functions[0][0])
        kept[0].register_prehook(lambda gradients: (gradients[0] * 0,))

    return trained(device, capture, sgd, hook)


@program(replays=0)
def weights_are_assigned_through_data(device, capture):
    def shrink(net):
        net[0].weight.data = net[0].weight.data * 0.9

    return trained(device, capture, sgd, inside=shrink)


@program(replays=0)
def gradients_are_assigned_through_data(device, capture):
    net = net_on(device)

    @capture
    def step(x):
        net(x).sum().backward()
        net[0].bias.grad.data = net[0].bias.grad.data * 0.5

    for x in batches(device):
        step(x)
    return net[0].bias.grad


@program(replays=0)
def the_next_batch(device, capture):
    loader = iter(torch.utils.data.DataLoader(torch.arange(12.0), batch_size=2, shuffle=True))
    step = capture(lambda: next(loader).to(device) * 2)
    return [step() for _ in range(6)]


@program(replays=7)
def stored_features_are_each_calls_own(device, capture):
    net, features, collected = net_on(device), {}, []

    def hook(module, inputs, output):
        features["last"] = module.last = output

    net[1].register_forward_hook(hook)
    run = capture(net)
    with torch.no_grad():
        for x in batches(device, 8):
            run(x)
            assert features["last"] is net[1].last
            collected.append(features.pop("last"))
    return collected


@program(replays=0)
def a_list_is_appended_to_and_cleared(device, capture):
    losses, epochs = [], []
    step = capture(lambda x: losses.append(x.sum()))
    for _ in range(3):
        for x in batches(device, 4):
            step(x)
        epochs.append(torch.stack(losses))
        losses.clear()
    return epochs


@program(replays=0)
def a_gradient_passes_an_in_place_write(device, capture):
    relu, inputs = capture(nn.ReLU(inplace=True)), batches(device, 4)
    for x in inputs:
        relu(x.requires_grad_() * 3).sum().backward()
    return [x.grad for x in inputs]


@program(replays=0)
def a_pool_does_the_work(device, capture):
    with ThreadPoolExecutor(2) as pool:
        run = capture(lambda x: sum(pool.map(lambda k, y=x + 1: y * k, (1, 2))))
        return [run(x) for x in batches(device, 4)]


@program(replays=0)
def an_argument_gets_other_memory(device, capture):
    @capture
    def project(x):
        x.data = x.data.clamp(-1, 1)

    inputs = batches(device, 4)
    for x in inputs:
        project(x)
    return inputs


@program(replays=0)
def an_argument_gets_an_attribute(device, capture):
    mark, inputs = capture(lambda x: setattr(x, "seen", x + 1)), batches(device, 4)
    for x in inputs:
        mark(x)
    return [x.seen for x in inputs]


@program(replays=4)
def arguments_are_keys(device, capture):
    first, second = batches(device, 2)
    scales = {first: 2.0, second: 3.0}
    run = capture(lambda x: x * scales[x] + (1 if x is first else 0))
    return [run(x) for x in [first, second] * 3]


@program(replays=2)
def an_argument_turns_out_to_be_a_known_tensor(device, capture):
    known, *others = batches(device, 4)
    run = capture(lambda x: x * (2 if x is known else 3))
    return [run(x) for x in [*others, known]]


@program(replays=2)
def an_absolute_offset(device, capture):
    data = torch.randn(12).to(device)
    run = capture(lambda x: x.as_strided((2,), (1,), 1) + x)
    return [run(data[i : i + 2]) for i in (0, 4, 0, 4)]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor
    notes: object = None


@program(replays=3)
def nests_of_every_kind(device, capture):
    shared, results = [1], []

    @capture
    def run(batch, names):
        y = batch.value * len(names)
        notes = collections.deque([y], maxlen=2), {3}, np.arange(2), torch.ones(1), shared
        return Slotted(y + 1, notes)

    for x in batches(device, 4):
        out = run(Slotted(x), {"a", "b"})
        queue, members, array, ones, given = out.notes
        assert given is shared
        results.append((out.value, queue.pop(), queue.maxlen, members.pop(), array.tolist(), ones))
        array += 1
        ones.add_(1)
    return results


@program(replays=0)
def a_closure_is_returned(device, capture):
    run = capture(lambda x: functools.partial(lambda y: y + 1, x * 2))
    return [later() for later in [run(x) for x in batches(device, 4)]]


@program(replays=8)
def a_method_of_a_trainer(device, capture):
    class Trainer:
        def __init__(self):
            self.net, self.steps, self.beta, self.lock = net_on(device), 0, 0.0, threading.Lock()

        def penalty(self, y):
            return y * self.beta

        @capture
        @torch.no_grad()
        def step(self, x):
            self.last = self.penalty(self.net(x)) + 1

    trainer, results = Trainer(), []
    for trainer.steps, x in enumerate(batches(device)):
        trainer.beta = float(trainer.steps // 4)
        trainer.step(x)
        results.append(trainer.last)
    return results


@program(replays=3)
def a_custom_function_reads_the_cpu(device, capture):
    table = torch.ones(4)

    class Scaled(torch.autograd.Function):
        factor = 1.0

        @staticmethod
        def forward(ctx, x):
            return x * table.to(device)

        @staticmethod
        def backward(ctx, gradient):
            scaled = gradient * Scaled.factor
            return scaled

    run, inputs = capture(lambda x: Scaled.apply(x).square().sum().backward()), batches(device, 9)
    for i, x in enumerate(inputs):
        table.fill_(1 + (i > 2))
        Scaled.factor = 1.0 + (i > 5)
        run(x.requires_grad_())
    return [x.grad for x in inputs]


@program(replays=0)
def a_mode_is_left_changed(device, capture):
    run, modes = capture(lambda x: (torch.set_grad_enabled(False), x + 1)[1]), []
    for x in batches(device, 4):
        with torch.enable_grad():
            modes.append((run(x), torch.is_grad_enabled()))
    return modes


@program(replays=0)
def a_generator_is_seeded(device, capture):
    run = capture(lambda x: (torch.default_generator.manual_seed(0), x + 1)[1])
    return [(run(x), torch.rand(1)) for x in batches(device, 4)]


@program(replays=2)
def a_mode_sees_the_operators(device, capture):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.tanh else result

    run, inputs = capture(torch.tanh), batches(device, 2)
    results = [run(x) for x in inputs]
    with Doubling():
        return results + [run(x) for x in inputs]


@program(replays=1)
def tangents_pass_through(device, capture):
    run, (x, tangent) = capture(torch.sin), batches(device, 2)
    return run(x), run(x), torch.func.jvp(run, (x,), (tangent,)), torch.func.vmap(run)(x)


@program(replays=2)
def a_recurrent_layer(device, capture):
    run = capture(nn.LSTM(4, 3).requires_grad_(False).to(device))
    return [run(x) for x in batches(device, 4)]


@program(replays=2)
def a_recurrent_layer_on_one_position(device, capture):
    run = capture(nn.GRU(4, 3).requires_grad_(False).to(device))
    return [run(x[:1]) for x in batches(device, 4)]


@program(replays=2)
def a_bound_forward(device, capture):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = hf.BertModel(hf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    run = capture(model.eval().to(device).forward)
    with torch.no_grad():
        return [run(torch.full((1, 5), i).to(device)).last_hidden_state for i in range(3)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, caplog):
    (run, replays), results = PROGRAMS[name], []
    for device, capture in (("cpu", lambda function: function), ("lazuli", lazuli.capture)):
        torch.manual_seed(0)
        results.append(run(device, capture))
    assert_same(results[1], results[0])
    assert count("captured_calls") >= replays
    said = [record.getMessage() for record in caplog.records if "captured" in record.getMessage()]
    if replays == 0:
        assert len(said) == 1
        assert "runs its Python at every call, because it " in said[0]


def test_the_reason_names_the_variable_and_the_line(caplog):
    PROGRAMS["a_counter_decides"][0]("lazuli", lazuli.capture)
    line = a_counter_decides.__code__.co_firstlineno + 9
    assert f"it changes `calls` at {__file__}:{line}, and reads it too. Do that" in caplog.text


NEVER = {
    "an argument that is no tensor keeps changing": lambda run, x, i: run(x, i),
    "too many shapes": lambda run, x, i: run(x[: 1 + i % 100], 2),
    "`scale` keeps changing": lambda run, x, i: setattr(run.__wrapped__, "scale", i) or run(x, 2),
}


@pytest.mark.parametrize("reason", NEVER)
def test_what_never_replays_says_so_and_stops_paying(reason, caplog, configure):
    configure(backend="aten")

    def function(x, by):
        return x * by * function.scale

    function.scale = 1
    run, x = lazuli.capture(function), torch.ones(100, device="lazuli")
    plain = functools.wraps(function)(lambda *args: function(*args))
    for i in range(300):
        assert_same(NEVER[reason](run, x, i), NEVER[reason](plain, x.cpu(), i))
    assert count("captures") <= 42 + count("captured_calls") / 4
    assert len(caplog.records) == 1
    assert reason in caplog.text


def test_a_function_replays_again_once_its_state_has_settled():
    options = {"rate": 0.0}
    run = lazuli.capture(lambda x: x * options["rate"])
    for i in range(60):
        options["rate"] = min(i, 20) / 4
        assert run(torch.ones((), device="lazuli")).item() == options["rate"]
    assert count("captured_calls") >= 28


def test_an_audit_finds_what_the_observer_was_told_to_overlook():
    scale, total = [1], torch.zeros((), device="lazuli")
    logger = logging.Logger("changing")
    logger.addFilter(lambda record: record.args[0].update(scale=scale[0]))

    @lazuli.capture
    def function():
        found = {"scale": 0}
        logger.warning("", found, None)
        return total.add_(found["scale"]) * 1

    assert [function().item() for _ in range(8)] == list(range(1, 9))
    scale[0] = 100
    with pytest.raises(RuntimeError, match="earlier replays may have been wrong"):
        function()
    assert (function().item(), count("audits"), count("captures")) == (208, 3, 1)


def test_a_capture_keeps_no_weight_alive():
    net = net_on("lazuli")
    run, weight = lazuli.capture(net), weakref.ref(net[0].weight)
    for x in batches("lazuli", 2):
        run(x)
    net[0] = nn.Linear(4, 8).to("lazuli")
    gc.collect()
    assert weight() is None
    assert_same(run(x), net(x).cpu())


def test_only_what_is_read_of_the_cpu_is_checked(caplog):
    table, array = torch.ones(4 << 20), np.ones(4 << 20, np.float32)
    part = lazuli.capture(lambda x: x + table[:4].to("lazuli") + float(array[2:4].sum()))
    whole = lazuli.capture(lambda x: x + table.sum())
    x = torch.zeros(4, device="lazuli")
    for i in range(4):
        table[-1] = array[-1] = i
        assert part(x).tolist() == [3] * 4
    assert count("captures") == 1
    for i in range(3):
        table[-1] = i
        assert_same(whole(x), table.sum().expand(4))
    assert "it reads a large CPU tensor" in caplog.text


def test_an_earlier_tracer_is_put_back():
    def tracer(*_):
        return None

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        lazuli.capture(F.relu)(torch.ones(2, device="lazuli"))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
