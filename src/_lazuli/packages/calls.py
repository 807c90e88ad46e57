"""A model with one example, as a function from tensors to tensors."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_unflatten

from _lazuli.fx.operators import ENUMERATIONS
from _lazuli.packages.nests import Path, parts_of
from _lazuli.tracing.trace import COMPLEX
from lazuli_runtime import _trees

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def callable_of(model: Any) -> Callable[..., Any]:
    if isinstance(model, ExportedProgram):
        return _interpreted(model.module())
    if not callable(model):
        raise TypeError(
            f"expected a module, a function or an ExportedProgram, not a {type(model).__name__}"
        )
    return getattr(model, "_orig_mod", model)  # What torch.compile has wrapped.


def _interpreted(module: Any) -> Callable[..., Any]:
    """So that each operator keeps its source line, which generated code would not."""
    signature = inspect.signature(module.forward)

    def forward(*args: Any, **kwargs: Any) -> Any:
        interpreter = torch.fx.Interpreter(module)
        interpreter.extra_traceback = False
        # The interpreter would take a dict's tensors by their order, and not by their keys.
        leaves = tree_flatten_spec((args, kwargs), module._in_spec)
        args, kwargs = tree_unflatten(leaves, module._in_spec)
        return interpreter.run(*signature.bind(*args, **kwargs).args)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    module.forward = forward
    return module


def _parameter_names(model: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except ValueError:  # As for PyTorch's own functions.
        return []
    return [name for name, p in signature.parameters.items() if p.kind in _POSITIONAL]


def _replaced(value: Any, tensors: Any) -> Any:
    """A copy in which the tensors are the next of these, in the order of `_trees.tree_of`."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if (items := _trees.items_of(value)) is not None:
        parts = {key: _replaced(item, tensors) for key, item in items.items()}
        return type(value)(**parts) if _trees.has_fields(value) else parts
    if isinstance(value, tuple | list):
        return type(value)(_replaced(item, tensors) for item in value)
    return value


def _containers_in(value: Any, path: Path) -> Iterator[tuple[Path, Any, dict[Any, Any]]]:
    """Each with its path, and with the parts that it has now."""
    items = _trees.items_of(value)
    if items is not None or isinstance(value, tuple | list):
        yield path, value, parts_of(value)
        for key, item in enumerate(value) if items is None else items.items():
            yield from _containers_in(item, (*path, key))


def _updates(
    path: Path, before: dict[Any, Any], after: dict[Any, Any], outputs: list[tuple[str, Any]]
) -> Iterator[_trees.Update]:
    """Appends the new tensors to the outputs, unless they are among them."""
    for key in reversed(before):
        if key not in after:
            yield [path, key, None, []]
    changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
    for key, value in changed.items():
        tensors: list[tuple[str, torch.Tensor]] = []
        name = ".".join(map(str, ("updated", *path)))
        ((_, tree),) = _trees.tree_of({key: value}, name, torch.Tensor, tensors)[1]
        outputs += [pair for pair in tensors if all(pair[1] is not t for _, t in outputs)]
        numbers = {id(tensor): number for number, (_, tensor) in enumerate(outputs)}
        yield [path, key, tree, [numbers[id(tensor)] for _, tensor in tensors]]


class Call:
    """A call fills in `output_names`, and the result and the updates in `structure`."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        known = _parameter_names(model)
        names = known + [f"input_{i}" for i in range(len(known), len(args))]
        if repeated := kwargs.keys() & names[: len(args)]:
            raise TypeError(f"an example gives {repeated.pop()} twice")
        given = dict(zip(names, args, strict=False))
        given |= {name: kwargs[name] for name in known if name in kwargs} | dict(kwargs)
        self._model, self.arguments, self._positional = model, given, len(args)
        self.inputs: list[tuple[str, torch.Tensor]] = []
        self.output_names: list[str] = []
        self.structure: dict[str, Any] = {
            "positional": list(itertools.takewhile(given.__contains__, names)),
            "arguments": _trees.tree_of(given, "", torch.Tensor, self.inputs),
        }
        for name, tensor in self.inputs:
            if tensor.dtype not in (*ENUMERATIONS, *COMPLEX) or tensor.layout != torch.strided:
                raise TypeError(
                    f"cannot package {name}, a {tensor.layout} tensor of {tensor.dtype}"
                )

    def with_arguments(self, args: Any, kwargs: Mapping[str, Any]) -> "Call":
        return Call(self._model, args, kwargs)

    def __call__(
        self, tensors: Sequence[torch.Tensor], invoke: Callable[..., Any]
    ) -> list[torch.Tensor]:
        """It runs the model as `invoke(model, args, kwargs)`."""
        given = _replaced(self.arguments, iter(tensors))
        containers, values = list(_containers_in(given, ())), list(given.items())
        args = [value for _, value in values[: self._positional]]
        result = invoke(self._model, args, dict(values[self._positional :]))
        outputs: list[tuple[str, torch.Tensor]] = []
        name = "output" if _trees.items_of(result) is None else ""
        try:
            self.structure["result"] = _trees.tree_of(result, name, torch.Tensor, outputs)
        except TypeError as error:
            if "Cache:" not in str(error):
                raise
            advice = "Pass use_cache=False; or, to generate, use lazuli.package_language_model"
            raise TypeError(f"{error}. {advice}") from None
        self.structure["updates"] = [
            update
            for path, container, before in containers
            for update in _updates(path, before, parts_of(container), outputs)
        ]
        self.output_names = [name for name, _ in outputs]
        return [tensor for _, tensor in outputs]
