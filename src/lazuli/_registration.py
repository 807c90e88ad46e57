"""Ties the device into PyTorch's Python side."""

import warnings
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from _lazuli import _C, adapters, counter_rng
from _lazuli.adapters.torch_autograd import CUDA_CANNOT_TRAIN
from _lazuli.recurrent import layers as recurrent_layers
from _lazuli.sharding import tensors as sharded_tensors
from lazuli import _device_module


def _before_optimizer_step(optimizer: Any, *_: Any) -> None:
    # The optimizer's Python-side state could not be taken back after a late error.
    if not torch.compiler.is_compiling():
        sharded_tensors.follow_parameters(optimizer)
        _C.resolve_checks()


def _after_optimizer_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        sharded_tensors.follow_parameters(optimizer)
        _C.sync(_C.Cause.OPTIMIZER)


def _start_autograd() -> None:
    """Autograd counts devices once. Counting ours would start a thread that breaks `fork`."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).neg().backward()


def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one custom device, and {taken!r} has it. "
            'torch.compile(backend="lazuli") and `import lazuli_compile` work without it.'
        )
    _start_autograd()
    torch.utils.rename_privateuse1_backend("lazuli")
    _C.register_device()
    torch._register_device_module("lazuli", _device_module)
    _device_module.default_generators = (_C.default_generator(),)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(_after_optimizer_step)
    counter_rng.serve_the_device()
    recurrent_layers.serve_the_device()
    sharded_tensors.serve_torch_compile()
    adapters.install()
    if torch.cuda.is_available():
        warnings.warn(CUDA_CANNOT_TRAIN, stacklevel=3)
