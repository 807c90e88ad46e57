"""`torch_xla.stablehlo`."""

import os
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from _lazuli.compat.unsupported import refusal
from _lazuli.export.program import export
from _lazuli.export.source import user_inputs
from _lazuli.fx.operators import SYMBOLIC
from _lazuli.xla import pjrt

__all__ = ["StableHLOGraphModule", "exported_program_to_stablehlo", "save_as_stablehlo"]


def _by_path(arguments: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(arguments)[0]}


class StableHLOGraphModule:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._exported = export(program)
        self._out_spec = program.call_spec.out_spec
        examples = tree_unflatten(user_inputs(program), program.call_spec.in_spec)
        self._names = program.module_call_graph[0].signature.forward_arg_names
        self._positional = len(examples[0])
        self._examples = self._bound(*examples)
        self._run: Any = None

    def _bound(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The program does not know the order in which the model declares two keywords."""
        names = self._names or [f"args_{i}" for i in range(self._positional)]
        most = len(names) if len(names) == self._positional + 1 else self._positional
        if len(args) > most or kwargs.keys() & names[: len(args)]:
            raise TypeError(f"the program takes {names}, the first {most} of them by position")
        return _by_path(dict(zip(names, args, strict=False)) | kwargs)

    def _tensors(self, given: dict[str, Any]) -> list[torch.Tensor]:
        """In the program's order. All other arguments were fixed when it was exported."""
        if given.keys() != self._examples.keys():
            raise TypeError(f"the program takes {list(self._examples)}, not {list(given)}")
        for path, example in self._examples.items():
            if torch.is_tensor(example) != torch.is_tensor(given[path]):
                raise TypeError(f"{path} cannot be a {type(given[path]).__name__}")
            if not torch.is_tensor(example) and repr(given[path]) != repr(example):
                raise ValueError(f"{path} was exported as {example!r}, not {given[path]!r}")
        return [given[path] for path, x in self._examples.items() if torch.is_tensor(x)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the StableHLO itself, on XLA. It takes and returns what the model does."""
        self._run = self._run or self._exported.load()
        outputs = iter(self._run(self._tensors(self._bound(args, kwargs))))

        def result(example: Any) -> Any:
            if torch.is_tensor(example):
                return next(outputs).to("lazuli")
            return next(outputs).item() if isinstance(example, SYMBOLIC) else example

        return tree_unflatten(map(result, self._exported.results), self._out_spec)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        return self._exported.text

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        return pjrt.portable_artifact(self._exported.text)[0]

    def save(self, directory_path: str | os.PathLike[str]) -> None:
        self._exported.save(directory_path)


def exported_program_to_stablehlo(
    exported_model: torch.export.ExportedProgram, options: None = None
) -> StableHLOGraphModule:
    if options is not None:
        raise NotImplementedError(refusal("StableHLOExportOptions"))
    return StableHLOGraphModule(exported_model)


def save_as_stablehlo(
    exported_model: torch.export.ExportedProgram, stablehlo_dir: str, options: None = None
) -> None:
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir)
