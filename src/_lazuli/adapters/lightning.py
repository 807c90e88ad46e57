"""Lightning's Trainer and Fabric, under both of their package names.

The accelerator goes into Lightning's registry. But Lightning gives any accelerator that is not its
own the CPU as its device, and CUDA's autocast and streams; the rest of this file corrects that.
"""

import warnings
from typing import Any

import torch

from _lazuli.adapters.patching import Adapter, amend, wrap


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


def _adapt(module: Any, connector: Any, registry: Any, strategies: Any, find_ids: str) -> None:
    single, mixed = module.SingleDeviceStrategy, module.MixedPrecision

    def on_the_device(strategy: Any, self: Any) -> Any:
        is_ours = isinstance(self.accelerator, LazuliAccelerator) and type(strategy) is single
        return single(device=torch.device("lazuli", 0)) if is_ours else strategy

    def with_our_autocast(plugin: Any, self: Any) -> Any:
        is_ours = isinstance(self.accelerator, LazuliAccelerator) and type(plugin) is mixed
        return mixed(plugin.precision, "lazuli") if is_ours and plugin.device == "cuda" else plugin

    amend(connector, "_choose_auto_accelerator", lambda _: "lazuli")
    amend(connector, "_choose_strategy", on_the_device)
    wrap(connector, "_check_and_init_precision", _without_warning)
    amend(connector, "_check_and_init_precision", with_our_autocast)
    amend(strategies.DDPStrategy, find_ids, _device_ids)
    module.Accelerator.register(LazuliAccelerator)
    registry.register("lazuli", LazuliAccelerator, "The lazuli device", override=True)


def _without_warning(choose: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The plugin that is about to be replaced makes CUDA's gradient scaler."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*CUDA is not available")
        return choose(*args, **kwargs)


def _device_ids(ids: Any, self: Any) -> Any:
    return None if self.root_device.type == "lazuli" else ids


def _adapt_trainer(package: Any) -> None:
    module = package.trainer.connectors.accelerator_connector
    connector, registry = module._AcceleratorConnector, module.AcceleratorRegistry
    _adapt(module, connector, registry, package.strategies, "determine_ddp_device_ids")


def _adapt_fabric(package: Any) -> None:
    module = package.connector
    connector, registry = module._Connector, module.ACCELERATOR_REGISTRY
    _adapt(module, connector, registry, package.strategies, "_determine_ddp_device_ids")


ADAPTERS = [
    Adapter(f"the accelerator of {package}", package, ">=2.4,<3", adapt)
    for package, adapt in (
        ("lightning.pytorch", _adapt_trainer),
        ("pytorch_lightning", _adapt_trainer),
        ("lightning.fabric", _adapt_fabric),
        ("lightning_fabric", _adapt_fabric),
    )
]
