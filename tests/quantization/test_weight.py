"""A quantized layer's weight and buffers, as programs that were written for floats use them."""

import copy
import ctypes
import functools
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils
from transformers.pytorch_utils import Conv1D

import lazuli
from _lazuli.quantization.layers import QuantizedLayer
from _lazuli.quantization.words import dequantize
from support.compare import assert_same, compile_with_lazuli
from support.quantized import TOKENS, Net, assert_alike, error_of, logits, matrices, toy

both_devices = pytest.mark.parametrize("device", ["cpu", "lazuli"])
KINDS = {
    "linear": lambda: nn.Linear(12, 5),
    "conv1d": lambda: Conv1D(12, 5),
    "embedding": lambda: nn.Embedding(5, 12),
    "tied": lambda: tied(nn.Linear(12, 5), nn.Embedding(5, 12)),
}


def tied(head, table):
    head.weight, head.table = table.weight, table
    return head


def twins(plain, device="cpu", dtype="int8"):
    """A quantized model, and a float one with the same rounded weights, which are frozen."""
    model = lazuli.quantize(copy.deepcopy(plain), dtype)
    for name, parameter in plain.named_parameters():
        parameter.data = model.get_parameter(name).detach().clone()
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    return model.to(device), plain


def output(layer):
    """The inputs are such that rounding leaves them."""
    device = layer.weight.device
    if isinstance(layer, nn.Embedding):
        return layer(torch.arange(5, device=device))
    result = layer(torch.eye(5 if isinstance(layer, Conv1D) else 12, device=device))
    return [result, output(layer.table)] if hasattr(layer, "table") else result


def test_the_weight_reads_as_a_tensor_of_the_models_type():
    layer = lazuli.quantize(nn.Linear(12, 5)).bfloat16()
    wanted = dequantize(layer.quantized_weight.words, 8, 12).bfloat16()
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((5, 12), torch.bfloat16, False)
    assert torch.equal(weight.T[2:].chunk(2)[1], wanted.T[7:]) and weight is layer.weight
    assert weight.tolist() == wanted.tolist() and repr(weight) == repr(wanted)
    x = torch.ones(12, dtype=torch.bfloat16, requires_grad=True)
    (weight @ x).sum().backward()
    torch.testing.assert_close(x.grad, wanted.sum(0))
    assert isinstance(layer, QuantizedLayer)


def loaded_into_floats(weight):
    other = nn.Linear(12, 5, bias=False)
    other.load_state_dict({"weight": weight})
    return other.weight.detach()


READS = {
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "forced": lambda w: torch.tensor(w.numpy(force=True)),
    "array": lambda w: torch.tensor(np.array(w.cpu().data.T)),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w.data[1:])),
    "cast": lambda w: w.to("cpu", torch.float64).reshape(-1),
    "reshape": lambda w: w.T.reshape(-1).add_(1),
    "load": loaded_into_floats,
    "frozen": lambda w: w.requires_grad_(False) * (w.grad is None),
}


@both_devices
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reads_leave_the_layer_quantized(device, mode):
    layer, plain = twins(nn.Linear(12, 5), device)
    for name, read in READS.items():
        with mode():
            assert_same(read(layer.weight).cpu() + 0, read(plain.weight) + 0)
        assert isinstance(layer, QuantizedLayer), name


# Each gives what it has kept, to be compared after the write.
WRITES = """
layer.weight += 1
layer.weight *= 2; layer.weight *= 3
layer.weight.data += 1
layer.weight.data[1].zero_()
layer.weight[1:, 2] = 4
nn.init.constant_(layer.weight, 2)
torch.mul(ones, 3, out=layer.weight.detach())
torch._foreach_add_([layer.weight], 1)
layer.weight = nn.Parameter(ones)
layer.weight = nn.Parameter(layer.weight); layer.weight.add_(1)
kept = nn.Parameter(layer.weight.data); layer.weight = kept; kept.add_(1)
kept = layer.weight.data; layer.weight.data = kept + 1
kept = layer.weight.data; layer.weight.data = ones; layer.weight.add_(1)
kept = layer.weight.data; layer.weight.data = kept + 1; layer.weight.data.copy_(kept)
kept = layer.weight.data; layer.weight.data = ones; layer.weight.data = kept; kept.mul_(2)
kept = layer.weight.detach()[1]; layer.weight.add_(1)
kept = layer.weight.detach(); layer.weight = nn.Parameter(ones); kept.add_(1)
kept = layer.weight; layer.weight.data = ones; kept.add_(1)
kept = layer.weight; layer.weight.add_(1); layer.weight.data = ones
kept = layer.weight; layer.weight = nn.Parameter(ones); layer.weight = kept
kept = layer.weight; del layer.weight; layer.register_parameter("weight", kept)
kept = layer.weight.data; layer.double().float(); layer.weight.add_(1)
kept = layer.weight.data; layer.double(); kept.add_(1); layer.float()
kept = layer.weight.data.t_(); kept[0] = 1
kept = ones.clone(); kept.data = layer.weight.data; kept.add_(1)
kept = ones.clone(); kept.data = layer.weight; kept.add_(1)
kept = ones.clone().set_(layer.weight); kept.add_(1)
layer.weight.set_(ones)
kept = nn.Module(); kept.weight = layer.weight; kept = kept.weight.add_(1)
kept = layer.weight.untyped_storage(); kept = ones.set_(kept, 0, (3,)).add_(1)
kept = copy.deepcopy(layer); kept.weight.add_(1); kept = kept.weight
prune.l1_unstructured(layer, "weight", 0.5)
prune.l1_unstructured(layer, "weight", 0.5); prune.remove(layer, "weight")
parametrize.register_parametrization(layer, "weight", nn.Tanh())
parametrizations.weight_norm(layer); layer.parametrizations.weight.original0.mul_(2)
"""
CPU_WRITES = """
np.from_dlpack(layer.weight.detach())[:] = 2
torch.from_dlpack(layer.weight.data.T)[0] = 2
ctypes.memset(layer.weight.data_ptr(), 0, 16)
kept = layer.weight.share_memory_(); assert layer.weight.is_shared(); kept.add_(1)
kept = safetensors.torch.load(safetensors.torch.save({"w": layer.weight.data}))["w"]
layer.weight.data.apply_(abs)
nn.utils.weight_norm(layer); layer.weight_g.mul_(2)
"""
NAMES = [copy, ctypes, np, safetensors, torch, nn, parametrizations, parametrize, prune]


@both_devices
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@torch.no_grad()
def test_a_write_acts_as_it_does_on_floats(kind, device):
    def run(line, layer):
        ones = torch.ones(layer.weight.shape, device=layer.weight.device)
        scope = {module.__name__.split(".")[-1]: module for module in NAMES}
        scope |= {"np": np, "layer": layer, "ones": ones, "kept": ones}
        exec(line, scope)
        return output(layer), scope["kept"] + 0

    faults = []
    for line in filter(None, (WRITES + CPU_WRITES * (device == "cpu")).splitlines()):
        layer, plain = twins(KINDS[kind](), device)
        try:
            assert_same(run(line, layer), run(line, plain))
        except Exception as error:
            faults.append(f"{line}: {error!r:.200}")
    assert not faults, "\n".join(faults)


def test_what_cannot_reach_the_layer_raises():
    layer, plain = twins(nn.Linear(12, 5))
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[:] = 0
    with pytest.raises(RuntimeError, match="quantized weight has no memory"):
        torch.utils.dlpack.to_dlpack(layer.weight)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Parameter"):
        layer.weight = layer.weight + 1
    with pytest.raises(TypeError, match=r"cannot be cast to torch\.int32"):
        layer.type(torch.int32)
    assert_same(output(layer), output(plain))


def test_layers_can_swap_and_share_their_weights_and_stay_quantized():
    a, b = lazuli.quantize(nn.ModuleList([nn.Linear(12, 5, bias=False) for _ in range(2)]))
    wanted = output(a), output(b)
    a.weight, b.weight = b.weight, a.weight
    assert_same((output(b), output(a)), wanted)
    a.weight = b.weight
    assert a.quantized_weight is b.quantized_weight
    a.weight.zero_()
    assert type(b) is nn.Linear and a.weight is b.weight


@both_devices
def test_a_weight_that_is_unfrozen_trains(device):
    results = []
    for layer in twins(nn.Linear(12, 5), device):
        weight, view = layer.weight, layer.weight.T
        optimizer = torch.optim.SGD([weight], 0.1)
        weight.requires_grad = True
        (output(layer).square().sum() + weight.square().sum()).backward()
        optimizer.step()
        results.append([output(layer), weight.grad, view.detach() + 0])
    assert_same(*results)


def test_experts_can_be_written():
    model, plain = twins(toy("gpt_oss"))
    for each in (model, plain):
        experts = each.model.layers[0].mlp.experts
        kept = experts.gate_up_proj.data
        experts.down_proj[1] *= 2
        kept[0] = 0
    assert type(model.model.layers[0].mlp.experts) is type(experts)
    assert error_of(logits(model), logits(plain)) < 0.02


@both_devices
def test_a_functional_call_replaces_the_weight_for_that_call(device):
    layer, plain = twins(nn.Linear(12, 5), device)
    other = lazuli.quantize(nn.Linear(12, 5)).to(device)
    x, weight = torch.eye(12, device=device), torch.randn(5, 12)
    got = func.functional_call(layer, {"weight": weight.to(device)}, x)
    assert_same(got, weight.T + plain.bias)
    assert_same(func.functional_call(layer, other.state_dict(), x), other(x).cpu())
    assert_same(output(layer.float()), output(plain))
    assert [name for name, _ in layer.named_parameters()] == ["bias"] and matrices(layer)
    state = func.stack_module_state([layer, other])
    both = func.vmap(lambda state: func.functional_call(layer, state, x))(state)
    assert_same(both, torch.stack([layer(x), other(x)]).cpu())


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x + 1,)),
    "dual": dual,
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: func.vmap(f, 1)(x),
    "per sample": lambda f, x: func.vmap(func.grad(lambda x: f(x).sin().sum()))(x),
    "through vmap": lambda f, x: func.grad(lambda x: func.vmap(f)(x).sum())(x),
    "jacrev": lambda f, x: func.jacrev(f)(x[0]),
    "jacfwd": lambda f, x: func.jacfwd(f)(x[0]),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sin().sum())(x[0]),
    "twice backward": lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
}


@both_devices
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_pass_through(name, device):
    layer, plain = twins(nn.Linear(12, 5), device, "int4")
    x, transform = torch.eye(12), TRANSFORMS[name]
    assert_same(transform(layer, x.to(device)), transform(plain, x))


@pytest.mark.parametrize("name", ["jvp", "dual", "per sample"])
def test_transforms_compile(name):
    layer, plain = twins(nn.Linear(12, 5))
    x, transform = torch.eye(12), TRANSFORMS[name]
    assert_same(compile_with_lazuli(functools.partial(transform, layer))(x), transform(plain, x))


@both_devices
def test_per_sample_gradients_through_a_table(device):
    def gradients(net, tokens):
        def loss(parameters, tokens):
            return func.functional_call(net, parameters, tokens).square().mean()

        bias = {"body.0.bias": net.body[0].bias}
        return func.vmap(func.grad(loss), (None, 0))(bias, tokens)["body.0.bias"]

    net, plain = twins(Net(), device)
    assert error_of(gradients(net, TOKENS.to(device)), gradients(plain, TOKENS)) < 0.02


@both_devices
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, "torch.HalfTensor"]
)
def test_casts_leave_the_words(dtype, device):
    net, plain = twins(Net(), device)
    words = net.head.quantized_weight.words.cpu()
    net.type(dtype), plain.type(dtype)
    assert torch.equal(net.table.quantized_weight.words.cpu(), words)
    assert error_of(net(TOKENS.to(net.head.weight.device)), plain(TOKENS)) < 0.03


def test_experts_run_in_double():
    model, plain = twins(toy("mixtral", experts_implementation="eager"))
    assert_same(logits(model.double()), logits(plain.double()), 1e-6)


def test_a_vocabulary_can_grow():
    model = lazuli.quantize(toy("llama"))
    wanted = logits(model)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert error_of(logits(model)[..., :96], wanted) < 0.02
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_a_model_can_be_shared_between_processes():
    net = lazuli.quantize(Net()).share_memory()
    assert len(matrices(net)) == 3 and all(buffer.is_shared() for buffer in net.buffers())


def averaged(**options):
    def update(average, model):
        wrapper = swa_utils.AveragedModel(nn.Identity(), **options)
        wrapper.module = average
        wrapper.n_averaged += 1
        wrapper.update_parameters(model)

    return update


def by_state(assign):
    def update(average, model):
        for old, new in zip(
            average.state_dict().values(), model.state_dict().values(), strict=True
        ):
            assign(old, old * 0.99 + new * 0.01)

    return update


AVERAGES = {
    "ema": averaged(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True),
    "ema singly": averaged(avg_fn=swa_utils.get_ema_avg_fn(0.9), use_buffers=True),
    "swa": averaged(use_buffers=True),
    "copy": by_state(lambda old, new: old.data.copy_(new)),
    "cast": by_state(lambda old, new: old.copy_(new.to(old.dtype))),
    "slice": by_state(lambda old, new: old.__setitem__(..., new)),
    "foreach": by_state(lambda old, new: torch._foreach_copy_([old], [new])),
}


@both_devices
@pytest.mark.parametrize("update", AVERAGES.values(), ids=AVERAGES)
def test_a_moving_average_keeps_equal_words_and_refuses_others(update, device):
    model, other = (lazuli.quantize(nn.Linear(64, 8, bias=False)).to(device) for _ in range(2))
    x = torch.randn(3, 64).to(device)
    for average in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        update(average, model)
        with pytest.raises(RuntimeError, match="quantized layer: they hold packed bits"):
            update(average, other)
        assert torch.equal(average(x), model(x))
        copy.deepcopy(other).load_state_dict(average.state_dict())
    averaged()(average, other)  # This copies the buffers.
    assert torch.equal(average(x), other(x))


def test_arithmetic_in_place_on_the_buffers_is_refused():
    net = lazuli.quantize(Net())
    wanted = net(TOKENS)
    for write in (
        lambda x: x.data.zero_(),
        lambda x: x.__imul__(2),
        lambda x: x[0, 0].add_(1),
        lambda x: nn.init.ones_(x[1:]),
        lambda x: torch.add(x, x, out=x),
        lambda x: torch._foreach_add_([x], [x]),
        lambda x: setattr(x, "data", x.data.half()),
    ):
        with pytest.raises(RuntimeError, match="packed bits"):
            write(next(net.buffers()))
    assert_alike(net(TOKENS), wanted)


def after_a_break(weight, use):
    torch._dynamo.graph_break()
    return use(weight)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.data, lambda w: w[1:].t()])
def test_a_weight_that_crosses_a_graph_break_is_read_or_refused(view):
    layer = lazuli.quantize(nn.Linear(32, 2))
    before = layer.weight.clone()
    run = torch.compile(lambda use: after_a_break(view(layer.weight), use), backend="lazuli")
    with torch.no_grad():
        assert_same(run(lambda w: w.clone().add_(1)), view(before) + 1)
        with pytest.raises(RuntimeError, match="cannot write a quantized layer's weight"):
            run(lambda w: w.add_(1))
    assert torch.equal(layer.weight, before)


COMPILED_WRITES = {
    "in place": lambda layer: layer.weight.add_(1),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "through a view": lambda layer: layer.weight[0].zero_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COMPILED_WRITES)
def test_a_compiled_write_is_refused_and_a_read_is_not(name, mode):
    layer, x = lazuli.quantize(nn.Linear(32, 2)), torch.ones(32)
    before = layer.weight.clone()
    with mode():
        with pytest.raises(RuntimeError, match="cannot write a quantized layer's weight"):
            torch.compile(lambda: COMPILED_WRITES[name](layer).sum(), backend="lazuli")()
        read = torch.compile(
            lambda: layer.weight.clone().add_(1) @ x, backend="lazuli", fullgraph=True
        )
        assert_same(read(), (before + 1) @ x)
