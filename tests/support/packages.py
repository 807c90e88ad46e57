"""Runs packages from C, on emulated processors."""

import fcntl
import functools
import io
import math
import os
import subprocess
from typing import NamedTuple

import torch

import lazuli_runtime
from support.compare import ROOT

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_QEMU_ARM = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
ARM_CPUS = ("cortex-a53", "neoverse-n1")  # Without and with dotprod.


class Emulated(NamedTuple):
    target: str
    calls: list[dict[str, torch.Tensor]]


def compile_c(source, program, prefix, compiler="cc"):
    """As the manual says to, with pkg-config."""
    flags = subprocess.check_output(
        ["pkg-config", "--cflags", "--libs", f"{prefix}/lib/pkgconfig/lazuli.pc"], text=True
    )
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([compiler, *strict, source, "-o", program, *flags.split()], check=True)


@functools.cache
def _runner(architecture):
    """Built again only when a source has changed, and by one of the tests' processes."""
    folder = ROOT / "build" / f"runtime-{architecture}"
    folder.mkdir(parents=True, exist_ok=True)
    program, source = folder / "run_package", ROOT / "tests/support/run_package.c"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        parts = ("base", "observe", "plan", "executor", "package")
        sources = [source, *(path for part in parts for path in (ROOT / "csrc" / part).rglob("*"))]
        if program.exists() and all(p.stat().st_mtime < program.stat().st_mtime for p in sources):
            return program
        prefix = lazuli_runtime.prefix()
        if architecture == "aarch64":
            environment = os.environ | {"CXX": "ccache aarch64-linux-gnu-g++"}
            subprocess.run([ROOT / "scripts/build_runtime.sh", folder], env=environment, check=True)
            prefix = folder
        compile_c(source, program, prefix, f"{architecture}-linux-gnu-gcc")
    return program


def on_arm(source, program):
    """Compiles a C program for AArch64, and returns the command that runs it."""
    compile_c(source, program, _runner("aarch64").parent, "aarch64-linux-gnu-gcc")
    return [*_QEMU_ARM, program]


def emulated(path, *inputs, cpu="neoverse-n1", threads=2, calls=1, signature=0, page_bytes=4096):
    """Each call has the same inputs. Raises RuntimeError with the runtime's last error."""
    command = [*_QEMU_ARM, "-p", page_bytes] if cpu in ARM_CPUS else ["qemu-x86_64"]
    command += ["-cpu", cpu, _runner(command[0].removeprefix("qemu-"))]
    data = b"".join(x.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for x in inputs)
    result = subprocess.run(
        [*map(str, [*command, path, threads, calls, signature])],
        input=data * calls,
        capture_output=True,
        timeout=600,
    )
    if result.returncode != 0:
        raise RuntimeError(f"status {result.returncode}: {result.stderr.decode()}")
    lines = [line.split() for line in result.stderr.decode().splitlines()]
    stream = io.BytesIO(result.stdout)

    def read(code, bits, *shape):
        dtype = getattr(torch, _KINDS[code] + str(bits)) if code in _KINDS else torch.bool
        raw = bytearray(stream.read(math.prod(shape) * bits // 8))
        return torch.frombuffer(raw, dtype=dtype).view(shape)

    outputs = [line[1:] for line in lines if line[0] == "output"]
    return Emulated(
        next(line[1] for line in lines if line[0] == "target"),
        [{name: read(*map(int, rest)) for name, *rest in outputs} for _ in range(calls)],
    )
