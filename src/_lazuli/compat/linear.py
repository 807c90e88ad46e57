"""The patch with which PyTorch/XLA's scripts replace the `forward` of each `nn.Linear`."""

from collections.abc import Callable
from types import MethodType

import torch

__all__ = ["XLAPatchedLinear", "apply_xla_patch_to_nn_linear", "xla_patched_nn_linear_forward"]


class XLAPatchedLinear:
    apply = staticmethod(torch.nn.functional.linear)


def xla_patched_nn_linear_forward(m: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(
    module: torch.nn.Module,
    patched_function: Callable[..., torch.Tensor] = xla_patched_nn_linear_forward,
) -> torch.nn.Module:
    """A layer with a `forward` of its own keeps it."""
    for layer in module.modules():
        if getattr(layer.forward, "__func__", None) is torch.nn.Linear.forward:
            layer.forward = MethodType(patched_function, layer)
    return module
