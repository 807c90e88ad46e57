"""What each of two ranks runs to check PyTorch's and Accelerate's ways of training together.

torchrun --nproc-per-node 2 sharded_ranks.py FOLDER
The reference is one CPU process with the whole batch.
"""

import copy
import sys

import accelerate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, randn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lazuli


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def assert_same_state(model, reference):
    got = [whole(tensor) for tensor in model.state_dict().values()]
    torch.testing.assert_close(got, list(reference.state_dict().values()))


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()


def check_training(reference, x, spread, split=True):
    model = spread(copy.deepcopy(reference).to("lazuli"))
    train(reference, x)
    train(model, (x.chunk(2)[dist.get_rank()] if split else x).to("lazuli"))
    assert_same_state(model, reference)
    return model


def perceptron():
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 4))


def check_data_parallel(accelerator):
    def synchronized(model):
        return DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))

    normalized = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    check_training(normalized, torch.randn(4, 2, 5, 5) + torch.rand(4, 1, 1, 1), synchronized)
    table = nn.Embedding(9, 4, sparse=True)
    check_training(table, torch.randint(9, (4, 3)), DistributedDataParallel)
    check_training(perceptron(), torch.randn(4, 6), accelerator.prepare)


def check_sharding_and_checkpoints(mesh, folder):
    reference, x = perceptron(), torch.randn(4, 6)
    dcp.save(check_training(reference, x, fully_shard).state_dict(), checkpoint_id=folder)

    def by_tensor(model):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    resharded = check_training(perceptron(), x, by_tensor, split=False)
    dcp.load(resharded.state_dict(), checkpoint_id=folder)
    assert_same_state(resharded, reference)


def check_random_shards(mesh):
    layer = fully_shard(nn.Linear(64, 64, device="meta"))
    layer.to_empty(device="lazuli").reset_parameters()
    weight = whole(layer.weight)
    assert 0.06 < weight.std() < 0.085 and weight.abs().max() <= 0.125
    assert len(weight.unique(dim=0)) == 64

    def draws():
        torch.manual_seed(1)
        shards = randn(4, 3, device_mesh=mesh, placements=[Shard(0)])
        own = shards.clone().normal_(generator=torch.Generator("lazuli").manual_seed(2))
        copies = [randn(4, 3, device_mesh=mesh, placements=[Replicate()]) for _ in range(2)]
        return torch.cat([whole(tensor) for tensor in (shards, own, *copies)])

    drawn = draws()
    everyones = [None, None]
    dist.all_gather_object(everyones, drawn.tolist())
    assert everyones == [draws().tolist()] * 2
    assert len(drawn.unique()) == drawn.numel()


def check_replicas_whatever_else_is_drawn(mesh):
    def drop(x):
        return nn.functional.dropout(x).sin()

    ones = DTensor.from_local(torch.ones(64, device="lazuli"), mesh, [Replicate()])
    draws = (
        lambda: randn(64, device_mesh=mesh, placements=[Replicate()]),
        lambda: ones.clone().uniform_(),
        lambda: drop(ones),
        lambda: torch.compile(drop, backend="lazuli")(ones),
    )
    torch.manual_seed(3)
    for draw in draws:
        torch.rand(1 + dist.get_rank()), torch.rand(dist.get_rank(), device="lazuli")
        cpu, both = torch.get_rng_state(), torch.lazuli.get_rng_state()
        everyones = [None, None]
        dist.all_gather_object(everyones, draw().to_local().tolist())
        assert everyones[0] == everyones[1] != draw().to_local().tolist()
        assert torch.equal(torch.get_rng_state(), cpu)
        torch.lazuli.set_rng_state(both)
        assert draw().to_local().tolist() == everyones[0]

    for compile in (lambda f, **_: f, torch.compile):
        x = ones.clone().requires_grad_()
        run = compile(lambda t: checkpoint(drop, t, use_reentrant=False), backend="lazuli")
        (y := run(x)).sum().backward()
        assert torch.equal(x.grad.to_local() != 0, y.to_local() != 0)


if __name__ == "__main__":
    torch.manual_seed(0)
    accelerator = accelerate.Accelerator()
    assert (accelerator.num_processes, accelerator.device) == (2, lazuli.device())
    check_data_parallel(accelerator)
    mesh = init_device_mesh("lazuli", (2,))
    check_sharding_and_checkpoints(mesh, sys.argv[1])
    check_random_shards(mesh)
    check_replicas_whatever_else_is_drawn(mesh)
    assert lazuli.metrics.fallbacks() == {}
    dist.destroy_process_group()
