"""`lazuli.package`: checks its arguments, traces the examples, and writes the file."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from _lazuli import _C
from _lazuli.packages.calls import Call, callable_of
from _lazuli.packages.covering import Family
from _lazuli.packages.examples import traced_examples
from _lazuli.packages.files import replacing
from _lazuli.packages.grids import Grid, Point, grids_of
from _lazuli.packages.progress import progress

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


class Options:
    def __init__(self, targets: str | Iterable[str] | None, threads: int | None) -> None:
        targets = "host" if targets is None else targets
        self.targets = [targets] if isinstance(targets, str) else list(targets)
        if not self.targets:
            raise ValueError("a package needs at least one target")
        for name in self.targets:
            _C.check_package_target(str(name))
        self.threads = torch.get_num_threads() if threads is None else operator.index(threads)
        if not 1 <= self.threads <= _MOST_THREADS:
            raise ValueError(f"threads must be from 1 to {_MOST_THREADS}, not {threads}")


def _add_example(families: list[Family], call: Call, grid: Grid) -> tuple[int, Point]:
    def types(call: Call) -> list[torch.dtype]:
        return [tensor.dtype for _, tensor in call.inputs]

    point = grid.point_of(call)
    for number, family in enumerate(families):
        if types(family.call) != types(call) or not family.grid.may_meet(grid):
            continue
        is_alike = repr(family.call.structure["arguments"]) == repr(call.structure["arguments"])
        if not is_alike or family.grid != grid:
            raise ValueError(
                "two examples have tensors of the same shapes and types but differ otherwise, "
                "and a package is told only its tensors: make the difference a tensor"
            )
        family.examples.append(point)
        return number, point
    families.append(Family(call, grid, [point]))
    return len(families) - 1, point


def write(
    model: Any,
    examples: Iterable[Any] | None,
    path: str | os.PathLike[str],
    options: Options,
    dynamic_shapes: Any,
    language: _C.PackageLanguage | None = None,
) -> None:
    function = callable_of(model)
    calls = [Call(function, args, kwargs) for args, kwargs in _arguments_in(examples, model)]
    families: list[Family] = []
    pairs = zip(calls, grids_of(calls, model, dynamic_shapes), strict=True)
    listed = dict.fromkeys(_add_example(families, call, grid) for call, grid in pairs)
    with replacing(path) as file:
        traced = traced_examples(function, families)
        signatures = [(number, traced.rows[number][point]) for number, point in listed]
        memory = [(name, tensor.data_ptr(), tensor.nbytes) for name, tensor in traced.held]
        try:
            writer = _C.package_writer(
                file.fileno(),
                traced.families,
                signatures,
                memory,
                language,
                options.targets,
                options.threads,
            )
            with progress(writer.plans, "planning") as bar:
                while count := writer.advance():
                    bar.update(count)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fsdecode(path)) from None
