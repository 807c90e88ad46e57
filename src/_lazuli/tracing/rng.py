"""A package or an exported program has no RNG."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from _lazuli.fx.operators import aten


def is_seeded(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    return (x * 0, torch.zeros_like(x, dtype=torch.bool)) if p == 1 else NotImplemented


# Decompositions for the arguments that leave nothing to chance.
WITHOUT_RNG: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _dropout}


def _uses_rng(node: Node) -> bool:
    if not is_seeded(node.target):
        return False
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    options = {parameter.name: parameter.default_value for parameter in parameters}
    options |= dict(zip(options, node.args, strict=False)) | node.kwargs
    if any(options.get(switch) is False for switch in ("train", "training")):
        return False
    if "dropout" in str(node.target) and options.get("p") in (0, 1):
        return False
    return all(options.get(chance) != 0 for chance in ("dropout_p", "dropout"))


def refuse_rng(module: GraphModule) -> None:
    """In the module and in its branches and loops."""
    for part in module.modules():
        for node in filter(_uses_rng, part.graph.nodes if isinstance(part, GraphModule) else ()):
            raise ValueError(
                f"cannot export {node.target}, which draws random numbers; "
                "call eval() on the model, or make the numbers an input"
            )
