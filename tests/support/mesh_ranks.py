"""What each of two processes with four XLA devices runs: python mesh_ranks.py NAME [FOLDER]"""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import lazuli
from support import sharded_llama as llama
from support.compare import assert_same

RANK = int(os.environ["RANK"])


def training(folder):
    reference, model = llama.new_model(), llama.new_model().to("lazuli")
    model.lm_head.weight.data.mul_(1)
    lazuli.sync()  # On a client of its own, which the mesh replaces.
    mesh = llama.shard_model(model, "mixed")
    optimizers = llama.new_optimizer(reference), llama.new_optimizer(model)
    for tokens in llama.batches(3):
        batch = lazuli.from_local(tokens.chunk(2)[RANK], mesh, llama.BATCH)
        loss = llama.learn(model, optimizers[1], batch)
        if RANK == 0:
            assert_same(loss * 1, llama.learn(reference, optimizers[0], tokens))
        else:
            llama.learn(reference, optimizers[0], tokens)
    assert_same(list(model.parameters()), list(reference.parameters()), 1e-3)

    dist.init_process_group("lazuli")
    dcp.save(model.state_dict(), checkpoint_id=folder)
    sizes = [os.path.getsize(f"{folder}/__{rank}_0.distcp") for rank in range(2)]
    assert max(sizes) < 1.2 * min(sizes)
    llama.shard_model(other := llama.new_model().to("lazuli"), "tensor")
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same(other.state_dict(), {name: x.cpu() for name, x in model.state_dict().items()}, 0)

    total = torch.ones(3, device="lazuli")
    dist.all_reduce(total)
    assert total.tolist() == [2] * 3
    dist.destroy_process_group()


def sharded(values):
    return lazuli.shard(values.to("lazuli"), lazuli.Mesh(8, "x"), "x")


def disagreement(what):
    x = sharded(torch.arange(8.0) + (RANK if what == "values" else 0))
    with pytest.raises(RuntimeError) as raised:
        (x.exp() if RANK == 1 and what == "steps" else x).sum().item()
    print(raised.value)


def death(victim):
    x = sharded(torch.ones(8))
    assert x.sum().item() == 8
    time.sleep(0.5)  # The other has its result.
    if int(victim) == RANK:
        os.kill(os.getpid(), signal.SIGKILL)
    x.sum().item()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    assert lazuli.metrics.fallbacks() == {}
