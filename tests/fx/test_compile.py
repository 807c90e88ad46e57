"""The torch.compile backend."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazuli
from _lazuli import _C
from _lazuli.bench.workloads import resnet18_config, with_running_stats
from support.compare import (
    assert_same,
    assuming_cache,
    check_compiled,
    check_on_device,
    compile_with_lazuli,
    count,
    run_python,
)


def test_the_entry_point_registers_no_device():
    source = """
        import sys, torch
        print(torch.compile(lambda x: x + 1, backend="lazuli")(torch.ones(1)).item())
        print("lazuli" in sys.modules, torch._C._get_privateuse1_backend_name())
    """
    assert run_python(source).split() == ["2.0", "False", "privateuseone"]


def test_mutated_inputs_aliased_outputs_and_graph_breaks():
    def work(x, y):
        x.mul_(2)
        total = x + y
        torch._dynamo.graph_break()
        y[:, 1].copy_(total[:, 0])
        return total, total.t()[1:], x[1], y

    def program(compile):
        x, y = torch.randn(5, 4)[1:], torch.randn(4, 4).t()
        results = compile(work)(x, y)
        results[1].zero_()
        results[2].fill_(3)
        return results, x, [result.stride() for result in results]

    check_compiled(program)


def test_mutated_inputs_that_share_a_storage():
    def work(a, b):
        a.add_(1)
        return a.sum() + b.mul_(2)

    def program(compile):
        overlapping, interleaved = torch.randn(8), torch.randn(4, 2)
        results = compile(work)(overlapping[:5], overlapping[3:]), compile(work)(*interleaved.t())
        return results, overlapping, interleaved

    check_compiled(program)


def test_control_flow_and_data_dependent_shapes():
    def work(x):
        x = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t * 2, (x + 1,))
        steps, x = torch.while_loop(
            lambda i, t: t.abs().max() < 50, lambda i, t: (i + 1, t * 2 + 1), (x.new_zeros(()), x)
        )
        return steps, x[x > 20].sum() + x.nonzero().size(0)

    def program(compile):
        run = compile(work, fullgraph=True)
        return [run(torch.randn(6) + shift) for shift in (3, -5, -100)]

    check_compiled(program)


def test_an_exported_program():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6)).eval(), torch.randn(3, 4)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    check_compiled(lambda compile: [compile(exported.module())(torch.randn(n, 4)) for n in (3, 9)])


@pytest.mark.parametrize("foreach", [False, True])
def test_training_with_dropout_checkpoints_autocast_and_a_compiled_optimizer(foreach):
    def program(compile):
        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.25), nn.SiLU(), nn.Linear(16, 3))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=foreach)

        def loss_of(x):
            with torch.autocast("cpu", enabled=foreach):
                return (
                    checkpoint(model[2:], model[:2](x), use_reentrant=False).float().square().mean()
                )

        losses, step = [], compile(optimizer.step)
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(compile(loss_of)(torch.randn(32, 8)))
            losses[-1].backward()
            step()
        return losses

    check_compiled(program, 1e-2 if foreach else 1e-4)


@torch.no_grad()
def test_the_fused_transformer_layer_is_traced_through():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 4, 8)
    padding = torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool()
    check_compiled(lambda compile: (compile(layer)(x), compile(layer)(x, None, padding)))


def test_symbolic_sizes_as_values_offsets_and_results():
    def work(x, start, factor):
        scaled = x[:, start:] * factor + x.size(0)
        return scaled, x.size(1) * 2, x.as_strided((2, 2), (1, 1), 1), x.sum() / x.size(0) ** 0.5

    def program(compile):
        run = compile(work, dynamic=True)
        return [run(torch.randn(n + 1, n)[1:], n // 2, n / 4) for n in (4, 6, 9)]

    check_compiled(program)


def test_training_on_device_tensors_with_changing_sizes():
    def program(device):
        compile = compile_with_lazuli if device == "lazuli" else lambda function: function
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.LayerNorm(8)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        loss_of = compile(
            lambda x: F.scaled_dot_product_attention(*[model(x)[None, None]] * 3).sin().sum()
        )
        step, losses = compile(optimizer.step), []
        for size in (3, 5, 7):
            optimizer.zero_grad()
            losses.append(loss_of(torch.randn(size, 4).to(device) + 1))
            losses[-1].backward()
            step()
        return losses, model.state_dict()

    check_on_device(program)


def test_an_integer_zero_divisor_raises():
    run = compile_with_lazuli(lambda x, k: x // k, dynamic=True)
    assert run(torch.tensor([7, -7]), 2).tolist() == [3, -4]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(torch.tensor([7, -7]), 0)


@pytest.mark.falls_back
def test_fallbacks_are_counted_at_every_call():
    def program(compile):
        run = compile(lambda x: torch.fft.rfft(x.digamma()).abs() + 1)
        return [run(torch.rand(8) + 1) for _ in range(3)]

    check_compiled(program)
    assert lazuli.metrics.fallbacks() == {"aten::digamma": 3, "aten::abs": 3}
    assert lazuli.metrics.library_calls() == {"aten::_fft_r2c": 3}


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'freezing'"):
        compile_with_lazuli(lambda x: x + 1, options={"freezing": True})(torch.ones(1))


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.add_(1),
    "through numpy": lambda w: np.negative(w.detach().numpy(), out=w.detach().numpy()),
    "new data": lambda w: setattr(w, "data", w + 1),
    "before a lazy clone": lambda w: (w.data.add_(1), w._lazy_clone()),
    "by compiled code": compile_with_lazuli(lambda w: w.add_(1)),
}


@torch.no_grad()
@pytest.mark.parametrize("write", WRITES)
def test_functions_that_share_a_weight_both_see_a_write(write):
    layer, x = nn.Linear(200, 300), torch.randn(20, 200)
    functions = [lambda t: layer(t).relu(), lambda t: layer(t) + 1]
    compiled = [compile_with_lazuli(function) for function in functions]
    for _ in range(3):
        for run, function in list(zip(compiled, functions, strict=True)) * 3:
            assert_same(run(x), function(x))
        assert (count("weights_packed") > 0) == _C.HAS_WRITE_HOOKS
        WRITES[write](layer.weight)


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_weights_that_cannot_be_watched_are_kept_only_under_freeze(freeze):
    array, layer, x = np.ones((300, 200), np.float32), nn.Linear(200, 300), torch.randn(20, 200)
    layer.weight.data = torch.from_numpy(array)
    run = compile_with_lazuli(layer, options={"freeze": freeze})
    for _ in range(3):
        assert_same(run(x), layer(x))
        array += 0 if freeze else 1
    assert count("weights_packed") == int(freeze)


RESIDUALS = {
    "left": (lambda a, b, c, x: c((a(x) + b(x)).relu()), True),
    "right": (lambda a, b, c, x: c((lambda skip: skip + b(x))(a(x)).relu()), True),
    "an input": (lambda a, b, c, x: c((a(x) + x).relu()), False),
    "a view": (lambda a, b, c, x: (lambda s: c(b(x) + s.transpose(2, 3)) + s)(a(x)), None),
    "broadcast": (lambda a, b, c, x: c(a(x).mean((2, 3), True) + b(x)), False),
    "read later": (lambda a, b, c, x: (lambda s: (c((b(x) + s).relu()), s))(a(x)), False),
}


@torch.no_grad()
@pytest.mark.parametrize("addend", RESIDUALS)
def test_a_residual_is_overwritten_only_when_nothing_needs_it(addend):
    network, in_place = RESIDUALS[addend]
    _C.clear_trace_cache()

    def program(compile):
        layers, x = [nn.Conv2d(16, 16, 1) for _ in range(3)], torch.randn(2, 16, 9, 9)
        return compile(network)(*layers, x), x

    check_compiled(program)
    if in_place is not None:
        assert count("fused_inplace") == int(in_place)


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.long
def test_resnet50_fuses_its_residuals_in_place(dtype, dynamic):
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10))
    for stage in model.resnet.encoder.stages:
        for block in stage.layers:  # As in a trained network; otherwise rounding errors explode.
            block.layer[-1].normalization.weight.fill_(0.1)
    model = with_running_stats(model).eval().to(dtype)
    run = compile_with_lazuli(model, dynamic=dynamic)
    # Without bf16 products, the last sum of three stages is stored only in fp32, for the next
    # convolutions, and so does not fit where its addend was.
    widens = dtype == torch.bfloat16 and "+avx512bf16" not in _C.host_processor()[1]
    for batch in (2, 3) if dynamic else (2,):
        lazuli.metrics.reset()
        x = torch.randn(batch, 3, 224, 224).to(dtype)
        # With a smaller cache, a stage may run in bands, whose sums are smaller than their addends.
        with assuming_cache(2 << 20):
            logits = run(x).logits
        assert_same(logits, model(x).logits, 1e-3 if dtype == torch.float32 else 3e-2)
        assert count("fused_inplace") == (13 if widens else 16)


@pytest.mark.parametrize("device", ["cpu", "lazuli"])
@pytest.mark.parametrize("task", ["inference", "accumulation", "optimizer"])
def test_resnet18_compiles_and_executes_as_often_as_expected(task, device):
    start = hf.ResNetForImageClassification(resnet18_config()).train(task != "inference")
    x, labels = torch.randn(4, 3, 64, 64), torch.tensor([1, 2, 3, 4])

    def run(device, compile):
        model = copy.deepcopy(start).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
        loss_of = compile(lambda x, labels: F.cross_entropy(model(x).logits, labels))
        _C.clear_trace_cache()
        lazuli.metrics.reset()
        losses, counts = [], []
        for _ in range(4):
            with torch.set_grad_enabled(task != "inference"):
                losses.append(loss_of(x.to(device), labels.to(device)))
            if task != "inference":
                losses[-1].backward()
            if task == "optimizer":
                optimizer.step()
                optimizer.zero_grad()
            lazuli.sync()
            counts.append((count("traces_compiled"), count("executions")))
        return losses, counts

    wanted, _ = run("cpu", lambda function: function)
    losses, counts = run(device, compile_with_lazuli)
    assert_same(losses, wanted, 1e-3)
    # On the device, backward's first gradient, accumulation and the optimizer are steps too.
    assert (
        counts
        == {
            ("inference", "cpu"): [(1, 1), (1, 2), (1, 3), (1, 4)],
            ("inference", "lazuli"): [(1, 1), (1, 2), (1, 3), (1, 4)],
            ("accumulation", "cpu"): [(2, 2), (2, 4), (2, 6), (2, 8)],
            ("accumulation", "lazuli"): [(3, 3), (4, 7), (4, 11), (4, 15)],
            ("optimizer", "cpu"): [(2, 2), (2, 4), (2, 6), (2, 8)],
            ("optimizer", "lazuli"): [(4, 4), (5, 8), (5, 12), (5, 16)],
        }[task, device]
    )
