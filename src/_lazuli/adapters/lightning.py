"""Lightning's Trainer and Fabric, under both of their package names; tested with 2.6.

The accelerator goes into Lightning's registry. But Lightning gives any accelerator that is not its
own the CPU as its device, and CUDA's autocast and streams; the rest of this file corrects that.
"""

import functools
import warnings
from typing import Any

import torch

from _lazuli.adapters.patching import replace, wrap


class LazuliAccelerator:
    """Lightning's `Accelerator` interface. Each process has a device, so `devices` counts those."""

    @staticmethod
    def name() -> str:
        return "lazuli"

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices in (-1, "-1", [0]):
            return 1
        if not str(devices).isdigit() or int(devices) == 0:
            raise ValueError(f"`devices` is the number of lazuli processes; got {devices!r}")
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("lazuli", 0)] * devices

    def setup_device(self, device: torch.device) -> None:
        if device.type != "lazuli":
            raise ValueError(f"the lazuli accelerator was given a strategy for the device {device}")

    def setup(self, trainer: Any) -> None:
        pass

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return torch.accelerator.memory_stats()

    def teardown(self) -> None:
        pass


def _adapt_connector(connector_name: str, registry_name: str, module: Any) -> None:
    connector, registry = getattr(module, connector_name), getattr(module, registry_name)
    single, mixed = module.SingleDeviceStrategy, module.MixedPrecision

    def choose_strategy(choose: Any, self: Any) -> Any:
        strategy = choose(self)
        ours = isinstance(self.accelerator, LazuliAccelerator) and type(strategy) is single
        return single(device=torch.device("lazuli", 0)) if ours else strategy

    def choose_precision(choose: Any, self: Any) -> Any:
        if not isinstance(self.accelerator, LazuliAccelerator):
            return choose(self)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*CUDA is not available")
            plugin = choose(self)
        for_cuda = type(plugin) is mixed and plugin.device == "cuda"
        return mixed(plugin.precision, "lazuli") if for_cuda else plugin

    wrap(connector, "_choose_strategy", choose_strategy)
    wrap(connector, "_check_and_init_precision", choose_precision)
    module.Accelerator.register(LazuliAccelerator)
    registry.register("lazuli", LazuliAccelerator, "The lazuli device", override=True)
    replace(connector, "_choose_auto_accelerator", staticmethod(LazuliAccelerator.name))


def _adapt_ddp(method_name: str, module: Any) -> None:
    def device_ids(find: Any, strategy: Any) -> Any:
        return None if strategy.root_device.type == "lazuli" else find(strategy)

    wrap(module.DDPStrategy, method_name, device_ids)


ADAPTS = {}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    ADAPTS[f"{_package}.strategies.ddp"] = functools.partial(_adapt_ddp, "determine_ddp_device_ids")
    ADAPTS[f"{_package}.trainer.connectors.accelerator_connector"] = functools.partial(
        _adapt_connector, "_AcceleratorConnector", "AcceleratorRegistry"
    )
for _package in ("lightning.fabric", "lightning_fabric"):
    ADAPTS[f"{_package}.strategies.ddp"] = functools.partial(
        _adapt_ddp, "_determine_ddp_device_ids"
    )
    ADAPTS[f"{_package}.connector"] = functools.partial(
        _adapt_connector, "_Connector", "ACCELERATOR_REGISTRY"
    )
