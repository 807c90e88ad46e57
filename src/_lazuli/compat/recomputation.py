"""Activation checkpointing: `torch_xla.utils.checkpoint`, and FSDP's `checkpoint_module`."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

__all__ = ["checkpoint", "checkpoint_module"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    preserve_rng_state: bool = True,
) -> Any:
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state
    )


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # As in PyTorch/XLA, the whole of `forward` runs again, with any closure that it adds.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"checkpoint_module takes a module, not a {type(module).__name__}")
    # Unlike a closure, a partial follows the module into a deep copy.
    module.forward = functools.partial(_recomputed, module.forward)
    return module
