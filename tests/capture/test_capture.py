"""A captured function gives what eager gives, call after call, and runs its Python once."""

import collections
import copy
import dataclasses
import itertools
import pickle
import random
import threading
import types

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lazuli
from support.compare import assert_same, count


def check_captured(program, captures=None):
    """Runs `program(device, capture)` in eager and on the device, from the same seed."""
    results = []
    for device, capture in (("cpu", lambda function: function), ("lazuli", lazuli.capture)):
        torch.manual_seed(0)
        results.append(program(device, capture))
    assert_same(results[1], results[0])
    assert count("replays") == 0
    if captures is not None:
        assert count("captures") == captures
        assert count("captured_calls") > 0


def batches(device, calls=5, shape=(4, 8)):
    return [torch.randn(shape).to(device) for _ in range(calls)]


def network(device):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize("backend", ["cpu", "xla", "interpreter"])
def test_the_python_runs_once_and_the_results_are_the_callers(backend, configure):
    configure(backend=backend)

    def program(device, capture):
        model, total = network(device).eval(), torch.zeros(3, device=device)

        @capture
        @torch.no_grad()
        def function(x):
            y = model(x) + torch.rand(3, device=device)
            total.add_(y.sum(0))
            return y

        return [function(x) for x in batches(device)], total, torch.rand(2)

    check_captured(program, captures=1)
    assert (count("captured_calls"), count("audits")) == (4, 2)


def test_a_replay_records_and_compiles_nothing():
    function, inputs = lazuli.capture(network("lazuli").eval()), batches("lazuli")
    function(inputs[0])
    lazuli.metrics.reset()
    for x in inputs:
        function(x)
    assert count("operators_recorded") == count("traces_compiled") == 0
    assert count("executions") == 5


def test_each_signature_is_captured_once():
    def program(device, capture):
        function = capture(lambda x, by=1, *, how="sum": getattr(x * by, how)(0))
        return [
            (function(x), function(x, 2), function(x, 2.0), function(x, how="amax"))
            for x in batches(device, 2) + batches(device, 2, (3, 8))
        ] + [function(x.t().contiguous().t()) for x in batches(device, 2)]

    check_captured(program, captures=9)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    name: str


def test_nests_keep_their_types_and_their_aliases():
    @lazuli.capture
    def function(inputs, record):
        y = inputs["a"][0] + inputs["b"].second * record.value
        return {"pair": Pair(y, y[1:]), "max": y.max(0), "own": Record(y, "y"), "given": record}

    for x in batches("lazuli", 3):
        record = Record(x + 1, "x")
        got = function({"a": [x], "b": Pair(None, x * 2)}, record)
        wanted = x.cpu() + x.cpu() * 2 * (x.cpu() + 1)
        assert_same((got["pair"].first, got["max"].values), (wanted, wanted.max(0).values))
        assert got["own"].value is got["pair"].first
        assert got["given"] is record
        got["pair"].second.zero_()
        assert not got["pair"].first[1:].any()
    assert count("captures") == 1


def test_transformers_outputs_and_masks():
    config = hf.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
    )

    def program(device, capture):
        model, results = capture(hf.LlamaForCausalLM(config).eval().to(device)), []
        for padding in (0, 2, 1):
            mask = torch.ones(2, 6, dtype=torch.long)
            mask[0, 6 - padding :] = 0
            with torch.no_grad():
                out = model(torch.randint(64, (2, 6)).to(device), attention_mask=mask.to(device))
            assert isinstance(out, hf.modeling_outputs.CausalLMOutputWithPast)
            assert out.logits is out[0]
            results.append((out.logits, out[1].layers[1].keys))
        return results

    check_captured(program, captures=1)


def test_slices_of_one_tensor_are_one_signature():
    def program(device, capture):
        data = torch.randn(12, 8).to(device)
        function = capture(lambda x, y: (x.mul_(2) + y, x[1]))
        return [function(data[i : i + 2], data[i + 2]) for i in (0, 3, 9, 5)], data

    check_captured(program, captures=1)


def test_arguments_that_share_memory():
    def program(device, capture):
        state, results = torch.ones(4, device=device), []
        function = capture(lambda x, y: (x.add_(1) * y + state).clone())
        a, b = batches(device, 2, (4,))
        for pair in [(a, b), (a, a), (state, b), (b, a), (b, state), (state, state), (a, b)]:
            results.append(function(*pair))
        return results, a, b, state

    check_captured(program)


def test_a_first_argument_that_the_function_also_reads_is_not_taken_for_the_argument():
    def program(device, capture):
        inputs = batches(device)
        first = inputs[0]
        function = capture(lambda x: x - first)
        nested = capture(lambda pair: pair[0] - first)
        return [(function(x), nested([x])) for x in inputs]

    check_captured(program, captures=4)


def test_an_argument_that_is_also_a_packed_weight():
    def program(device, capture):
        weight, other = batches(device, 2, (384, 384))
        function = capture(lambda x, y: F.linear(x, weight) + y[:32])
        inputs = batches(device, 5, (32, 384))
        return [function(x, weight if call else other) for call, x in enumerate(inputs)], weight

    check_captured(program, captures=1)


def test_constants_start_anew():
    def program(device, capture):
        function = capture(lambda x: torch.tensor([1.0, 2.0], device=device).add_(x))
        return [function(x) for x in batches(device, 3, (2,))]

    check_captured(program, captures=1)


def test_cpu_tensors_are_taken_as_they_are():
    def program(device, capture):
        scale, table, results = torch.tensor(2.0), torch.ones(8), []
        function = capture(lambda x: x * scale + (table * 3).to(device))
        for call, x in enumerate(batches(device, 6)):
            results.append(function(x))
            scale += call == 1
            table += call == 3
        return results

    check_captured(program, captures=3)


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "several": lambda x: torch.randn_like(x) * torch.randint(9, (8,), device=x.device),
    "multinomial": lambda x: torch.multinomial(x.softmax(1), 2),
    "unused": lambda x: (torch.rand_like(x), x.clone().normal_())[1],
    "permutation": lambda x: x[torch.randperm(4, device=x.device)],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_eagers_stream(name):
    def program(device, capture):
        function = capture(DRAWS[name])
        return [(function(x), torch.rand(1), torch.rand(1, device=device)) for x in batches(device)]

    check_captured(program, captures=1)


def _swap_data(model):
    model.spare = [model[0].weight.data]
    model[0].weight.data = torch.randn(16, 8).to(model[0].weight.device)


def _assign(model):
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)


CHANGES = {
    "a write": lambda model: model[0].weight.data.mul_(2),
    "train()": lambda model: model.train(),
    "train() of a part": lambda model: model[3].train(),
    "a parameter": lambda model: setattr(model[4], "bias", nn.Parameter(model[4].bias + 1)),
    "no parameter": lambda model: setattr(model[4], "bias", None),
    "data": _swap_data,
    "a state dict": _assign,
    "a module": lambda model: model.__setitem__(2, nn.Tanh()),
    "one more module": lambda model: model.append(nn.Tanh()),
    "an attribute": lambda model: setattr(model[1], "eps", 0.5),
    "a hook": lambda model: model[2].register_forward_hook(lambda _, __, y: y + 1),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("hidden", [False, True])
def test_a_changed_model(name, hidden):
    def program(device, capture):
        model = network(device).eval()
        old, queue = list(model.parameters()), collections.deque([model])
        function = capture((lambda x: queue[0](x)) if hidden else model)
        with torch.no_grad():
            results = [function(x) for x in batches(device, 2)]
            CHANGES[name](model)
            return results + [function(x) for x in batches(device, 3)], old

    check_captured(program, captures=1 if name == "a write" else 2)


def test_modes_are_captured_apart_and_kept():
    def program(device, capture):
        model = network(device)
        function, results = capture(model), []
        for x in batches(device, 3):
            for training in (True, False):
                model.train(training)
                results.append(function(x))
                assert results[-1].requires_grad
                with torch.inference_mode():
                    results.append(function(x))
            with torch.autocast(device, torch.bfloat16), torch.no_grad():
                assert function(x).dtype == torch.bfloat16
        return results, model.state_dict()

    check_captured(program, captures=5)


def test_a_variable_that_is_bound_anew():
    def program(device, capture):
        weights, scale, results = batches(device, 2), 1.0, []
        weight = weights[0]
        function = capture(lambda x: x * weight * scale)
        for call, x in enumerate(batches(device, 6)):
            weight, scale = weights[call > 1], 1.0 + (call > 3)
            results.append(function(x))
        return results

    check_captured(program, captures=3)


def test_a_global_named_like_a_method_is_not_watched():
    def program(device, capture):
        variables = {}
        function = capture(types.FunctionType((lambda x: x.t() * 2).__code__, variables))
        return [function(x) for variables["t"], x in enumerate(batches(device))]

    check_captured(program, captures=1)


def test_options_that_the_function_names():
    def program(device, capture):
        options, table = types.SimpleNamespace(scale=1.0, step=0), {"shift": 0}
        function, results = capture(lambda x: x * options.scale + table["shift"]), []
        for call, x in enumerate(batches(device, 6)):
            options.step, options.scale, table["shift"] = call, 1.0 + (call > 1), int(call > 3)
            results.append(function(x))
        return results

    check_captured(program, captures=3)


def test_draws_in_python_are_not_frozen(caplog):
    def program(device, capture):
        random.seed(0)
        function = capture(lambda x: x * random.random())
        return [function(x) for x in batches(device, 6)]

    check_captured(program)
    assert "because it uses _random.Random.random at" in caplog.text


@pytest.mark.parametrize("setting", ["dropout", "draws"])
def test_counter_draws_are_the_devices(setting, configure):
    configure(**{setting: "counter"})
    results = []
    for capture in (lambda function: function, lazuli.capture):
        torch.manual_seed(0)
        function = capture(lambda x: F.dropout(x) + torch.randn_like(x))
        results.append([function(x).cpu() for x in batches("lazuli", 3)])
    assert_same(*results)
    assert count("captured_calls") == 2


OPTIMIZERS = {
    "sgd": lambda weights, _: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "adamw": lambda weights, on: torch.optim.AdamW(weights, 0.01, eps=1e-3, capturable=on),
    "fused": lambda weights, on: torch.optim.Adam(
        weights, 0.01, eps=1e-3, fused=True, capturable=on
    ),
}


@pytest.mark.parametrize(
    ("name", "clears", "backend"),
    [
        *itertools.product(OPTIMIZERS, ["first", "last", "in place"], ["cpu"]),
        ("adamw", "first", "xla"),
    ],
)
def test_a_training_step(name, clears, backend, configure):
    configure(backend=backend)

    def program(device, capture):
        model = network(device)
        model[0].bias = None  # Its gradient is only rounding noise.
        optimizer = OPTIMIZERS[name](model.parameters(), device == "lazuli")

        @capture
        def step(x, y):
            if clears != "last":
                optimizer.zero_grad(set_to_none=clears == "first")
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if clears == "last":
                optimizer.zero_grad()
            return loss

        losses = [step(x, torch.randint(3, (4,)).to(device)) for x in batches(device, 5)]
        optimizer.param_groups[0]["lr"] /= 2
        losses += [step(x, torch.randint(3, (4,)).to(device)) for x in batches(device, 2)]
        return losses, model.state_dict(), [weight.grad for weight in model.parameters()]

    check_captured(program, captures=3)


@pytest.mark.parametrize("hidden", [False, True])
def test_gradients_accumulate_for_an_optimizer_outside(hidden):
    def program(device, capture):
        queue = collections.deque([nn.Linear(8, 2).to(device)])
        model = queue[0]
        optimizer, gradients = torch.optim.SGD(model.parameters(), 0.1), []
        step = capture(lambda x: model(x).square().mean().backward())
        if hidden:
            step = capture(lambda x: queue[0](x).square().mean().backward())
        for call, x in enumerate(batches(device, 9)):
            step(x.requires_grad_())
            gradients.append((x.grad, model.weight.grad.clone()))
            if call % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return gradients, model.state_dict()

    check_captured(program, captures=2)


class Keeper(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.state, self.log, self.table = torch.zeros(4, 8, device=device), [], None

    def made_once(self, x):
        if self.table is None:
            self.table = torch.ones_like(x)
        return self.table.add_(x) * 2

    def last(self, x):
        self.state = x * 2
        return self.state

    def rebound(self, x):
        self.state = self.state + x
        return self.state

    def delayed(self, x):
        y, self.state = x + self.state, x
        return y

    def logged(self, x):
        self.log.append(x * 2)
        return x + 1


@pytest.mark.parametrize("name", ["made_once", "last", "rebound", "delayed", "logged"])
def test_what_the_python_keeps(name, caplog):
    def program(device, capture):
        keeper = Keeper(device)
        function, inputs, results = capture(getattr(keeper, name)), batches(device, 8), []
        for x in inputs:
            results.append(function(x))
            results[-1] = results[-1] if name == "rebound" else results[-1].clone()
        return results, keeper.state, keeper.log

    replays = name in ("made_once", "last")
    check_captured(program, captures={"made_once": 2, "last": 1}.get(name))
    assert len(caplog.records) == (not replays)
    assert replays or "runs its Python at every call, because it" in caplog.text


def test_a_scheduler_inside_is_not_left_behind(caplog):
    def program(device, capture):
        model = nn.Linear(8, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)

        @capture
        def step(x):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        for x in batches(device, 7):
            step(x)
        return model.state_dict()

    check_captured(program)
    assert "runs its Python at every call" in caplog.text


forked_dropout = torch.random.fork_rng([])(F.dropout)
REFUSED = {
    "a host read": lambda x: x * x.sum().item(),
    r"a host read \(": lambda x: x if x.sum() > 0 else -x,
    "aten::nonzero has to run at once": lambda x: x.nonzero(),
    "aten::index has to run at once": lambda x: x[x > 0],
    "drawn on the CPU": lambda x: x + torch.rand(8).to(x.device),
    "a generator of its own": lambda x: x.clone().normal_(generator=torch.Generator("lazuli")),
    "the random generator was set": lambda x: F.dropout(forked_dropout(x)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_replay_would_get_wrong_raises_with_the_line(message):
    x, line = torch.randn(4, 8).to("lazuli"), REFUSED[message].__code__.co_firstlineno
    function = lazuli.capture(REFUSED[message])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"{message}.*test_capture\.py:{line}\b"):
            function(x)
    assert_same(x + 1, x.cpu() + 1)


def test_checkpoint_is_captured_unless_it_repeats_draws():
    def program(device, capture, p=0.0):
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(p), nn.Tanh()).to(device)

        @capture
        def step(x):
            y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
            return torch.autograd.grad(y.sum(), model[0].weight)

        return [step(x) for x in batches(device, 3)]

    check_captured(program, captures=1)
    with pytest.raises(RuntimeError, match="the random generator was set"):
        program("lazuli", lazuli.capture, 0.5)


def test_errors_come_as_in_eager():
    total, table = torch.zeros((), device="lazuli"), torch.arange(4.0, device="lazuli")

    @lazuli.capture
    def function(index, fails=False):
        total.add_(1)
        if fails:
            raise KeyError("mine")
        return total.add_(table[index].sum()).clone()

    assert function(torch.tensor([2], device="lazuli")).item() == 3
    with pytest.raises(IndexError, match="out of bounds"):
        function(torch.tensor([7], device="lazuli"))
    with pytest.raises(KeyError, match="mine"):
        function(torch.tensor([1], device="lazuli"), fails=True)
    assert function(torch.tensor([3], device="lazuli")).item() == 9


def test_bad_use_is_named():
    with pytest.raises(TypeError, match="a function or a module, not int"):
        lazuli.capture(3)
    with pytest.raises(TypeError, match="got one on cpu"):
        lazuli.capture(torch.neg)(torch.ones(2))
    with pytest.raises(TypeError, match="plain values, not ndarray"):
        lazuli.capture(len)(torch.ones(2).numpy())
    with pytest.raises(RuntimeError, match="cannot capture manual_seed"):
        lazuli.capture(torch.manual_seed)(0)
    function = lazuli.capture(nn.Linear(8, 2).to("lazuli"))
    for x in batches("lazuli", 2):
        with pytest.raises(RuntimeError, match="Capture the whole training step"):
            function(x).sum().backward()


def test_autograd_learns_of_a_replays_writes():
    x, weight = torch.ones(2, device="lazuli"), torch.ones(2, device="lazuli", requires_grad=True)
    function = lazuli.capture(lambda: x.add_(1))
    function()
    loss = (x * weight).sum()
    function()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_methods_nesting_and_copies():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = lazuli.capture(nn.Tanh())

        @lazuli.capture
        def forward(self, x):
            return self.inner(self.inner(x))

    model = Twice()
    for x in batches("lazuli", 3):
        assert_same(model(x), x.cpu().tanh().tanh())
    assert count("captures") == 1
    assert model.inner.training
    for other in (copy.deepcopy(model.inner), pickle.loads(pickle.dumps(model.inner))):
        assert_same(other(x), x.cpu().tanh())


def test_work_that_is_handed_to_another_thread_is_done_at_each_call():
    counter = [torch.zeros((), device="lazuli")]

    @lazuli.capture
    def function(x):
        y = x * 2
        thread = threading.Thread(target=lambda: counter[0].add_(y.sum() / y.sum()))
        thread.start()
        thread.join()
        return y

    for x in batches("lazuli", 3):
        assert_same(function(x), x.cpu() * 2)
    assert counter[0].item() == 3
