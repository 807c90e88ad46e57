"""PyTorch/XLA's helpers, as scripts use them. test_torch_xla.py runs these in their own process."""

import collections
import copy
import importlib
import importlib.metadata
import json
import os

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.model_comparator as mc
import torch_xla.debug.profiler as xp
import torch_xla.utils.serialization as xser
import torch_xla.utils.utils as xu
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch_xla._dynamo.dynamo_backend2 import dynamo_backend
from torch_xla.distributed.data_parallel import DataParallel
from torch_xla.distributed.fsdp.utils import apply_xla_patch_to_nn_linear, checkpoint_module
from torch_xla.experimental.custom_kernel import repeat_with_fixed_output_size
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.test.test_utils import mp_test

import lazuli
from _lazuli import _C
from _lazuli.compat.unsupported import known_names


@pytest.fixture(autouse=True)
def nothing_falls_back():
    torch_xla.manual_seed(0)
    met.clear_all()
    yield
    assert torch_xla._XLAC._get_executed_fallback_ops() == []


def assert_eagers(actual, wanted):
    assert_close(actual, wanted, check_device=False)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_every_real_name_can_be_imported():
    assert len(known_names()) > 100
    for module, names in known_names().items():
        importlib.import_module(module)
        for name in names:
            exec(f"from {module} import {name}", {})


def test_an_unsupported_name_raises_when_it_is_used():
    from torch_xla.core.xla_builder import Op
    from torch_xla.experimental.custom_kernel import flash_attention

    class Derived(Op):
        other: Op | None = torch_xla.core.xla_builder.Op

    for use in (Op, Derived, lambda: Op.scalar, lambda: Op[0], lambda: list(Op), lambda: not Op):
        with pytest.raises(NotImplementedError, match=r"xla_builder\.Op is not supported"):
            use()
    with pytest.raises(NotImplementedError, match=r"custom_kernel\.flash_attention is not"):
        flash_attention(1, causal=True)


def test_a_probe_finds_only_what_works():
    assert hasattr(xp, "Trace") and not hasattr(xp, "start_server")
    assert getattr(xp, "start_server", None) is None and "start_server" not in dir(xp)
    assert importlib.util.find_spec("torch_xla.made_up") is None
    with pytest.raises(ImportError, match="made_up"):
        from torch_xla.core import made_up  # noqa: F401
    with pytest.raises(AttributeError, match="made_up is not supported"):
        xm.made_up()
    assert importlib.metadata.version("torch-xla") == torch_xla.__version__
    assert "torch_xla" not in [found.name for found in importlib.metadata.distributions()]


def test_eager_mode_leaves_nothing_pending_outside_a_compiled_step():
    x, bound = torch.arange(3.0).to("xla"), lazuli.config.max_pending_ops
    step = torch_xla.compile(lambda: _C.is_pending(x.exp().sin()), full_graph=True)
    with torch_xla.experimental.eager_mode_context(True):
        torch_xla.experimental.eager_mode(True)
        assert step() and torch_xla.experimental.is_eager_mode()
        y = x.exp()
        assert not _C.is_pending(y)
    assert _C.is_pending(x.exp()) and lazuli.config.max_pending_ops == bound
    assert_eagers(y, torch.arange(3.0).exp())


def test_scan_gives_a_loops_values_and_gradients():
    def body(carry, x):
        carry = (carry * x["scale"] + x["shift"]).tanh()
        return carry, (carry.sum(), None)

    host = [torch.randn(size, requires_grad=True) for size in ((2,), (4, 2), (4,))]
    ours = xm.send_cpu_data_to_device(host, "xla")
    last, (sums, nothing) = scan(body, ours[0], {"scale": ours[1], "shift": ours[2]})
    carry, wanted = host[0], []
    for scale, shift in zip(*host[1:], strict=True):
        carry, (total, _) = body(carry, {"scale": scale, "shift": shift})
        wanted.append(total)
    assert_eagers((last, sums, nothing), (carry, torch.stack(wanted), None))
    assert_eagers(torch.autograd.grad(sums.sum(), ours), torch.autograd.grad(sum(wanted), host))


def test_scan_keeps_its_functions_writes_to_itself():
    init, xs = torch.zeros((), device="xla"), torch.arange(3.0, device="xla")
    _, history = scan(lambda total, x: (total.add_(x.add_(1)), total), init, xs)
    assert (history.tolist(), init.item(), xs.tolist()) == ([1, 3, 6], 0, [0, 1, 2])
    for bad, cause in (([xs, xs[1:]], r"\[2, 3\]"), (xs[:0], "above 0"), (init, "a dimension")):
        with pytest.raises(ValueError, match=cause):
            scan(lambda carry, x: (carry, x), init, bad)


@pytest.mark.parametrize(
    "run",
    [
        scan_layers,
        lambda model, x: checkpoint_module(model)(input=x),
        lambda model, x: apply_xla_patch_to_nn_linear(model)(x),
        lambda model, x: torch.compile(model, backend=dynamo_backend)(x),
    ],
    ids=["scan_layers", "checkpoint_module", "patched linear", "dynamo_backend"],
)
def test_a_wrapped_model_trains_as_in_eager(run):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(2, 4, 3)
    ours = copy.deepcopy(model).to("xla")
    actual, wanted = run(ours, x.to("xla")), model(x)
    for output in (actual, wanted):
        output.square().sum().backward()
    assert_eagers((actual, gradients(ours)), (wanted, gradients(model)))


def test_a_checkpointed_module_runs_again_with_the_same_mask():
    model, outputs = checkpoint_module(nn.Sequential(nn.Linear(8, 8), nn.Dropout())), []
    model = copy.deepcopy(model).to("xla")
    model[1].register_forward_hook(lambda *call: outputs.append(call[2]))
    model(torch.ones(4, 8, device="xla")).sum().backward()
    assert len(outputs) == 2 and outputs[0].equal(outputs[1])


def test_data_parallel_keeps_its_context():
    def epoch(model, batches, device, context):
        optimizer = context.getattr_or("sgd", lambda: torch.optim.SGD(model.parameters(), 0.1, 0.9))
        for x, y in batches:
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            xm.optimizer_step(optimizer)
        return model.weight.detach()

    model, loader = nn.Linear(2, 2), xu.FnDataGenerator(torch.neg, 4, torch.ones, [2], count=3)
    parallel = DataParallel(model, xm.get_xla_supported_devices())
    context = torch_xla.distributed.data_parallel.Context("cpu")
    for _ in range(2):
        assert_eagers(parallel(epoch, loader), [epoch(model, loader, "cpu", context)])


def test_data_of_any_structure_is_sent():
    class Wrapper(xu.DataWrapper):
        def get_tensors(self):
            return [x + 1]

        def from_tensors(self, tensors):
            return {"unwrapped": tensors[0]}

    x = torch.ones(2, requires_grad=True)
    data = {x: x, "packed": pack_sequence([x.detach()]), "wrapped": Wrapper()}
    sent = xm.send_cpu_data_to_device(data, torch_xla.device())
    key, *others = sent
    assert sent[key] is key and key.is_leaf and key.requires_grad and xm.is_xla_tensor(key)
    assert others == ["packed", "wrapped"] and next(iter(data)) is x
    assert sent["packed"].batch_sizes.is_cpu and xm.is_xla_tensor(sent["packed"].data)
    assert xm._maybe_convert_to_cpu(sent["wrapped"])["unwrapped"].equal(x + 1)
    assert len(xm.send_cpu_data_to_device(x, "xla")) == 1
    arena = xm.ToXlaTensorArena(lambda parts: parts[::-1], lambda part: isinstance(part, int))
    assert arena.transform([1, {"a": (2, "b")}, 1]) == [2, {"a": (1, "b")}, 2]


def test_a_failed_save_leaves_the_last_one(tmp_path):
    path, x = tmp_path / "state.pt", torch.arange(4.0, device="xla")
    xser.save([x, x + 1, x + 2], path)
    xser.save(collections.OrderedDict(part=x[1:] * 2, weight=nn.Parameter(x), epoch=3), path)
    with pytest.raises(TypeError, match="pickle"):
        xser.save([x, (n for n in "ab")], path)
    host = torch.arange(4.0)
    assert_close(xser.load(path), {"part": host[1:] * 2, "weight": host, "epoch": 3})
    files = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*")}
    assert files == {"state.pt", "state.pt.tensors", "state.pt.tensors/tensor_0.pt"}
    assert b"torch_xla.utils.serialization" in path.read_bytes()


def test_a_profile_has_the_ranges_and_the_step(tmp_path):
    xp.start_trace(tmp_path)
    with pytest.raises(RuntimeError, match="already running"):
        xp.start_trace(tmp_path)
    with xp.StepTrace("train", step_num=1), xp.Trace("forward"):
        y = xp.trace_me("inner")(torch.exp)(torch.ones(2, device="xla"))
    assert not _C.is_pending(y)
    xp.stop_trace()
    (file,) = tmp_path.iterdir()
    names = {event.get("name") for event in json.loads(file.read_text())["traceEvents"]}
    assert {"train", "forward", "inner", "lazuli::execute"} <= names
    assert "ExecuteTime" in torch_xla._XLAC._xla_metrics_report()


def test_the_comparator_names_what_differs():
    folders = xu.TmpFolder(), xu.TmpFolder()
    for folder, device in zip(folders, ("cpu", "xla"), strict=True):
        mc.configure(folder.name)
        mc.save("same", torch.ones(2, device=device).exp(), step=1)
        mc.save("other", torch.full((2,), float(device == "cpu"), device=device))
    mc.save("lone", torch.ones(1))
    report = mc.compare(*(folder.name for folder in folders))
    assert "other.0:" in report and "lone.0 is only in" in report and "same" not in report


@pytest.mark.parametrize("length", [0, 4, 6, 9])
def test_repeats_of_a_fixed_length(length):
    x, repeats = torch.randn(5), torch.tensor([0, 2, 0, 4, 0])
    wanted = torch.cat([x.repeat_interleave(repeats), x[-1].expand(length)])[:length]
    assert_eagers(repeat_with_fixed_output_size(x.to("xla"), repeats.to("xla"), length), wanted)


def test_the_device_and_its_state():
    x = torch.ones(256, dtype=torch.int32, device="xla") + 1
    assert [torch.device(name) for name in xm.get_xla_supported_devices()] == [x.device]
    assert torch_xla.real_devices() == xm.xla_real_devices(["xla:0"]) == ["CPU:0"]
    assert torch_xla._XLAC._get_xla_tensor_shape_type(x) == "s32"
    assert "stablehlo.add" in xm.get_stablehlo([x]) == torch_xla._XLAC._get_xla_tensors_hlo([x])
    xm.unlazy([x])
    memory = xm.get_memory_info()
    assert not _C.is_pending(x) and 1024 <= memory["bytes_used"] < memory["bytes_limit"]
    assert xm.do_on_ordinals(lambda t: t.is_cpu, (x,))
    with xm.fork_rng():
        drawn = torch.rand(2, device="xla")
    assert torch.rand(2, device="xla").equal(drawn)


def test_the_precision_of_matmuls():
    for asked, given in (("default", "high"), ("highest", "highest")):
        torch_xla.backends.set_mat_mul_precision(asked)
        assert torch_xla.backends.get_mat_mul_precision() == asked
        assert torch.get_float32_matmul_precision() == given
        assert torch.backends.cudnn.allow_tf32 == (given == "high")
    with pytest.raises(ValueError, match="'low' is not one of"):
        torch_xla.backends.set_mat_mul_precision("low")


def test_the_small_helpers():
    lines = []
    assert xu.timed(lambda: xu.as_list(1), "took ", lines.append) == [1]
    assert lines[0].startswith("took ") and xu.as_list((1,)) == (1,)
    mp_test(lambda: None)()
    with pytest.raises(AssertionError, match="ended with 3"):
        mp_test(lambda: os._exit(3))()
