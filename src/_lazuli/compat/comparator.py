"""`torch_xla.debug.model_comparator`: saves the tensors of two runs, and compares them."""

import os
from collections import Counter
from pathlib import Path

import torch

from _lazuli.compat.xla_model import is_master_ordinal

__all__ = ["compare", "configure", "save"]

_folder: str | None = None
_saved: Counter[Path] = Counter()


def configure(save_dir: str | None) -> None:
    global _folder
    _folder = save_dir
    _saved.clear()


def save(name: str | None, tensor: torch.Tensor, step: int | None = None) -> torch.Tensor:
    folder = _folder or os.environ.get("MODELCMP_SAVEDIR")
    if folder and is_master_ordinal():
        stem = Path(folder, "" if step is None else f"step-{step}", name or "tensor")
        stem.parent.mkdir(parents=True, exist_ok=True)
        torch.save(tensor.detach().to("cpu", copy=True), f"{stem}.{_saved[stem]}")
        _saved[stem] += 1
    return tensor


def _files(folder: str) -> set[Path]:
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"there is no folder {folder!r} to compare")
    return {path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()}


def compare(
    save_dir1: str, save_dir2: str, rtol: float = 1e-5, atol: float = 1e-8, max_diffs: int = 25
) -> str:
    """Describes each tensor that differs or is in one folder only. Runs that agree give ""."""
    first, second = _files(save_dir1), _files(save_dir2)
    report = [
        f"{name} is only in {save_dir1 if name in first else save_dir2}\n"
        for name in sorted(first ^ second)
    ]
    for name in sorted(first & second):
        pair = [torch.load(Path(folder, name)) for folder in (save_dir1, save_dir2)]
        try:
            torch.testing.assert_close(*pair, rtol=rtol, atol=atol, check_dtype=False)
        except AssertionError as difference:
            report.append(f"{name}: {difference}\n")
    return "".join(report)
