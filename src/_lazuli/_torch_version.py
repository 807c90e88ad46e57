"""Importing this checks what the linker would report only as an undefined symbol, or not at all."""

import torch

from _lazuli._build import TORCH_VERSION

if torch.__version__.partition("+")[0] != TORCH_VERSION:
    raise ImportError(
        f"this lazuli was built for PyTorch {TORCH_VERSION}, but {torch.__version__} is installed: "
        f"pip install torch=={TORCH_VERSION}, or build lazuli again"
    )
