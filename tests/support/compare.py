"""Ways to run one program in eager and in Lazuli, and to compare the two."""

import contextlib
import functools
import os
import pathlib
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

import lazuli
from _lazuli import _C

ROOT = pathlib.Path(__file__).parents[2]
WIDTHS = [bits for bits in (128, 256, 512) if bits <= _C.host_vector_bits()]
count = lazuli.metrics.counter
compile_with_lazuli = functools.partial(torch.compile, backend="lazuli")


def error_scales(wanted):
    """What each element's error is measured in: its own size, but at least the usual one.

    A small element may be a difference of usual ones. The usual size is the upper quartile of those
    that are not zero, which outliers cannot raise and a ReLU's dead half cannot lower.
    """
    sizes = wanted.detach().double().nan_to_num(0, 0, 0).abs()
    nonzero = sizes[sizes > 0]
    if len(nonzero) == 0:
        return sizes
    return sizes.clamp(min=nonzero.kthvalue(1 + 3 * (len(nonzero) - 1) // 4).values)


def assert_same(actual, expected, tolerance=1e-4):
    """A float may be off by `tolerance` of its error scale; all else must be equal."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        got, wanted = got.detach().cpu(), wanted.detach()
        if wanted.is_floating_point() and (got.shape, got.dtype) == (wanted.shape, wanted.dtype):
            near = (got.double() - wanted.double()).abs() <= tolerance * error_scales(wanted)
            got = torch.where(near, wanted, got)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def check_on_device(program, tolerance=1e-4):
    """Runs `program(device)` on both devices, from the same seed."""
    results = []
    for device in ("cpu", "lazuli"):
        torch.manual_seed(0)
        results.append(program(device))
    assert_same(results[1], results[0], tolerance)
    return results[1]


def check_compiled(program, tolerance=1e-4):
    """Runs `program(compile)` with and without compiling, from the same seed."""
    results = []
    for compile in (lambda function, **_: function, compile_with_lazuli):
        torch.manual_seed(0)
        results.append(program(compile))
    assert_same(results[1], results[0], tolerance)
    assert count("executions") > 0
    return results[1]


@contextlib.contextmanager
def using_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def assuming_cache(size):
    """Plans for a second-level cache of this many bytes, or for the host's if 0."""
    _C.clear_trace_cache()
    _C.assume_cache_bytes(size)
    try:
        yield
    finally:
        _C.assume_cache_bytes(0)
        _C.clear_trace_cache()


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def cutting_every(calls):
    """Cuts each step into pieces of this many calls, or where it would be cut anyway if 0."""
    _C.clear_trace_cache()
    _C.force_cuts(calls)
    try:
        yield
    finally:
        _C.force_cuts(0)
        _C.clear_trace_cache()


def cases(module, prefix):
    """Runs a test once for each function of `module` whose name starts so, given as `case`."""
    names = [name for name in vars(module) if name.startswith(prefix)]
    return pytest.mark.parametrize("case", [getattr(module, name) for name in names], ids=names)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun():
    """Python's arguments for two processes on loopback."""
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return "-m", "torch.distributed.run", "--nproc-per-node=2", *address


def run_command(*arguments, **environment):
    """Runs Python with these arguments, in the repository's root."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )


def printed(*arguments, **environment):
    result = run_command(*arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start_python(source, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out.strip()


def run_python(source, **environment):
    return output_of(start_python(source, **environment))
