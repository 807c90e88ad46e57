"""PyTorch/XLA's names for sharding, on four devices. test_torch_xla.py runs this in a process."""

import copy
import functools
import io
import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.distributed_checkpoint as xc
import torch_xla.runtime as xr
from torch import nn
from torch.testing import assert_close
from torch_xla.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
    SpmdFullyShardedDataParallel as FSDPv2,
)

import lazuli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
spec_of = torch_xla._XLAC._get_xla_sharding_spec
ROWS = "{devices=[4,1]0,1,2,3}"


@pytest.fixture(autouse=True)
def nothing_falls_back():
    xr.use_spmd()
    torch.manual_seed(0)
    yield
    assert lazuli.metrics.fallbacks() == {}


@pytest.fixture
def mesh():
    return xs.Mesh(range(4), (2, 2), ("data-parallel", "fsdp"))


def rows(tensor):
    return xs.mark_sharding(tensor.to("xla"), xs.get_1d_mesh(), (0, None))


def assert_eagers(actual, wanted):
    assert_close(actual, wanted, check_device=False)


def test_the_devices_are_one_replica():
    assert xr.is_spmd() and lazuli.config.backend == "xla"
    assert (xr.world_size(), xr.global_runtime_device_count()) == (1, 4)
    torch_xla.launch((calls := []).append)
    assert calls == [0]
    hybrid = xs.HybridMesh(ici_mesh_shape=(2, 2), axis_names=("a", "b"))
    assert xs.Mesh.from_str(str(hybrid)).shape() == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ((0, 1), "{devices=[2,2]0,1,2,3}"),
        ((("fsdp", "data-parallel"), None), "{devices=[4,1]0,2,1,3}"),
        ((None, "fsdp"), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"),
        ((None, None), "{replicated}"),
    ],
)
def test_a_mark_and_its_shards(mesh, spec, text):
    host = torch.randn(5, 3)
    marked = xs.mark_sharding(tensor := host.to("xla"), mesh, spec)
    assert marked.global_tensor is tensor and spec_of(tensor) == marked.sharding_spec == text
    shards = marked.local_shards
    for shard in shards:
        assert_close(
            shard.unpadded_data, host[... if shard.indices is ... else tuple(shard.indices)]
        )
    from_shards = torch_xla._XLAC._global_tensor_from_cpu_shards
    assert_eagers(from_shards([s.data for s in shards], mesh.get_op_sharding(spec), (5, 3)), host)


def test_shards_are_loaded_by_their_devices():
    marked = rows(host := torch.randn(5, 3))
    shards = marked.local_shards
    for shard in shards:
        shard.unpadded_data = -shard.unpadded_data
    marked.load_local_shards_(shards[::-1])
    assert_close(marked.cpu(), -host)
    with pytest.raises(RuntimeError, match="a shard for each of"):
        marked.load_local_shards_(shards[1:])


def test_a_cleared_tensor_keeps_its_views():
    tensor = rows(host := torch.randn(4, 2)).global_tensor
    view = tensor[1]
    assert xs.clear_sharding(tensor) is tensor and spec_of(tensor) == ""
    view.add_(1)
    host[1].add_(1)
    assert_eagers(tensor, host)
    assert spec_of(tensor) == ""


class Twice(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)


@pytest.mark.parametrize("mark", [xs.mark_sharding, xs.mark_sharding_with_gradients])
def test_gradients_pass_through_the_result(mark):
    host = torch.randn(4, 2)
    weight = host.to("xla").requires_grad_()
    marked = mark(weight, xs.get_1d_mesh(), (0, None))
    loss = (marked.square() + Twice.apply(marked)).sum()
    loss.backward()
    assert_eagers(weight.grad, 2 * host + 2)
    assert spec_of(weight.grad) == ROWS
    assert f"{loss:.2f}" == f"{(host.square() + 2 * host).sum():.2f}"


def test_the_result_can_become_a_leaf():
    for leaf in rows(torch.ones(4, 2)).requires_grad_(), nn.Parameter(rows(torch.ones(4, 2))):
        assert copy.deepcopy(leaf).is_leaf
        (leaf + Twice.apply(leaf)).sum().backward()
        torch.optim.SGD([leaf], lr=1).step()
        assert leaf.tolist() == [[-2, -2]] * 4 and spec_of(leaf) == ROWS


def test_the_result_is_copied_and_saved():
    marked = rows(host := torch.randn(4, 2))
    twin = copy.deepcopy(marked)
    marked += 1
    assert_close(twin.cpu(), host)
    for save in torch.save, xm.save:
        save({"x": marked}, file := io.BytesIO())
        assert_eagers(torch.load(io.BytesIO(file.getvalue()))["x"], host + 1)


def test_marks_inside_a_compiled_function(mesh):
    def function(x):
        y = xs.mark_sharding(x.sin(), mesh, ("fsdp", None))
        return xs.mark_sharding_with_gradients(y * 2, mesh, ((0, 1), None))

    host = torch.randn(4, 2)
    marked = rows(leaf := host.to("xla").requires_grad_())
    result = torch.compile(function, backend="openxla", fullgraph=True)(marked)
    result.sum().backward()
    assert_eagers((result, leaf.grad), (host.sin() * 2, host.cos() * 2))
    assert spec_of(result) == ROWS


@pytest.mark.parametrize("minibatch", [False, True])
def test_the_loader_shards_what_fits(minibatch):
    spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None), minibatch)
    batch = {"x": torch.randn(8, 2), "y": torch.arange(8)}
    for sharding in spec, {"x": spec, "y": None}:
        met.clear_all()
        (sent,) = pl.MpDeviceLoader([batch], "xla", input_sharding=sharding)
        assert (spec_of(sent["x"]), spec_of(sent["y"])) == (ROWS, "")
        assert met.metric_data("OutboundData")[:2] == (2, 128)
        assert_eagers(sent, batch)
    with pytest.raises(KeyError, match="no entry for"):
        list(pl.MpDeviceLoader([batch], "xla", input_sharding={"x": spec}))


@pytest.mark.parametrize("compiled", [False, True])
def test_fsdp_trains_as_eager_does(mesh, compiled):
    eager = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=100)
    model = FSDPv2(
        copy.deepcopy(eager), mesh=mesh, auto_wrap_policy=policy, extra_data_axis="data-parallel"
    )
    assert [isinstance(layer, FSDPv2) for layer in model] == [True, False, False]
    host = torch.randn(8, 6)
    run = torch.compile(model, backend="openxla", fullgraph=True) if compiled else model
    for module, x in (eager, host), (run, host.to("xla")):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            (output := module(x)).square().mean().backward()
            xm.optimizer_step(optimizer)
    assert_eagers(list(model.parameters()), list(eager.parameters()))
    assert spec_of(output) == ROWS
    assert lazuli.sharding(model[2].weight).spec == (None, "fsdp")


def test_the_planners_load_on_another_mesh(mesh, tmp_path):
    host = torch.randn(5, 3)
    dcp.save({"x": rows(host)}, checkpoint_id=tmp_path, planner=xc.SPMDSavePlanner())
    xs.mark_sharding(target := torch.zeros(5, 3, device="xla"), mesh, (None, 1))
    dcp.load({"x": target}, checkpoint_id=tmp_path, planner=xc.SPMDLoadPlanner())
    assert_eagers(target, host)


def test_the_manager_saves_snapshots_and_keeps_the_last(tmp_path):
    weight = nn.Parameter(rows(torch.zeros(5, 3)).global_tensor)
    optimizer = xc.prime_optimizer(torch.optim.Adam([weight]))
    state = {"weight": weight.detach(), "optimizer": optimizer.state_dict(), "steps": []}
    manager = xc.CheckpointManager(tmp_path, 2, max_to_keep=2, chkpt_on_preemption=False)
    for step in range(5):
        state["steps"].append(step)
        assert manager.save_async(step, state) == (step % 2 == 0)
        state["weight"] += 1
    manager.join()
    (tmp_path / "6").mkdir()  # As an interrupted save leaves it.
    manager = xc.CheckpointManager(tmp_path, 2, chkpt_on_preemption=False)
    assert manager.all_steps() == [2, 4]
    manager.restore(2, state)
    assert weight.tolist() == [[2] * 3] * 5 and state["steps"] == [0, 1, 2]
    assert spec_of(optimizer.state[weight]["exp_avg"]) == ROWS


def test_the_manager_saves_once_after_sigterm(tmp_path):
    manager, state = xc.CheckpointManager(tmp_path, 100), {"x": rows(torch.ones(4, 2))}
    try:
        assert not manager.save(1, state)
        signal.raise_signal(signal.SIGTERM)
        assert manager.save(2, state) and manager.reached_preemption(2)
        assert not manager.save(3, state) and os.listdir(tmp_path) == ["2"]
    finally:
        torch_xla._XLAC._deactivate_preemption_sync_manager()


def test_the_functions_of_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    host = torch.randn(4, 4)
    marked = distribute_tensor(host, init_device_mesh("xla", (2, 2)), [Shard(0), Shard(0)])
    moved = marked.redistribute(xs.get_1d_mesh(), [Shard(1)])
    assert (marked.sharding_spec, moved.sharding_spec) == (ROWS, "{devices=[1,4]0,1,2,3}")
    assert moved.placements == (Shard(1),)
    assert_close(moved.cpu(), host)


def test_a_sharding_is_drawn(mesh, capsys):
    pytest.importorskip("rich")
    from torch_xla.distributed.spmd.debugging import visualize_tensor_sharding

    visualize_tensor_sharding(xs.mark_sharding(torch.ones(4, device="xla"), mesh, (1,)))
    assert capsys.readouterr().out.split("CPU")[2].startswith(" [1, 3]")


def test_bad_input_is_named(mesh, monkeypatch):
    tensor = torch.ones(4, 4, device="xla")
    for message, call in {
        "needs all of XLA's 4": lambda: xs.Mesh(range(2), (2,)),
        "has no axis 'model'": lambda: xs.mark_sharding(tensor, mesh, ("model", None)),
        "each of the 2 dimensions": lambda: xs.mark_sharding(tensor, mesh, (0,)),
        "has no axis 'fsdp'": lambda: FSDPv2(nn.Linear(1, 1), mesh=xs.get_1d_mesh()),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    monkeypatch.delenv("XLA_USE_SPMD")
    with pytest.raises(RuntimeError, match=r"use_spmd\(\) before"):
        xs.mark_sharding(tensor, mesh, (0, 1))
