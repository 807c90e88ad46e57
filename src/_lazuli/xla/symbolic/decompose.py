"""Has PyTorch rewrite a program into the operators that have rules."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.experimental import _config

from _lazuli.xla.checks import with_preconditions
from _lazuli.xla.draws import WITHOUT_DRAWS, is_seeded
from _lazuli.xla.metadata import PlainViews, view_copies
from _lazuli.xla.symbolic import ops  # noqa: F401
from _lazuli.xla.symbolic.formulas import FORMULAS
from _lazuli.xla.symbolic.rules import rule_for

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _is_composite(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.has_kernel_for_dispatch_key(_COMPOSITE)


def _table() -> dict[Any, Callable[..., Any]]:
    """A draw stays whole, to be refused by the name that the user knows."""
    more = {
        op: decomposition
        for op, decomposition in decomposition_table.items()
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not (op._schema.is_mutable or _is_composite(op) or is_seeded(op))
    }
    known = (
        view_copies() | more | torch.export.default_decompositions().materialize() | WITHOUT_DRAWS
    )
    known = with_preconditions(known) | FORMULAS
    return {op: known[op] for op in known if _is_composite(op) or rule_for(op) is None}


def decomposed(program: ExportedProgram) -> ExportedProgram:
    # Otherwise a shortcut that the example's sizes allow, or do not, becomes a condition on all.
    general = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with general, PlainViews(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        try:
            return program.run_decompositions(_table())
        except Exception as error:
            target = re.search(r"While executing .*target=torch\.ops\.([\w.]+)", str(error))
            if target is None:
                raise
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"cannot export {target[1]}, which PyTorch cannot decompose here: {reason}"
            ) from error
