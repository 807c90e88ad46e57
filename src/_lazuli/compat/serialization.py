"""`torch_xla.utils.serialization`: a file for each tensor, so the host holds one at a time."""

import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from _lazuli.compat.batches import rewritten
from _lazuli.compat.device_name import save_as_cpu_tensors
from _lazuli.compat.xla_model import is_master_ordinal, is_xla_tensor

__all__ = ["TensorReference", "load", "save"]


class TensorReference:
    # Files name this class, and are PyTorch/XLA's own only under its name.
    __module__ = "torch_xla.utils.serialization"

    def __init__(self, tid: int) -> None:
        self.tid = tid


def _tensor_file(path: str | os.PathLike[str], tid: int) -> Path:
    return Path(f"{os.fspath(path)}.tensors", f"tensor_{tid}.pt")


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    if master_only and not is_master_ordinal(local=not global_master):
        return
    numbers, folder = itertools.count(), _tensor_file(path, 0).parent
    # An earlier checkpoint stays until all of this one is written.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "new")
        draft_folder = _tensor_file(draft, 0).parent
        draft_folder.mkdir()

        def put_aside(tensor: torch.Tensor) -> TensorReference:
            reference = TensorReference(next(numbers))
            torch.save(tensor.cpu(), _tensor_file(draft, reference.tid))
            return reference

        index = rewritten(data, lambda x: type(x) is torch.Tensor and is_xla_tensor(x), put_aside)
        save_as_cpu_tensors(index, draft)
        # The old index goes first, so that it never describes the new tensors.
        Path(path).unlink(missing_ok=True)
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        draft_folder.rename(folder)
        draft.rename(path)


def load(path: str | os.PathLike[str]) -> Any:
    """It unpickles the file, which must be trusted. The tensors are on the CPU."""
    return rewritten(
        torch.load(path, weights_only=False),
        lambda value: isinstance(value, TensorReference),
        lambda reference: torch.load(_tensor_file(path, reference.tid)),
    )
