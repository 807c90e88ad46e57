"""Two processes on XLA train as eager does: python -m lazuli run --torch-xla THIS NAME FOLDER"""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn
from torch.testing import assert_close

import lazuli


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def train(model, batches, step):
    """Returns the downloads so far, after each step."""
    optimizer, downloads = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        step(optimizer)
        downloads.append(lazuli.metrics.counter("xla_downloads"))
    return downloads


def check_training(model, sharding=None):
    """Returns the weights, which are those of eager on the whole batches."""
    eager, batches = new_model(0), torch.randn(4, 8, 6)
    train(eager, batches, torch.optim.SGD.step)
    own = batches.chunk(2, 1)[xr.process_index()]
    loader = pl.MpDeviceLoader(own, "xla", input_sharding=sharding)
    downloads = train(model, loader, xm.optimizer_step)
    assert downloads[0] == downloads[-1], downloads
    assert_close(list(model.parameters()), list(eager.parameters()), check_device=False)
    assert lazuli.metrics.fallbacks() == {}
    return list(eager.parameters())


def replica(index):
    model = new_model(index).to("xla")
    xm.broadcast_master_param(model)
    downloads = lazuli.metrics.counter("xla_downloads")
    x = torch.full((2,), index + 1.0, device="xla", requires_grad=True)
    (total := xm.all_reduce(xm.REDUCE_SUM, x, scale=2)).sum().backward()
    largest = xm.all_reduce(xm.REDUCE_MAX, x.detach())
    assert lazuli.metrics.counter("xla_downloads") == downloads
    assert (total.tolist(), x.grad.tolist(), largest.tolist()) == ([6, 6], [4, 4], [2, 2])
    assert xm.all_reduce(xm.REDUCE_OR, x.long()).tolist() == [3, 3]
    assert xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0], [1]]).tolist() == x.tolist()
    check_training(model)
    xm.master_print("done")


def replicas(folder):
    torch_xla.launch(replica)


def one_mesh(folder):
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    dist.init_process_group("gloo", init_method="xla://")
    assert (xr.world_size(), xr.process_count(), xr.addressable_runtime_device_count()) == (1, 2, 2)
    mesh = xs.HybridMesh(ici_mesh_shape=(2,), dcn_mesh_shape=(2,), axis_names=("fsdp",))
    model = SpmdFullyShardedDataParallel(new_model(0), mesh=mesh)
    wanted = check_training(model, xs.ShardingSpec(mesh, ("fsdp", None), minibatch=True))
    xm.save(list(model.parameters()), path := os.path.join(folder, "weights"))
    manager, other = CheckpointManager(folder, 1), copy.deepcopy(model)
    manager.save_async(0, model.state_dict())
    for parameter in other.parameters():
        nn.init.zeros_(parameter)
    manager.restore(0, other.state_dict())
    for weights in torch.load(path), list(other.parameters()):
        assert_close(weights, wanted, check_device=False)
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
