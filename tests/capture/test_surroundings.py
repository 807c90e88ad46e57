"""A replay leaves autograd, and the objects around the call, as the Python would."""

import functools
import logging
import typing
import warnings

import pytest
import torch
from torch import nn
from typing_extensions import deprecated

import lazuli
from support.compare import assert_same, count


def batches(device):
    return [torch.randn(6, 4).to(device) for _ in range(6)]


def batch_norm_runs_again_before_backward(device, capture):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh()).to(device)
    teacher = capture(torch.no_grad()(lambda x: net(x)))
    for x in batches(device):
        (net(x) - teacher(x.flip(1))).square().mean().backward()
    return net[0].weight.grad, net.state_dict()


def data_is_written_before_backward(device, capture):
    weight, inputs = torch.ones(4, device=device, requires_grad=True), batches(device)

    @capture
    def clamp(x):
        x.data.clamp_(-1, 1)
        weight.data.mul_(0.5)

    for x in inputs:
        loss = (x * weight).sum()
        clamp(x)
        loss.backward()
    return weight.grad, inputs


def an_attribute_is_set_on_the_captured_module(device, capture):
    layer, results = capture(nn.LeakyReLU()), []
    for i, x in enumerate(batches(device)):
        layer.negative_slope = float(i // 3)
        results.append(layer(x))
    del layer.negative_slope
    return results, hasattr(layer, "negative_slope")


def setattr_reads_the_old_value(device, capture):
    class Remembering:
        def __setattr__(self, name, value):
            vars(self)["old"] = vars(self).get(name)
            vars(self)[name] = value

    state, results = Remembering(), []
    run = capture(lambda x: setattr(state, "value", 1) or x * state.old)
    for x in batches(device):
        state.value = 1
        results.append(run(x))
    state.value = 2
    return results, run(x)


def a_log_is_turned_on(device, capture):
    logger, results = logging.getLogger("turned on"), []
    run = capture(lambda x: x * 2 if logger.isEnabledFor(logging.DEBUG) else x + 1)
    for i, x in enumerate(batches(device)):
        logger.setLevel(logging.INFO if i < 3 else logging.DEBUG)
        results.append(run(x))
    return results


def one_captured_method_calls_another(device, capture):
    class Steps:
        @capture
        def inner(self, x):
            return x * 2

        @capture
        def outer(self, x):
            return self.inner(x) + 1

    return list(map(Steps().outer, batches(device)))


def _scaled_through(wrap, device, capture):
    scale, results = [1], []
    scaled = wrap(lambda x: x * scale[0])
    run = capture(lambda x: scaled(x))
    with warnings.catch_warnings(action="ignore"):
        for i, x in enumerate(batches(device)):
            scale[0] = 1 + i // 3
            results.append(run(x))
    return results


def _generic(function):
    class Box(typing.Generic[typing.TypeVar("T")]):
        def __init__(self, x):
            self.value = function(x)

    return lambda x, cls=Box[int]: cls(x).value


@pytest.mark.parametrize(
    "program",
    [
        batch_norm_runs_again_before_backward,
        data_is_written_before_backward,
        an_attribute_is_set_on_the_captured_module,
        setattr_reads_the_old_value,
        a_log_is_turned_on,
        one_captured_method_calls_another,
        pytest.param(functools.partial(_scaled_through, deprecated("old")), id="deprecated"),
        pytest.param(functools.partial(_scaled_through, _generic), id="generic"),
    ],
)
def test_program(program, caplog):
    torch.manual_seed(0)
    expected = program("cpu", lambda function: function)
    torch.manual_seed(0)
    assert_same(program("lazuli", lazuli.capture), expected)
    assert count("captured_calls") >= 4
    assert not caplog.records


def test_a_view_that_is_read_after_a_write_hides_it_from_no_backward_pass():
    flat = torch.ones(4, device="lazuli")
    parts, weight = [flat[:2]], torch.ones(2, device="lazuli", requires_grad=True)
    run = lazuli.capture(lambda: flat.add_(1)[2:] + parts[0])
    run()
    loss = (weight * parts[0]).sum()
    run()
    assert count("captured_calls") == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cpu_tensor_is_put_into_an_argument(caplog):
    @lazuli.capture
    def run(batch):
        batch["rows"] = torch.tensor(6)
        return batch["x"] * 2

    for x in batches("lazuli"):
        batch = {"x": x}
        assert_same((run(batch), batch["rows"]), (x.cpu() * 2, torch.tensor(6)))
    assert "it changes the Python objects that it is given" in caplog.text
