"""`torch_xla.backends`."""

import torch

__all__ = ["get_mat_mul_precision", "set_mat_mul_precision"]

_PRECISIONS = ("default", "high", "highest")
_reduced = "default"  # The last name that was given to PyTorch's "high".


def set_mat_mul_precision(precision: str) -> None:
    """PyTorch's "medium" would round the host's own matmuls to bf16, so "default" is "high"."""
    global _reduced
    if precision not in _PRECISIONS:
        raise ValueError(f"the precision {precision!r} is not one of {', '.join(_PRECISIONS)}")
    torch.set_float32_matmul_precision("highest" if precision == "highest" else "high")
    # `torch.backends.cudnn` refuses assignments once `torch.testing._internal` is imported.
    torch._C._set_cudnn_allow_tf32(precision != "highest")
    _reduced = _reduced if precision == "highest" else precision


def get_mat_mul_precision() -> str:
    return "highest" if torch.get_float32_matmul_precision() == "highest" else _reduced
