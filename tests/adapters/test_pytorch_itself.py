"""The parts of PyTorch that ask for the accelerator, or that know devices from a list."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazuli
from support.compare import assert_same, check_on_device, compile_with_lazuli, count


@pytest.mark.parametrize("inputs", ["cpu", "lazuli"])
@pytest.mark.parametrize("weights", ["cpu", "lazuli"])
def test_data_parallel_runs_on_the_device_if_anything_is_there(weights, inputs):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    wanted = layer(x)
    output = nn.DataParallel(layer).to(weights)(x.to(inputs))
    assert output.is_cpu == (weights == inputs == "cpu")
    assert_same(output, wanted)
    assert_same(nn.parallel.data_parallel(layer.to("lazuli"), x.to(inputs)), wanted)


@pytest.mark.parametrize("backend", [None, "gloo", "lazuli", "cpu:gloo,lazuli:lazuli"])
def test_a_process_group_serves_both_devices(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for group in (None, dist.new_group([0])):
            for device in ("cpu", "lazuli"):
                gathered = torch.zeros(2, device=device)
                dist.all_gather([gathered], torch.ones(2, device=device) * 3, group)
                assert gathered.tolist() == [3, 3]
            objects = [None]
            dist.all_gather_object(objects, "word", group)
            dist.barrier(group)
            assert objects == ["word"]
    finally:
        dist.destroy_process_group()


def test_a_generator_can_be_copied_and_pickled():
    def program(device):
        generator = torch.Generator(device).manual_seed(3)
        torch.randn(1, generator=generator, device=device)
        twins = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator
        assert {twin.device.type for twin in twins} == {device}
        return [torch.randn(3, generator=twin, device=device) for twin in twins]

    check_on_device(program, 0)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("way", ["nested", "unchecked", "gaps", "gradient", "float mask"])
def test_an_encoder_gives_eagers_values_at_padded_positions(way, norm):
    def program(device):
        layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        last = nn.LayerNorm(16) if norm else None
        encoder = nn.TransformerEncoder(layer, 2, last, mask_check=way != "unchecked")
        for weight in encoder.parameters():
            nn.init.normal_(weight, std=0.3)
        padding = torch.arange(5) >= torch.tensor([[5], [3], [1]])
        padding[0, 1] = way == "gaps"
        if way == "float mask":
            padding = torch.zeros(3, 5).masked_fill(padding, -torch.inf)
        with torch.set_grad_enabled(way == "gradient"):
            x = torch.randn(3, 5, 16).to(device)
            return encoder.eval().to(device)(x, src_key_padding_mask=padding.to(device))

    check_on_device(program)


def test_an_encoder_can_still_be_scripted_and_compiled():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 1)
    x = torch.randn(3, 5, 16)
    assert_same(compile_with_lazuli(encoder.eval(), fullgraph=True)(x), encoder(x))
    if hasattr(torch.jit, "script"):  # The newest releases have no TorchScript.
        assert_same(torch.jit.script(encoder)(x), encoder(x))


def test_dlpack():
    def program(device):
        base = torch.arange(6.0, device=device) * 2
        alias, copied = torch.from_dlpack(base[2:]), torch.from_dlpack(base, copy=True)
        alias.neg_()
        with pytest.raises(BufferError, match="require gradient"):
            torch.from_dlpack(base.clone().requires_grad_())
        in_numpy = torch.from_numpy(np.from_dlpack(base, device="cpu").copy())
        return base, alias, copied, torch.from_dlpack(base, device="cpu"), in_numpy

    check_on_device(program, 0)


@pytest.mark.parametrize("backend", ["lazuli", "aot_eager"])
def test_a_compiled_checkpoint_draws_its_dropout_again(backend):
    def block(x):
        return checkpoint(lambda t: nn.functional.dropout(t).cos(), x, use_reentrant=False)

    def program(device):
        x = torch.arange(1.0, 41).to(device).requires_grad_()
        named = {"name": "block"} if "name" in inspect.signature(torch.compile).parameters else {}
        run = block if device == "cpu" else torch.compile(block, backend=backend, **named)
        return [torch.autograd.grad(run(x).sum(), x) for _ in range(2)], torch.rand(2)

    check_on_device(program)


def test_a_plain_compile_of_device_tensors_uses_lazuli():
    x = torch.randn(5)
    assert_same(torch.compile(lambda t: t.sin() * 2)(x.to("lazuli")), x.sin() * 2)
    assert lazuli.metrics.timer("graph_inputs")["count"] == 1


def layer(x, weight):
    return (x @ weight).relu().sum(0) * x.shape[0]


@pytest.mark.parametrize(("device", "dynamic"), [("cpu", True), ("lazuli", False)])
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_function_compiled_ahead_of_time_is_saved_and_loaded(device, dynamic, tmp_path):
    x, weight = torch.randn(5, 3), torch.randn(3, 4, requires_grad=True)
    arguments = x.to(device), weight.detach().to(device).requires_grad_()
    compiled = compile_with_lazuli(layer, fullgraph=True, dynamic=dynamic)
    compiled = compiled.aot_compile((arguments, {}))
    compiled.save_compiled_function(tmp_path / "layer")
    with open(tmp_path / "layer", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    wanted = layer(x, weight)
    gradient = torch.autograd.grad(wanted.sum(), weight)
    for function in (compiled, loaded):
        before = count("executions")
        got = function(*arguments)
        assert_same((got, torch.autograd.grad(got.sum(), arguments[1])), (wanted, gradient))
        assert count("executions") > before
