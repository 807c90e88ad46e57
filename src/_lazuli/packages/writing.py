"""`lazuli.package`: checks its arguments, traces the examples, and writes the file."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from _lazuli import _C
from _lazuli.packages.calls import Call, callable_of
from _lazuli.packages.examples import traced_examples
from _lazuli.packages.files import replacing

_MOST_THREADS = 1024  # As the runtime allows.


def _arguments_of(example: Any) -> tuple[Any, Mapping[str, Any]]:
    if isinstance(example, Mapping):
        return (), example
    if not isinstance(example, tuple | list):
        raise TypeError(
            "each example must be a tuple of arguments or a dict of keyword arguments, as in "
            f"[(x,)], but one is a {type(example).__name__}"
        )
    return example, {}


def _arguments_in(examples: Iterable[Any] | None, model: Any) -> list[Any]:
    if examples is None and isinstance(model, ExportedProgram) and model.example_inputs:
        arguments = [model.example_inputs]
    elif isinstance(examples, Iterable) and not isinstance(examples, torch.Tensor | Mapping):
        arguments = [_arguments_of(example) for example in examples]
    else:
        raise TypeError(f"examples must be a list, as in [(x,)], not a {type(examples).__name__}")
    if not arguments:
        raise ValueError("a package needs at least one example")
    return arguments


def _distinct_calls(function: Any, arguments: list[Any]) -> list[Call]:
    calls: dict[Any, Call] = {}
    for args, kwargs in arguments:
        call = Call(function, args, kwargs)
        first = calls.setdefault(tuple((t.dtype, t.shape) for _, t in call.inputs), call)
        if repr(first.structure["arguments"]) != repr(call.structure["arguments"]):
            raise ValueError(
                "two examples have tensors of the same shapes and types but differ otherwise, "
                "and a package is told only its tensors: make the difference a tensor"
            )
    return list(calls.values())


def write(
    model: Any,
    examples: Iterable[Any] | None,
    path: str | os.PathLike[str],
    targets: str | Iterable[str] | None,
    threads: int | None,
) -> None:
    names = (
        [targets] if isinstance(targets, str) else list(["host"] if targets is None else targets)
    )
    if not names:
        raise ValueError("a package needs at least one target")
    for name in names:
        _C.check_package_target(str(name))
    threads = torch.get_num_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= _MOST_THREADS:
        raise ValueError(f"threads must be from 1 to {_MOST_THREADS}, not {threads}")
    function = callable_of(model)
    calls = _distinct_calls(function, _arguments_in(examples, model))
    with replacing(path) as file:
        graphs, held = traced_examples(function, calls)
        memory = [(name, tensor.data_ptr(), tensor.nbytes) for name, tensor in held]
        if cause := _C.write_package(file.fileno(), graphs, memory, names, threads):
            raise OSError(cause, os.strerror(cause), os.fsdecode(path))
