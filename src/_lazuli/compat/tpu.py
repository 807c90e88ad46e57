"""`torch_xla._internal.tpu`, as far as libraries ask it whether there is a TPU."""

from _lazuli.compat import runtime

__all__ = ["num_available_chips", "num_available_devices"]


def num_available_devices() -> int:
    return runtime.local_device_count() if runtime.device_type() == "TPU" else 0


num_available_chips = num_available_devices
