"""Lightning's Trainer and Fabric, against the same run on the CPU."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.compare import check_on_device

ROWS = torch.arange(48.0).view(8, 6) / 48


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 2)

    def training_step(self, batch, _index):
        output = self.layer(batch)
        self.seen = output.device.type, output.dtype
        return output.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)]
)
def test_trainer(precision, dtype):
    def program(device):
        model = Regression()
        settings = {"precision": precision, "max_steps": 3, "barebones": True}
        lightning.Trainer(accelerator=device, **settings).fit(model, DataLoader(ROWS, 2))
        assert model.seen == (device, dtype)
        return model.layer.weight.detach()

    check_on_device(program, max(1e-4, torch.finfo(dtype).eps))


def test_fabric(tmp_path):
    def program(device):
        fabric, layer = lightning.Fabric(accelerator=device), nn.Linear(6, 2)
        model, optimizer = fabric.setup(layer, torch.optim.Adam(layer.parameters()))
        for batch in fabric.setup_dataloaders(DataLoader(ROWS, 4)):
            assert batch.device.type == device
            optimizer.zero_grad()
            fabric.backward(model(batch).square().mean())
            optimizer.step()
        fabric.save(tmp_path / "state", {"model": model})
        return fabric.load(tmp_path / "state")["model"]["weight"]

    check_on_device(program)


def test_the_device_is_the_default_and_counts_processes():
    assert lightning.Fabric().device.type == "lazuli"
    assert lightning.Fabric(precision="16-mixed").strategy.precision.scaler.is_enabled()
    assert lightning.Trainer(devices=2, barebones=True).strategy.determine_ddp_device_ids() is None
    with pytest.raises(ValueError, match="number of lazuli processes"):
        lightning.Fabric(accelerator="lazuli", devices=[1])
