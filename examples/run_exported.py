"""Runs what `lazuli.export_stablehlo` wrote, with JAX alone.

python examples/run_exported.py FOLDER INPUTS.npz OUTPUTS.npz
"""

import functools
import json
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import refine_polymorphic_shapes
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

ERRORS = {"IndexError": IndexError, "RuntimeError": RuntimeError}


def refined(artifact: bytes, shapes: Sequence[Sequence[int]]) -> bytes:
    """The module for arguments of these shapes. It raises if they fail one of its assertions."""
    stablehlo.register_stablehlo_passes()
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        types = ",".join(
            str(ir.RankedTensorType.get(list(shape), argument.type.element_type))
            for argument, shape in zip(
                ir.SymbolTable(module.operation)["main"].arguments, shapes, strict=True
            )
        )
        pipeline = f"builtin.module(stablehlo-refine-arguments{{types={types}}})"
        passmanager.PassManager.parse(pipeline).run(module.operation)
        return refine_polymorphic_shapes(mlir.module_to_bytecode(module))


def check(array: np.ndarray, entry: dict[str, Any]) -> None:
    """All but the dynamic sizes, which the program checks."""
    fits = array.ndim == len(entry["shape"]) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(array.shape, entry["shape"], strict=True)
    )
    if not fits or array.dtype != entry["dtype"]:
        raise ValueError(f"expected {entry}, not {array.dtype} of shape {array.shape}")


def load(folder: pathlib.Path) -> Callable[..., list[np.ndarray]]:
    manifest = json.loads((folder / "manifest.json").read_text())
    version = manifest["format_version"]
    if version not in (1, 2, 3):
        raise ValueError(f"{folder} has format version {version}, not 1, 2 or 3")
    jax.config.update("jax_enable_x64", True)
    device = jax.local_devices()[0]
    program = (folder / "program.mlirbc").read_bytes()
    size_checks = (folder / "sizes.mlirbc").read_bytes() if "sizes" in manifest else b""
    stored = np.load(folder / "weights.npz")
    weights = [
        jax.device_put(stored[f"arr_{i}"].view(weight["dtype"]), device)
        for i, weight in enumerate(manifest["weights"])
    ]

    @functools.lru_cache(64)
    def compiled(*shapes: tuple[int, ...]) -> Any:
        fixed = program
        if size_checks:
            refined(size_checks, shapes)
            fixed = refined(program, [*(weight.shape for weight in weights), *shapes])
        return device.client.compile_and_load(fixed, [device], xla_client.CompileOptions())

    def run(**inputs: np.ndarray) -> list[np.ndarray]:
        names = [entry["name"] for entry in manifest["inputs"]]
        if inputs.keys() != set(names):
            raise TypeError(f"the program takes {names}, not {list(inputs)}")
        for entry in manifest["inputs"]:
            check(inputs[entry["name"]], entry)
        given = [jax.device_put(inputs[name], device) for name in names]
        outputs = compiled(*(array.shape for array in given)).execute(weights + given)
        if "checks" in manifest and (failed := int(outputs.pop())):
            entry = manifest["checks"][failed - 1]
            raise ERRORS[entry["error"]](entry["message"])
        return [np.asarray(output) for output in outputs]

    return run


if __name__ == "__main__":
    folder, inputs, outputs = sys.argv[1:]
    np.savez(outputs, *load(pathlib.Path(folder))(**np.load(inputs)))
