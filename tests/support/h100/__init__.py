"""What XLA would launch on an H100. Its CUDA plugin compiles for one that is only described."""

import functools
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from _lazuli.xla import pjrt
from support.compare import ROOT

HERE, TOOLS = Path(__file__).parent, ROOT / "build" / "h100"
# The plugin, PJRT's header, and the assembler and math library of the CUDA in h100.txtpb.
PACKAGES = (
    *("jax-cuda13-pjrt==0.11.2", "xla-cpu-pjrt==0.0.1"),
    *("nvidia-cuda-nvcc==13.0.88", "nvidia-nvvm==13.0.88"),
)
FLAGS = f"--xla_gpu_cuda_data_dir={TOOLS}/nvidia/cu13 --xla_gpu_autotune_level=0 " + " ".join(
    f"--{name}={value}".lower() for name, value in pjrt.OPTIONS
)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)(.*)", re.M)


class Launch(NamedTuple):
    kind: str  # A fusion's name without its number, or a library's function.
    results: str
    bytes: float  # Of its operands and results.


@functools.cache
def _compiler():
    """The command. The first call installs it, and leaves `compile` only once all is there."""
    if not (TOOLS / "compile").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", TOOLS, *PACKAGES], check=True)
        headers, source = next(TOOLS.rglob("pjrt_c_api.h")).parent, HERE / "compile_offline.cpp"
        subprocess.run(
            ["g++", "-std=c++20", "-I", headers, source, "-o", TOOLS / "compile"], check=True
        )
    return [TOOLS / "compile", next(TOOLS.rglob("xla_cuda_plugin.so")), HERE / "h100.txtpb"]


def optimized(stablehlo):
    """XLA's final HLO."""
    libraries = ":".join(map(str, Path(torch.__file__).parents[1].glob("nvidia/*/lib")))
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program.mlir")
        program.write_text(stablehlo)
        settings = {"XLA_FLAGS": f"--xla_dump_to={folder} {FLAGS}", "LD_LIBRARY_PATH": libraries}
        done = subprocess.run(
            [*_compiler(), program], capture_output=True, text=True, env=os.environ | settings
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return next(Path(folder).glob("*after_optimizations.txt")).read_text()


def _bytes_of(element, shape):
    bits = 8 if element == "pred" else int(re.search(r"\d+", element)[0])
    return bits / 8 * math.prod(map(int, filter(None, shape.split(","))))


def launches(stablehlo):
    sizes, found = {}, []
    entry = optimized(stablehlo).split("\nENTRY")[1]
    for name, types, op, operands, rest in _INSTRUCTION.findall(entry):
        assert op not in ("while", "conditional", "call"), "what runs inside it is not counted"
        # The bytes in a library call's results are its workspace.
        is_library = op == "custom-call" or "kind=kCustom" in rest
        sizes[name] = [
            0 if is_library and element in ("s8", "u8") else _bytes_of(element, shape)
            for element, shape in re.findall(r"(\w+)\[([\d,]*)\]", types)
        ]
        if op not in ("fusion", "custom-call", "copy"):
            continue
        read = (sizes[x][int(i or 0)] for x, i in re.findall(r"(%[\w.-]+)(?:#(\d+))?", operands))
        target = re.search(r'custom_call_target="(.*?)"', rest)
        kind = target[1] if target else re.sub(r"[%.]\d*", "", name)
        found.append(Launch(kind, types, sum(sizes[name]) + sum(read)))
    return found


def traffic(found):
    return sum(launch.bytes for launch in found)
