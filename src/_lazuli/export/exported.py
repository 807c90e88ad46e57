"""An exported program: how it is saved, and run. docs/xla.md has the format."""

import functools
import json
import os
import pathlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from _lazuli.export.refine import refined
from _lazuli.xla import pjrt

# Each holds memory of its own, and a server may see any number of shapes.
_KEPT_EXECUTABLES = 64
_ERRORS = {"IndexError": IndexError, "RuntimeError": RuntimeError}


def described(name: str, tensor: Any) -> dict[str, Any]:
    """A dynamic size is given as its formula."""
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}


def _fits(tensor: torch.Tensor, entry: dict[str, Any]) -> bool:
    given = described(entry["name"], tensor)
    sizes = zip(given["shape"], entry["shape"], strict=True)
    return (given["dtype"], tensor.dim()) == (entry["dtype"], len(entry["shape"])) and all(
        isinstance(wanted, str) or size == wanted for size, wanted in sizes
    )


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    array = tensor.detach().cpu().resolve_conj().contiguous()
    # NumPy's format has no bfloat16.
    return (array.view(torch.uint16) if array.dtype == torch.bfloat16 else array).numpy()


def _uploaded(tensor: torch.Tensor) -> Any:
    pjrt.device()  # NumPy learns of bfloat16 from JAX.
    return pjrt.put(_bytes_of(tensor).view(described("", tensor)["dtype"]))


def _downloaded(array: Any) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    pjrt.download(array, tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


@dataclass
class Exported:
    """The module's arguments are the weights, then the inputs."""

    text: str
    weights: dict[str, torch.Tensor]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    # An example of each of the program's results. Those that are constants are not outputs.
    results: list[Any]
    # If there are any, the module's last result is the number of the first that failed, or 0.
    checks: list[dict[str, str]]
    # The dynamic sizes, and a module that takes the inputs and only checks those.
    sizes: list[dict[str, Any]] = field(default_factory=list)
    size_checks: str = ""

    def _compiler(self) -> Callable[..., Any]:
        """From the shapes of the inputs to an executable."""
        if not self.sizes:
            executable = pjrt.compile(self.text)
            return lambda *shapes: executable
        checks, program = (pjrt.portable_artifact(t)[0] for t in (self.size_checks, self.text))

        @functools.lru_cache(_KEPT_EXECUTABLES)
        def compile_for(*shapes: torch.Size) -> Any:
            refined(checks, shapes)
            weights = [weight.shape for weight in self.weights.values()]
            return pjrt.compile(refined(program, [*weights, *shapes]))

        return compile_for

    def load(self) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
        """The module, compiled by XLA, as a function of its inputs."""
        compile_for = self._compiler()
        weights = list(map(_uploaded, self.weights.values()))

        def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            given = [described(e["name"], t) for e, t in zip(self.inputs, inputs, strict=True)]
            if not all(map(_fits, inputs, self.inputs)):
                raise ValueError(f"the program was exported for {self.inputs}, not {given}")
            executable = compile_for(*(tensor.shape for tensor in inputs))
            arrays = executable.execute(weights + list(map(_uploaded, inputs)))
            if self.checks and (failed := int(arrays.pop())):
                check = self.checks[failed - 1]
                raise _ERRORS[check["error"]](check["message"])
            return list(map(_downloaded, arrays))

        return run

    def save(self, folder: str | os.PathLike[str]) -> None:
        artifact, version = pjrt.portable_artifact(self.text)
        manifest = {
            # The oldest that can hold the program, so that older loaders run what they can.
            "format_version": 3 if self.checks else 2 if self.sizes else 1,
            "stablehlo_version": version,
            "weights": [described(*item) for item in self.weights.items()],
            "inputs": self.inputs,
            "outputs": self.outputs,
        }
        if self.checks:
            manifest["checks"] = self.checks
        os.makedirs(folder, exist_ok=True)
        # An earlier export in the folder stays whole until this one is.
        with tempfile.TemporaryDirectory(dir=folder) as name:
            draft = pathlib.Path(name)
            np.savez(draft / "weights.npz", *map(_bytes_of, self.weights.values()))
            (draft / "program.mlirbc").write_bytes(artifact)
            if self.sizes:
                manifest["sizes"] = self.sizes
                (draft / "sizes.mlirbc").write_bytes(pjrt.portable_artifact(self.size_checks)[0])
            (draft / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
            for file in sorted(draft.iterdir(), reverse=True):
                file.replace(pathlib.Path(folder, file.name))
        if not self.sizes:
            pathlib.Path(folder, "sizes.mlirbc").unlink(missing_ok=True)
