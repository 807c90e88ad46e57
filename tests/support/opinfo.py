"""Compares one entry of PyTorch's OpInfo database with eager, and observes how it was run."""

import contextlib
import functools
import itertools
import warnings
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import lazuli

DTYPES = {
    name: getattr(torch, name)
    for name in (
        "float32",
        "float64",
        "bfloat16",
        "float16",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    )
}
ENTRIES = {op.full_name: op for op in op_db}
# Their values are whatever was in memory.
_UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


@functools.cache
def core_operators():
    names = set()
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.partition(".")
        if base.startswith("aten::"):
            op = getattr(getattr(torch.ops.aten, base[6:]), overload or "default")
            if torch.Tag.core in op.tags:
                names.add(base)
    return names


@dataclass
class Outcome:
    samples: int = 0
    failure: str | None = None
    fallbacks: set = field(default_factory=set)
    library_calls: set = field(default_factory=set)

    @property
    def status(self):
        if self.failure is not None:
            return "failed"
        return "fallback" if self.fallbacks else "library" if self.library_calls else "generated"


def copied(tree, device):
    """The same tensors, with their strides and shared storages, in new memory on a device."""
    storages = {}

    def copy(value):
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if storage._cdata not in storages:
            data = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage._cdata] = data.to(device, copy=True).untyped_storage()
        twin = torch.empty(0, dtype=value.dtype, device=device)
        twin.set_(storages[storage._cdata], value.storage_offset(), value.shape, value.stride())
        return twin.requires_grad_(value.requires_grad)

    return tree_map(copy, tree, is_leaf=lambda value: isinstance(value, torch.Size))


def _call(function, arguments, gradients):
    torch.manual_seed(0)
    first, args, kwargs = arguments
    result = function(first, *args, **kwargs)
    if not gradients:
        return tree_leaves(result)
    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    inputs = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.requires_grad]
    seeds = [torch.rand(t.shape, dtype=torch.float32).to(t) for t in outputs]
    return list(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True))


def _in_double(arguments):
    def widen(value):
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().double().requires_grad_(value.requires_grad)
        return (
            torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value
        )

    return tree_map(widen, arguments, is_leaf=lambda value: isinstance(value, torch.Size))


def _as_accurate(got, wanted, exact):
    """PyTorch's test for its own compiler: an error against fp64 of at most thrice eager's."""
    if (
        not isinstance(exact, torch.Tensor)
        or exact.shape != wanted.shape
        or not wanted.is_floating_point()
    ):
        return False
    finite = wanted.isfinite()
    if not torch.equal(got[~finite].nan_to_num(0.5), wanted[~finite].nan_to_num(0.5)):
        return False
    ours, eagers = (
        (t[finite].double() - exact[finite]).square().mean().sqrt() for t in (got, wanted)
    )
    rounding = torch.finfo(wanted.dtype).eps * exact[finite].square().mean().sqrt()
    return bool(ours <= 3 * eagers + rounding)


def _moving_strides(tensor):
    return [
        stride
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        if size > 1 and tensor.numel()
    ]


def _compare(actual, expected, exact, *, values):
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted or (got != got and wanted != wanted), f"{got!r}, not {wanted!r}"
            continue
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), "dtype or shape differs"
        assert _moving_strides(got) == _moving_strides(wanted), (
            f"strides {got.stride()}, not {wanted.stride()}"
        )
        got, wanted = got.detach().cpu(), wanted.detach()
        try:
            if values:
                torch.testing.assert_close(got, wanted, equal_nan=True)
        except AssertionError:
            if not _as_accurate(got, wanted, exact(position)):
                raise


class _Observer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.saw_complex = set(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(func._schema.name)
        leaves = tree_leaves((args, result))
        self.saw_complex |= any(torch.is_tensor(t) and t.is_complex() for t in leaves)
        return result


def core_entries():
    """Those named after a core operator, and enough others to reach the rest of those operators."""
    chosen = [name for name, op in ENTRIES.items() if f"aten::{op.aten_name}" in core_operators()]
    missing = core_operators() - {f"aten::{ENTRIES[name].aten_name}" for name in chosen}
    for name, op in ENTRIES.items():
        if not name.startswith("nn.functional.") or name in chosen:
            continue
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            sample = next(iter(op.sample_inputs("cpu", torch.float32, requires_grad=True)))
            with _Observer() as mode:
                _call(op.op, _arguments(sample), gradients=True)
            if mode.operators & missing or "aten::convolution" in mode.operators:
                chosen.append(name)
                missing -= mode.operators
    return chosen


def _check_sample(op, function, arguments, gradients, outcome):
    if any(torch.is_tensor(t) and t.layout != torch.strided for t in tree_leaves(arguments)):
        return
    try:
        expected = _call(function, copied(arguments, "cpu"), gradients)
    except Exception:
        return
    if any(torch.is_tensor(t) and t.layout != torch.strided for t in expected):
        return

    def exact(position):
        try:
            return _call(function, _in_double(copied(arguments, "cpu")), gradients)[
                position
            ].detach()
        except Exception:
            return None

    outcome.samples += 1
    on_device = copied(arguments, "lazuli")
    if op.name == "tensor_split":  # Its indices must stay on the CPU.
        on_device = (on_device[0], arguments[1], on_device[2])
    lazuli.metrics.reset()
    actual = _call(function, on_device, gradients)
    lazuli.sync()
    fallbacks = set(lazuli.metrics.fallbacks())
    outcome.fallbacks |= fallbacks
    outcome.library_calls |= set(lazuli.metrics.library_calls())
    assert lazuli.metrics.counter("replays") == 0, "generated code gave up, and ATen replayed it"
    _compare(actual, expected, exact, values=not op.name.startswith(_UNINITIALISED))
    assert "lazuli::compile" not in fallbacks, "the trace did not compile"
    if core := {name for name in fallbacks if name.rstrip("_") in core_operators()}:
        with _Observer() as mode:
            _call(function, copied(arguments, "cpu"), gradients)
        assert mode.saw_complex, f"core operator fell back: {', '.join(sorted(core))}"


def _spread(items, most):
    items = list(items)
    return (
        items
        if most is None or len(items) <= most
        else [items[i * len(items) // most] for i in range(most)]
    )


def _arguments(sample):
    return sample.input, sample.args, sample.kwargs


def _check_values(op, dtype, gradients, most, outcome):
    samples = _spread(op.sample_inputs("cpu", dtype, requires_grad=gradients), most)
    for sample in samples:
        _check_sample(op, op.op, _arguments(sample), gradients, outcome)
    if dtype != torch.float32 or gradients:
        return
    for sample in samples if outcome.samples else []:
        if not op.name.startswith("as_strided"):
            _check_sample(op, op.op, _arguments(sample.noncontiguous()), False, outcome)
        if op.inplace_variant is not None and not sample.broadcasts_input:
            _check_sample(op, op.inplace_variant, _arguments(sample), False, outcome)
    for sample in _spread(samples if op.supports_out else [], 4):
        try:
            result = op(copied(sample.input, "cpu"), *sample.args, **sample.kwargs)
        except Exception:
            continue
        out = tree_map_only(
            torch.Tensor, torch.zeros_like, tuple(result) if isinstance(result, tuple) else result
        )
        _check_sample(
            op, op.op, (sample.input, sample.args, sample.kwargs | {"out": out}), False, outcome
        )


def _raised(op, arguments, device):
    try:
        _call(op.op, copied(arguments, device), False)
        lazuli.sync()
    except Exception as error:
        return type(error).__name__
    return "nothing"


def _check_errors(op, most, outcome):
    for error_input in _spread(op.error_inputs("cpu"), most):
        arguments = _arguments(error_input.sample_input)
        if any(torch.is_tensor(t) and not t.is_cpu for t in tree_leaves(arguments)):
            continue
        outcome.samples += 1
        wanted, got = (_raised(op, arguments, device) for device in ("cpu", "lazuli"))
        assert got == wanted, f"raised {got}, not {wanted}"


def checks_of(op):
    """The names of the checks that apply to an entry: dtypes, `gradients` and `errors`."""
    names = [name for name, dtype in DTYPES.items() if op.supports_dtype(dtype, "cpu")]
    has_gradients = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    extras = itertools.compress(
        ["gradients", "errors"], [has_gradients, op.error_inputs_func is not None]
    )
    return [*names, *extras]


def check(name, kind, most=None):
    """Runs one check of one entry, on at most `most` of its samples."""
    op, outcome = ENTRIES[name], Outcome()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            if kind == "errors":
                _check_errors(op, most, outcome)
            else:
                _check_values(
                    op, DTYPES.get(kind, torch.float32), kind == "gradients", most, outcome
                )
    except Exception as error:
        outcome.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
    return outcome
