"""`torch_xla._XLAC`."""

from collections.abc import Sequence

import torch

import lazuli

__all__ = ["_get_xla_tensors_text"]


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    return lazuli.ir(*tensors) if tensors else ""
