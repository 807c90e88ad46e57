"""The buffers of a quantized matrix, whose integers are bit patterns and not numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Those that do not end in one underscore, and those that do and yet write nothing.
_WRITES = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv")}
_WRITES |= {"all_reduce", "reduce"}
_HARMLESS = {"share_memory_", "requires_grad_", "detach_"}
# The most that a few roundings of fp32 change the largest word by.
_ROUNDING = 1024


class Packed(Tensor):
    """Can be read, moved, and replaced by another's contents, but not by a result of arithmetic."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs or {})
            return _call(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def as_packed(tensor: Tensor) -> Tensor:
    return Tensor._make_subclass(Packed, tensor) if type(tensor) is Tensor else tensor


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    name, first = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
    if name == "_foreach_copy_":
        return [target.copy_(value) for target, value in _changes(first, args[1])]
    if name in ("copy_", "__setitem__") or func == Tensor.data.__set__:  # type: ignore[attr-defined]
        held, value = (first[args[1]], args[2]) if name == "__setitem__" else args[:2]
        if isinstance(first, Packed) and _is_kept(held, value):
            return first if name == "copy_" else None
        return func(*args, **kwargs)
    writes = name in _WRITES or (name.endswith("_") and name[-2] != "_" and name not in _HARMLESS)
    targets = first if writes else kwargs.get("out")
    if targets is not None and any(isinstance(x, Packed) for x in tree_leaves(targets)):
        return _on_copies(func, targets, args, kwargs)
    result = func(*args, **kwargs)
    is_view = type(result) is Tensor and isinstance(first, Packed)
    return as_packed(result) if is_view and torch._C._is_alias_of(result, first) else result  # type: ignore[attr-defined]


def _on_copies(func: Any, targets: Any, args: Any, kwargs: Any) -> Any:
    """Tries a write on copies in fp64, which can hold any result."""
    written = tree_leaves(targets)
    copies = {id(x): x.double() if isinstance(x, Packed) else x for x in written}

    def widened(x: Tensor) -> Tensor:
        return copies.get(id(x), x if x.dtype == torch.bool else x.double())

    result = func(*tree_map_only(Tensor, widened, args), **tree_map_only(Tensor, widened, kwargs))
    _changes(written, [copies[id(x)] for x in written])
    return targets if isinstance(result, Tensor | list | tuple) else result


def _changes(targets: Any, values: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(targets, values, strict=True)
    return [pair for pair in pairs if not (isinstance(pair[0], Packed) and _is_kept(*pair))]


def _is_kept(held: Tensor, value: Any) -> bool:
    """An average of a buffer with itself, as in a moving average, leaves it. Any other raises."""
    if (isinstance(value, Packed) and value.dtype == held.dtype) or held.is_meta:
        return False
    value = torch.as_tensor(value, device=held.device)
    if value.is_floating_point():
        rtol = 4 * torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps
        is_kept = bool(torch.isclose(value.double(), held.double(), rtol, atol=0).all())
    elif value.numel() > 1 and torch.equal(value.float().to(value.dtype), value):
        # It has been cast back from floats, unless it is a format, whose few fields may look so.
        is_kept = bool(((value.long() - held).int().abs() <= _ROUNDING).all())
        if held.dtype == torch.int64:
            return is_kept
    else:
        return False
    if not is_kept:
        raise RuntimeError(
            "cannot compute with the buffers of a quantized layer: they hold packed bits, not "
            "numbers. Change only the floating-point tensors, or do so before lazuli.quantize"
        )
    return True
