"""PyTorch's autograd engine, which would run the device's backward pass on a thread of its own."""

from typing import Any

import torch

from _lazuli import _C
from _lazuli.adapters.patching import Adapter, replace
from _lazuli.versions import TORCH_RELEASES

CUDA_CANNOT_TRAIN = (
    "PyTorch cannot run a backward pass on CUDA tensors once `import lazuli` has made Lazuli its "
    "accelerator. To train on CUDA, import `lazuli_compile` in its place: it registers no device, "
    'and torch.compile(backend="lazuli") needs none.'
)


class _CallingThreadEngine:
    """Runs backward on the thread that asks for it, so that it joins that thread's step."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        # After an error in the forward pass, eager would not have made any gradient.
        _C.resolve_checks()
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return self._engine.run_backward(*args, **kwargs)
            except RuntimeError as error:
                # The engine looks for a node's stream on the accelerator alone, and asserts.
                if "opt_ready_stream && opt_parent_stream" in str(error):
                    raise RuntimeError(CUDA_CANNOT_TRAIN) from error
                raise


def _adapt(autograd: Any) -> None:
    engine = _CallingThreadEngine(autograd.Variable._execution_engine)
    replace(autograd.Variable, "_execution_engine", engine)


ADAPTERS = [Adapter("backward on the calling thread", "torch.autograd", TORCH_RELEASES, _adapt)]
