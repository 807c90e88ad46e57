"""PyTorch/XLA's names, as scripts use them: python -m lazuli run --torch-xla THIS NAME FOLDER"""

import collections
import contextlib
import dataclasses
import io
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from torch import nn
from torch_xla.amp import GradScaler, autocast, syncfree
from torch_xla.stablehlo import exported_program_to_stablehlo
from torch_xla.test import test_utils


def check_the_device_name():
    device = torch_xla.device()
    x = torch.ones(2, device="xla")
    made = [x, torch.tensor([1], device="xla:0"), torch.arange(3, device=torch.device("xla"))]
    made += [
        torch.randn(2, device="xla"),
        torch.ones(2).to("xla"),
        x.cpu().new_zeros(1, device="xla"),
    ]
    assert {tensor.device for tensor in made} == {device, xm.xla_device()}
    assert x.to("xla") is x and nn.Linear(1, 1).to("xla").weight.device == device
    with torch.autocast("xla", dtype=torch.bfloat16):
        assert (x[None] @ x).dtype == torch.bfloat16
    assert "exp" in torch_xla._XLAC._get_xla_tensors_text([x.exp()])
    assert (xr.device_type(), xr.world_size(), xr.global_ordinal()) == ("CPU", 1, 0)


def check_steps_and_metrics():
    torch_xla.sync()
    met.clear_all()
    assert met.metric_data("CompileTime") is met.counter_value("CachedCompile") is None
    x, seen = torch.zeros(3).to("xla"), []
    step = torch_xla.compile(lambda: x.add_(1), full_graph=True)
    for _ in range(2):
        step()
    with torch_xla.step():
        xm.add_step_closure(lambda t: seen.append(t.tolist()), (x.add_(1),))
        assert seen == []
    xm.wait_device_ops()
    assert seen == [[3, 3, 3]]
    assert [met.metric_data(name)[0] for name in ("CompileTime", "ExecuteTime")] == [1, 3]
    assert [met.counter_value(name) for name in ("UncachedCompile", "CachedCompile")] == [1, 2]
    torch.special.bessel_j0(x)
    assert met.executed_fallback_ops() == ["aten::special_bessel_j0"]
    assert "Counter: aten::special_bessel_j0\n  Value: 1" in met.metrics_report()
    met.clear_counters()
    assert met.counter_names() == [] and "ExecuteTime" in met.metric_names()
    with pytest.raises(RuntimeError, match=r"not one graph: a host read"):
        torch_xla.compile(lambda: (x + 1).sum().item(), full_graph=True)()


def check_compile_and_export():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).requires_grad_(False), torch.randn(2, 4)
    wanted = model(x)
    program = exported_program_to_stablehlo(torch.export.export(model, (x,)))
    assert "stablehlo.dot_general" in program.get_stablehlo_text("forward")
    torch.testing.assert_close(program(x).cpu(), wanted)
    compiled = torch.compile(model.to("xla"), backend="openxla")
    met.clear_all()
    for _ in range(3):
        torch.testing.assert_close(compiled(x.to("xla")).cpu(), wanted)
    names = "CompileTime", "ExecuteTime", "RunCachedGraphInputData", "RunCachedGraphOutputData"
    assert [met.metric_data(name)[0] for name in names] == [1, 3, 3, 3]


def check_state_and_data(folder):
    torch_xla.manual_seed(7)
    assert xm.get_rng_state() == 7
    torch.rand(2, device="xla")
    state, drawn = xm.get_rng_state(), torch.rand(2, device="xla").tolist()
    xm.set_rng_state(state)
    assert torch.rand(2, device="xla").tolist() == drawn
    path = os.path.join(folder, "saved.pt")
    xm.save({"x": [torch.ones(2, device="xla") * 2]}, path)
    assert torch.equal(torch.load(path)["x"][0], torch.full((2,), 2.0))
    assert xm.is_xla_tensor(torch.load(path, map_location="xla")["x"][0])
    pair = collections.namedtuple("Pair", "x name")
    (batch,) = pl.MpDeviceLoader([{"pair": pair(torch.ones(1), "a")}], torch_xla.device())
    assert xm.is_xla_tensor(batch["pair"].x) and batch["pair"].name == "a"


def check_mixed_precision():
    device, large = torch_xla.device(), torch.full((2, 2), 300.0, device="xla")
    for context in (torch.autocast("xla"), torch.autocast(device.type), autocast(device)):
        with context:
            assert (large @ large).equal(large.bfloat16() @ large.bfloat16())
    for scaler in (GradScaler(), torch.GradScaler("xla")):
        weight = nn.Parameter(torch.zeros(1, device="xla"))
        optimizer = syncfree.SGD([weight], lr=1)
        for slope in (torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale((weight * slope).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.step(found_inf=torch.ones((), device="xla"))
        assert (weight.item(), scaler.get_scale()) == (-2, 2**15)


def check_the_helpers_of_its_examples():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    device, tracker = torch_xla.device(), xm.RateTracker()
    samples = xu.SampleGenerator(data=Batch(torch.ones(2)), sample_count=3)
    loader = pl.ParallelLoader(samples, [device]).per_device_loader(device)
    assert xm.is_xla_tensor(next(loader).x) and next(samples).x.is_cpu
    assert (len(loader), len(list(loader)), len(list(loader))) == (3, 2, 3)
    tracker.add(10)
    first = tracker.rate()
    assert tracker.rate() == pytest.approx(0.4 * first) and 0 < tracker.global_rate() < first
    with contextlib.redirect_stdout(io.StringIO()) as output:
        test_utils.print_training_update(device, 1, 0.5, 2, 3)
    assert "Step=1 Loss=0.50000 Rate=2.00 GlobalRate=3.00" in output.getvalue()
    drawn = torch.rand(2, device="xla", generator=torch.Generator(device="xla").manual_seed(4))
    assert drawn.tolist() == torch.rand(2, generator=torch.Generator().manual_seed(4)).tolist()


def check_refusals():
    with pytest.raises(NotImplementedError, match=r"use_spmd\(auto=True\) is not supported"):
        xr.use_spmd(auto=True)


def one_device(folder):
    xr.initialize_cache(os.path.join(folder, "cache"))
    check_the_device_name()
    check_steps_and_metrics()
    check_compile_and_export()
    check_state_and_data(folder)
    check_mixed_precision()
    check_the_helpers_of_its_examples()
    check_refusals()
    assert os.listdir(os.path.join(folder, "cache"))


def replica(index, word):
    assert (xr.global_ordinal(), xr.local_ordinal(), xr.world_size()) == (index, index, 2)
    x = torch.full((2,), index + 1.0, device="xla")
    assert xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5).tolist() == [1.5, 1.5]
    assert xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0], [1]]).tolist() == x.tolist()
    assert xm.all_gather(x).tolist() == [1, 1, 2, 2]
    xm.all_reduce(xm.REDUCE_MAX, [x])
    assert x.tolist() == [2, 2]
    xm.collective_broadcast([mine := x * index], root_ordinal=1)
    assert mine.tolist() == [2, 2]
    assert xm.rendezvous("here", b"a" * index) == [b"", b"a"]
    assert xm.mesh_reduce("sum", index + 1, sum) == 3
    weight = nn.Parameter(torch.zeros(1, device="xla"))
    (weight * (index + 1)).sum().backward()
    xm.optimizer_step(torch.optim.SGD([weight], lr=1), barrier=True)
    assert weight.item() == -1.5
    dist.init_process_group("xla", init_method="xla://")
    dist.all_reduce(x)
    assert x.tolist() == [4, 4]
    dist.destroy_process_group()
    xm.master_print(word)


def two_devices(folder):
    torch_xla.launch(replica, args=("done",))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
