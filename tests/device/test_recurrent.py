"""A recurrent layer records one operator for a sequence, and gives eager's results."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import lazuli
from support.compare import assert_same, check_compiled, check_on_device, compile_with_lazuli, count

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def sequences_recorded():
    return lazuli.metrics.as_dict()["operators"].get("lazuli::_recurrence", 0)


def training(kind, lengths=None, dtype=torch.float32, **options):
    def program(device):
        model = KINDS[kind](11, 19, **options).to(device, dtype)
        rows = model.num_layers * (1 + model.bidirectional)
        x, *first = (
            torch.randn(size).to(device, dtype).requires_grad_()
            for size in [(5, 9, 11) if model.batch_first else (9, 5, 11)]
            + [(rows, 5, 19)] * (1 + (kind == "lstm"))
        )
        given = pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x
        y, last = model(given, tuple(first) if kind == "lstm" else first[0])
        results = [y.data if lengths else y, *(last if kind == "lstm" else [last])]
        sum((r * torch.randn(r.shape).to(device, dtype)).sum() for r in results).backward()
        leaves = [x, *first, *model.parameters()]
        return results, [r.stride() for r in results], [leaf.grad for leaf in leaves]

    return program


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False, "batch_first": True},
        {"num_layers": 2, "bidirectional": True, "dropout": 0.25},
        {"num_layers": 2, "bidirectional": True, "lengths": [4, 9, 1, 9, 6]},
    ],
    ids=["plain", "deep", "packed"],
)
def test_results_and_gradients(kind, options):
    check_on_device(training(kind, **options))
    assert sequences_recorded() == (4 if "num_layers" in options else 1)
    assert count("replays") == 0


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("backend", ["aten", "interpreter"])
def test_the_references_agree(kind, backend, configure):
    configure(backend=backend)
    check_on_device(training(kind, [4, 9, 1, 9, 6], bidirectional=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.1)])
def test_other_types(dtype, tolerance):
    check_on_device(training("gru", dtype=dtype), tolerance)
    assert sequences_recorded() == 1


@each_kind
def test_a_gradient_penalty(kind):
    def program(device):
        model = KINDS[kind](3, 4, bidirectional=True).to(device, torch.float64)
        x = torch.randn(5, 2, 3).to(device, torch.float64).requires_grad_()
        (slope,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, [parameter.grad for parameter in model.parameters()]

    check_on_device(program, 1e-10)


@pytest.mark.parametrize("kind", ["lstm", "tanh"])
@pytest.mark.parametrize("batch", [1, 20])
@torch.no_grad()
def test_inference_before_and_after_the_weights_are_packed(kind, batch):
    model, x = KINDS[kind](30, 200, bidirectional=True), torch.randn(7, batch, 30)
    moved = copy.deepcopy(model).to("lazuli")
    first, *later = [moved(x.to("lazuli"))[0].cpu() for _ in range(3)]
    assert_same(first, model(x)[0])
    assert_same(later, [first] * 2, 0)


@each_kind
def test_packed_sequences_take_memory_by_their_rows(kind):
    lengths = [300] + [3] * 100 + [40, 41, 7]

    def program(device):
        model = KINDS[kind](4, 32, bidirectional=True).to(device)
        x = torch.randn(sum(lengths), 4).split(lengths)
        packed = nn.utils.rnn.pack_sequence(x, enforce_sorted=False).to(device)
        y, last = model(packed)
        y.data.square().sum().backward()
        return y.data, last, [parameter.grad for parameter in model.parameters()]

    with lazuli.explain() as explanation:
        check_on_device(program, 1e-3)
    padded_result = max(lengths) * len(lengths) * 64 * 4
    assert explanation.peak_bytes < 1.5 * padded_result


def test_neither_the_trace_nor_its_plan_grows_with_the_sequence():
    model = nn.LSTM(8, 16).to("lazuli")
    sizes = []
    for steps in (16, 2000):
        x = torch.randn(steps, 3, 8).to("lazuli")
        model.zero_grad()
        lazuli.sync()
        with lazuli.explain() as explanation:
            model(x)[0].square().sum().backward()
            lazuli.sync()
        (trace,) = explanation.traces
        sizes.append((trace.operators, len(trace._kernels)))
        assert explanation.seconds["library_calls"] == 0
    assert sizes[0][0] == sizes[1][0] < 50 and sizes[1][1] < 30


@pytest.mark.parametrize("wrap", [lazuli.capture, compile_with_lazuli])
def test_captured_and_compiled(wrap):
    model = nn.GRU(6, 10, 2).eval()
    moved = copy.deepcopy(model).to("lazuli")
    function = wrap(lambda x: moved(x.sin())[0] * 2)
    with torch.inference_mode():
        for x in torch.randn(3, 12, 4, 6):
            assert_same(function(x.to("lazuli")), model(x.sin())[0] * 2)
    assert sequences_recorded() > 0


@pytest.mark.parametrize("learns", ["nothing", "weights", "the first layer", "the state"])
def test_a_traced_lstm_of_cpu_tensors_leaves_only_inference_to_onednn(learns):
    def program(compile):
        weights = list(nn.LSTM(6, 10, 2).requires_grad_(False).parameters())
        x, *first = torch.randn(5, 3, 6), torch.randn(2, 3, 10), torch.randn(2, 3, 10)
        chosen = {"weights": weights, "the first layer": weights[:4], "the state": first}
        leaves = [tensor.requires_grad_() for tensor in chosen.get(learns, [])]
        options = True, 2, 0.0, True, False, False
        y = compile(lambda x: torch.lstm(x.sin(), first, weights, *options)[0] * 2)(x)
        return y, torch.autograd.grad(y.sum(), leaves) if leaves else ()

    check_compiled(program)
    assert ("aten::mkldnn_rnn_layer" in lazuli.metrics.library_calls()) == (learns == "nothing")


def test_what_is_left_to_aten_still_works():
    def program(device):
        projected, plain = nn.LSTM(4, 6, proj_size=3).to(device), nn.GRU(4, 6).to(device)
        x = torch.randn(7, 2, 4).to(device)
        tangent = torch.func.jvp(lambda x: plain(x)[0], (x,), (torch.ones_like(x),))
        return projected(x), plain(x[:1]), tangent

    check_on_device(program)
    assert sequences_recorded() == 0


def test_a_weight_of_the_wrong_size_raises_eagers_error():
    x, first = torch.ones(6, 2, 4).to("lazuli"), torch.ones(1, 2, 5).to("lazuli")
    weights = [torch.ones(15, 3).to("lazuli"), torch.ones(15, 5).to("lazuli")]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.gru(x, first, weights, False, 1, 0.0, False, False, False)
