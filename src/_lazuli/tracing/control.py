"""Traces `torch.cond` and `while_loop` in line, with marks around each body.

So a body may use whatever the model can, and its Python is observed as the rest is.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._higher_order_ops import utils
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from _lazuli.tracing.routines import BEGIN_BODY, END_BODY, blank, call_routine, dense


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), value)


def _body(parameters: list[Tensor], function: Callable[[], Any]) -> tuple[list[Any], Any]:
    BEGIN_BODY(parameters)
    leaves, tree = tree_flatten(function())
    results = [None if x is None else dense(_as_tensor(x)) for x in leaves]
    END_BODY([x for x in results if x is not None])
    return results, tree


def _require_alike(first: Sequence[Any], second: Sequence[Any], what: str) -> None:
    kinds = [[x if x is None else (x.dtype, x.shape) for x in side] for side in (first, second)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"cannot package {what}, which differ in shape or type: {kinds[0]} and {kinds[1]}"
        )


def _results_like(name: str, operands: list[Tensor], like: Sequence[Any]) -> list[Any]:
    results = [x if x is None else blank(x, x.shape) for x in like]
    tensors = [x for x in results if x is not None]
    call_routine(name, [x.numel() * x.element_size() for x in tensors], operands, tensors)
    return results


def _flag(value: Any) -> Tensor:
    return _as_tensor(value).reshape(()).bool()


def _cond(_: Any, predicate: Any, if_true: Any, if_false: Any, operands: Any, **__: Any) -> Any:
    if not isinstance(predicate, Tensor):
        return (if_true if predicate else if_false)(*operands)
    flag = [dense(_flag(predicate))]
    first, tree = _body(flag, lambda: if_true(*operands))
    second, _ = _body(flag, lambda: if_false(*operands))
    _require_alike(first, second, "the results of torch.cond's branches")
    return tree_unflatten(_results_like("cond", flag, first), tree)


def _while_loop(_: Any, goes_on: Any, step: Any, carried: Any, more: Any, **__: Any) -> Any:
    first = [dense(_as_tensor(x)) for x in tree_leaves(carried)]
    state = [blank(x, x.shape) for x in first]
    _body(state, lambda: _flag(tree_leaves(goes_on(*state, *more))[0]))
    after, tree = _body(state, lambda: step(*state, *more))
    _require_alike(first, after, "the values that while_loop carries into a turn and out of it")
    return tree_unflatten(_results_like("while_loop", first, first), tree)


def _without_dynamo(function: Any, args: Any, kwargs: Any = None) -> Any:
    return function(*args, **kwargs or {})


@contextlib.contextmanager
def bodies_in_line(is_tracing: Callable[[], bool]) -> Iterator[None]:
    """Other threads, for which `is_tracing` is false, get PyTorch's own operators."""

    def patched(owner: Any, name: str, ours: Callable[..., Any]) -> Any:
        theirs: Any = getattr(owner, name, None)

        def call(*args: Any, **kwargs: Any) -> Any:
            return (ours if is_tracing() else theirs)(*args, **kwargs)

        return mock.patch.object(owner, name, call, create=True)

    with (
        patched(type(cond_op), "__call__", _cond),
        patched(type(while_loop_op), "__call__", _while_loop),
        patched(utils, "_hop_compile_and_call", _without_dynamo),
    ):
        yield
