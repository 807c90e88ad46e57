"""What the experts of Transformers call under a tracer, as the grouped product that it is."""

from typing import Any

import torch
from torch import Tensor

# It has the lowering of ATen's, whose fake kernel asks for strides that only CUDA needs.
_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define("_grouped_mm(Tensor self, Tensor mat2, Tensor offs) -> Tensor")


@torch.library.register_fake("lazuli::_grouped_mm", lib=_library)
def _result(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty([rows.shape[0], matrices.shape[2]])


def _grouped(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch.ops.lazuli._grouped_mm.default(input, weight, offs)


def grouped_products() -> dict[Any, Any]:
    """As decompositions. The operator exists once Transformers has imported its experts."""
    theirs = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return {theirs.default: _grouped} if theirs else {}
