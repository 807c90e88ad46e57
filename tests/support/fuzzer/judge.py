"""Decides whether Lazuli ran a program rightly."""

import dataclasses
import itertools
import pathlib
import re
import tempfile

import torch

import lazuli
from support import packages
from support.compare import precision, using_threads
from support.fuzzer.rounding import Reference

# A weight is packed once it has been seen unchanged, so the third call takes another path.
_MULTIPLIES = re.compile(r"conv|linear|@|einsum")
# The front ends that run a package, with its target.
PACKAGED = {"packaged": "host", "sized": "host", "x86-64-v3": "x86-64-v3", "aarch64": "aarch64"}


class EagerRefuses(Exception):
    """Eager raises, PyTorch's tracing departs from eager, a capture meets a host read, or a
    package an operator that only ATen runs."""


def _compiled(program, backend):
    torch.compiler.reset()
    return torch.compile(program.function(), backend=backend)


def _type_difference(actual, expected):
    for name, wanted in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    return None


def _value_difference(actual, expected):
    for name, wanted in expected.items():
        if not torch.equal(actual[name].cpu(), wanted):
            return f"{name} is\n{actual[name].cpu()}\nnot\n{wanted}"
    return None


def _memory_difference(actual, expected):
    for name, wanted in expected.items():
        layouts = [(t.stride(), t.storage_offset()) for t in (actual[name], wanted)]
        if layouts[0] != layouts[1]:
            return f"{name} is laid out as {layouts[0]}, not {layouts[1]}"
    for a, b in itertools.combinations(expected, 2):
        if len({torch._C._is_alias_of(run[a], run[b]) for run in (actual, expected)}) > 1:
            return f"{a} and {b} do not share memory as in eager"
    return None


def _tracing_keeps(program, expected):
    try:
        traced = next(program.runs(_compiled(program, "aot_eager")))
    except Exception:
        return False
    return not (_type_difference(traced, expected) or _value_difference(traced, expected))


def _replayed(program):
    """The results of a replay, on other tensors than the capture had."""
    step = lazuli.capture(program.with_gradients(program.function(sync=lazuli.sync), "lazuli"))
    try:
        step(**program.placed_operands("lazuli"))
    except RuntimeError as error:
        if "cannot capture this call" in str(error):
            raise EagerRefuses from error
        raise
    before = lazuli.metrics.counter("captured_calls")
    for _ in range(2):  # A process's first use of an operator may set something up.
        results = step(**program.placed_operands("lazuli"))
        if lazuli.metrics.counter("captured_calls") > before:
            return results
    raise AssertionError("its Python ran again")


def _packaged(program, front_end):
    """The first operand is the input. The others are weights, or state if they are written."""
    operands = program.placed_operands()
    given = dict(itertools.islice(operands.items(), 1))
    function, target = program.function(), PACKAGED[front_end]
    options = {"targets": target}
    if front_end == "sized":  # Its plan is then one row among those of the sizes around.
        options["dynamic_shapes"] = {
            name: {0: torch.export.Dim("n", min=max(len(x) - 1, 0), max=len(x) + 2)}
            for name, x in given.items()
            if x.dim()
        }
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "program.lazuli")
        try:
            lazuli.package(lambda **x: function(**operands | x), [given], path, **options)
        except ValueError as error:
            if "only ATen can run" in str(error):
                raise EagerRefuses from error
            raise
        if target == "aarch64":
            return packages.emulated(path, *given.values()).calls[0]
        return lazuli.load(path, threads=torch.get_num_threads())(**given)


def _our_runs(program, front_end):
    calls = 3 if program.dtype and _MULTIPLIES.search(program.source) else 1
    if front_end == "captured":
        yield _replayed(program)
        return
    if front_end in PACKAGED:
        yield _packaged(program, front_end)
        return
    if front_end == "compiled":
        yield from itertools.islice(program.runs(_compiled(program, "lazuli")), calls)
        return
    for results in itertools.islice(
        program.runs(program.function(sync=lazuli.sync), "lazuli"), calls
    ):
        lazuli.sync()
        yield results


def _left_to_aten():
    replays = 0 if lazuli.config.backend == "aten" else lazuli.metrics.counter("replays")
    return replays, lazuli.metrics.fallbacks()


def _fault(program, front_end, threads, expected, reference):
    before = _left_to_aten()
    try:
        with using_threads(threads):
            runs = list(_our_runs(program, front_end))
    except EagerRefuses:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if _left_to_aten() != before:
        return f"ATen ran a part of it: {lazuli.metrics.fallbacks()}"
    for number, actual in enumerate(runs):
        fault = _type_difference(actual, expected)
        if reference:
            fault = fault or reference.difference(actual)
        else:
            fault = fault or _value_difference(actual, expected)
            if front_end in ("device", "sharded", "captured"):
                fault = fault or _memory_difference(actual, expected)
        if fault:
            return f"call {number}: {fault}"
    return None


def difference(program, front_end, threads):
    """How Lazuli departs from eager on this program, or None."""
    if front_end in PACKAGED:
        program = dataclasses.replace(program, trains=False)
    with using_threads(1), precision(program.precision):
        try:
            expected = next(program.runs(program.function()))
            reference = Reference(program, expected) if program.dtype else None
        except Exception as error:
            raise EagerRefuses from error
        fault = _fault(program, front_end, threads, expected, reference)
        is_traced = front_end == "compiled"
        if fault and is_traced and not reference and not _tracing_keeps(program, expected):
            raise EagerRefuses
        return fault
