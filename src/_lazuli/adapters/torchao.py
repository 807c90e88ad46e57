"""torchao.

Off the CPU, its integer product prints its operand to learn whether it is fake, which reads it on
the host, and then multiplies in a way that suits cuBLAS.
"""

from collections.abc import Callable
from typing import Any

import torch

from _lazuli.adapters.patching import Adapter, wrap


def _multiply(original: Callable[..., Any], input: torch.Tensor, mat2: torch.Tensor) -> Any:
    return (torch._int_mm if input.device.type == "lazuli" else original)(input, mat2)


def _adapt(module: Any) -> None:
    wrap(module, "safe_int_mm", _multiply)


ADAPTERS = [
    Adapter("torchao's int8 product in one step", "torchao.kernel.intmm", ">=0.14,<1", _adapt)
]
