"""Runs what `lazuli.export_stablehlo` wrote, with JAX alone.

python examples/run_exported.py FOLDER INPUTS.npz OUTPUTS.npz
"""

import json
import pathlib
import sys
from collections.abc import Callable

import jax
import numpy as np
from jaxlib import xla_client


def load(folder: pathlib.Path) -> Callable[..., list[np.ndarray]]:
    manifest = json.loads((folder / "manifest.json").read_text())
    if manifest["format_version"] != 1:
        raise ValueError(f"{folder} has format version {manifest['format_version']}, not 1")
    jax.config.update("jax_enable_x64", True)
    device = jax.local_devices()[0]
    program = device.client.compile_and_load(
        (folder / "program.mlirbc").read_bytes(), [device], xla_client.CompileOptions()
    )
    stored = np.load(folder / "weights.npz")
    weights = [
        jax.device_put(stored[f"arr_{i}"].view(weight["dtype"]), device)
        for i, weight in enumerate(manifest["weights"])
    ]

    def run(**inputs: np.ndarray) -> list[np.ndarray]:
        given = [jax.device_put(inputs[entry["name"]], device) for entry in manifest["inputs"]]
        return [np.asarray(output) for output in program.execute(weights + given)]

    return run


if __name__ == "__main__":
    folder, inputs, outputs = sys.argv[1:]
    np.savez(outputs, *load(pathlib.Path(folder))(**np.load(inputs)))
