"""The table of rules. Each writes one operator, and PyTorch decomposes all others into those."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._ops import OpOverload

# It takes the result's `Type`, or a list of them, and then the operator's arguments. The arrays
# that it returns are converted to those dtypes.
Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """A name is an operator's or one overload's, in ATen unless it starts with `prims.`."""

    def register(function: Rule) -> Rule:
        _RULES.update({n if n.startswith("prims.") else f"aten.{n}": function for n in names})
        return function

    return register


def rule_for(target: Any) -> Rule | None:
    if not isinstance(target, OpOverload) or target._schema.is_mutable:
        return None
    return _RULES.get(str(target)) or _RULES.get(str(target.overloadpacket))


def axis(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def axes(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """As a reduction reads them: to name none is to name all."""
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % rank for dim in dims] if dims and rank else list(range(rank))
