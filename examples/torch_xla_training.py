"""A training loop written for PyTorch/XLA. Nothing in it names Lazuli.

python -m lazuli run --torch-xla examples/torch_xla_training.py

With CPU_NUM_DEVICES=2 it trains in two processes.
"""

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def report(epoch: int, loss: torch.Tensor) -> None:
    xm.master_print(f"epoch {epoch}: loss {loss.item():.3f}")


def train(index: int) -> None:
    torch.manual_seed(0)
    points = torch.randn(1024, 8)
    classes = points[:, :4].argmax(1)
    data = TensorDataset(points, classes)
    sampler: DistributedSampler = DistributedSampler(data, xr.world_size(), xr.global_ordinal())
    loader = pl.MpDeviceLoader(DataLoader(data, 32, sampler=sampler), torch_xla.device())

    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    model.to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            xm.optimizer_step(optimizer)
        xm.add_step_closure(report, (epoch, loss))

    right = (model(points.to("xla")).argmax(1).cpu() == classes).float().mean()
    xm.master_print(f"accuracy {xm.mesh_reduce('accuracy', right.item(), min):.2f}")
    xm.master_print("compiles", met.metric_data("CompileTime")[0])
    xm.master_print("fallbacks", met.executed_fallback_ops())


if __name__ == "__main__":
    torch_xla.launch(train)
