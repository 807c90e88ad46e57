"""What each of two ranks runs: python two_ranks.py NAME"""

import copy
import datetime
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lazuli


def collectives():
    rank = dist.get_rank()

    def results(device):
        def mine():
            return (torch.arange(4.0) + rank).to(device) * 2  # It is still pending.

        def blank(size=4):
            return torch.zeros(size, device=device)

        summed, largest, sent, reduced, received = mine(), mine(), mine(), mine(), blank()
        gathered, whole, part, swapped = [blank(), blank()], blank(8), blank(2), blank()
        collected, dealt, objects = [blank(), blank()], blank(), [None, None]
        before = summed + 0
        future = dist.all_reduce(summed, async_op=True).get_future().wait()
        dist.all_reduce(largest[1:3], dist.ReduceOp.MAX)
        dist.broadcast(sent, 1)
        # Each process's program has another constant.
        dist.all_reduce(constant := torch.zeros(3, device=device).add_(rank).sign_().long())
        dist.all_reduce(nothing := blank() if rank else mine(), dist.ReduceOp.MIN)
        dist.reduce(reduced, 0)
        dist.all_gather(gathered, mine())
        dist.all_gather_into_tensor(whole, mine())
        dist.reduce_scatter_tensor(part, mine())
        dist.all_to_all_single(swapped, mine())
        dist.gather(mine(), collected if rank == 0 else None, 0)
        dist.scatter(dealt, [mine(), -mine()] if rank == 0 else None, 0)
        for work in [dist.irecv(received, 1 - rank), dist.isend(mine(), 1 - rank)]:
            work.wait()
        dist.all_gather_object(objects, rank)
        dist.barrier()
        assert objects == [0, 1]
        assert future[0].device.type == device
        tensors = [before, summed, *future, largest, sent, reduced * (rank == 0), received]
        tensors += [*gathered, whole, part, swapped, *collected, dealt, constant, nothing]
        return [(tensor + 1).tolist() for tensor in tensors]

    assert results("lazuli") == results("cpu")


def steps_of(model, device):
    model = DistributedDataParallel(copy.deepcopy(model).to(device), bucket_cap_mb=0.001)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batches = torch.Generator().manual_seed(dist.get_rank())
    while True:
        x, y = torch.randn(8, 3, 8, 8, generator=batches), torch.randint(5, (8,), generator=batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
        yield model


def network():
    torch.manual_seed(dist.get_rank())  # DistributedDataParallel has to bring them together.
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(288, 5)
    return nn.Sequential(*layers)


def training():
    start = network()
    eager, ours, compiles = steps_of(start, "cpu"), steps_of(start, "lazuli"), []
    downloads = []
    for _ in range(10):
        wanted, got = next(eager).state_dict(), next(ours).state_dict()
        compiles.append(lazuli.metrics.counter("traces_compiled"))
        downloads.append(lazuli.metrics.counter("xla_downloads"))
    torch.testing.assert_close(got, wanted, check_device=False)
    assert compiles[2] == compiles[-1] > 0, compiles
    assert downloads[2] == downloads[-1], downloads


def death():
    for step, _ in enumerate(steps_of(network(), "lazuli")):
        if step == 3 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    dist.init_process_group("lazuli", timeout=datetime.timedelta(seconds=60))
    for name in sys.argv[1:]:
        globals()[name]()
    assert lazuli.metrics.fallbacks() == {}
    dist.destroy_process_group()
