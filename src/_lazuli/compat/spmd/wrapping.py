"""`torch_xla.distributed.fsdp.wrap`: the policies that choose which modules to wrap."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

__all__ = [
    "always_wrap_policy", "lambda_auto_wrap_policy", "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy",
]  # fmt: skip

_Classes = Iterable[type[nn.Module]]


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: _Classes
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 10**8,
    force_leaf_modules: _Classes | None = None,
    exclude_wrap_modules: _Classes | None = None,
) -> bool:
    spared = force_leaf_modules if recurse else exclude_wrap_modules
    if spared is None:
        spared = [nn.MultiheadAttention] if recurse else [nn.ModuleList, nn.ModuleDict]
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(spared))


def wrap_children(
    parent: nn.Module, policy: Callable[..., bool], wrap: Callable[[nn.Module], nn.Module]
) -> int | None:
    """Innermost first. Returns the elements left unwrapped, or None if the policy stays out."""
    left = sum(parameter.numel() for parameter in parent.parameters())
    if not policy(module=parent, recurse=True, unwrapped_params=left):
        return None
    for name, child in parent.named_children():
        size = sum(parameter.numel() for parameter in child.parameters())
        if (rest := wrap_children(child, policy, wrap)) is None:
            continue
        if policy(module=child, recurse=False, unwrapped_params=rest):
            setattr(parent, name, wrap(child))
            rest = 0
        left -= size - rest
    return left
