"""`torch_xla._XLAC`."""

from collections.abc import Sequence
from typing import Any

import torch

import lazuli
from _lazuli.compat.metrics import executed_fallback_ops as _get_executed_fallback_ops
from _lazuli.compat.metrics import metrics_report as _xla_metrics_report
from _lazuli.compat.precision import get_mat_mul_precision as _xla_get_mat_mul_precision
from _lazuli.compat.precision import set_mat_mul_precision as _xla_set_mat_mul_precision
from _lazuli.compat.runtime import device_type
from _lazuli.compat.transfers import sent
from _lazuli.compat.unsupported import refusal
from _lazuli.compat.xla_model import unlazy, xla_device
from _lazuli.compat.xla_model import xla_real_devices as _xla_real_devices

__all__ = [
    "_get_executed_fallback_ops", "_get_xla_tensor_dimension_size", "_get_xla_tensor_shape_type",
    "_get_xla_tensors_hlo", "_get_xla_tensors_text", "_init_computation_client",
    "_xla_get_default_device", "_xla_get_mat_mul_precision", "_xla_metrics_report",
    "_xla_real_devices", "_xla_set_mat_mul_precision", "_xla_sync_multi", "_xla_tensors_from_aten",
]  # fmt: skip

_XLA_TYPES = {
    torch.bool: "pred", torch.uint8: "u8", torch.uint16: "u16", torch.uint32: "u32",
    torch.uint64: "u64", torch.int8: "s8", torch.int16: "s16", torch.int32: "s32",
    torch.int64: "s64", torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32",
    torch.float64: "f64", torch.complex64: "c64", torch.complex128: "c128",
}  # fmt: skip


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    return lazuli.ir(*tensors) if tensors else ""


def _get_xla_tensors_hlo(tensors: Sequence[torch.Tensor]) -> str:
    return lazuli.ir(*tensors, format="stablehlo") if tensors else ""


def _get_xla_tensor_dimension_size(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.tensor(tensor.size(dim), device=tensor.device)


def _get_xla_tensor_shape_type(tensor: torch.Tensor) -> str:
    if tensor.dtype not in _XLA_TYPES:
        raise NotImplementedError(refusal(f"XLA's name for {tensor.dtype}"))
    return _XLA_TYPES[tensor.dtype]


def _init_computation_client() -> None:
    device_type()  # On XLA, this starts the client.


def _xla_get_default_device() -> str:
    return str(xla_device())


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str] = (),
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    unlazy(tensors)


def _xla_tensors_from_aten(
    tensors: Sequence[torch.Tensor], devices: Sequence[str], shardings: Any = None
) -> list[torch.Tensor]:
    each = zip(tensors, devices, shardings or [None] * len(tensors), strict=True)
    return [sent(*arguments) for arguments in each]
