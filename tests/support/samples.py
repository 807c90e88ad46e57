"""Compares one sample from PyTorch's test databases with eager, and observes how it was run."""

import contextlib
import functools
import warnings
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import lazuli

NO_SAMPLES = "no sample was compared"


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
            return "unchecked" if self.failure == NO_SAMPLES else "failed"
        return "fallback" if self.fallbacks else "library" if self.library_calls else "generated"


@contextlib.contextmanager
def recording():
    """The outcome of the check inside. It fails on an error, or if nothing is compared."""
    outcome = Outcome()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            yield outcome
    except Exception as error:
        outcome.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
    if outcome.failure is None and outcome.samples == 0:
        outcome.failure = NO_SAMPLES


def spread(items, most):
    """At most `most` of the items, from all over the list."""
    items = list(items)
    if most is None or len(items) <= most:
        return items
    return [items[i * len(items) // most] for i in range(most)]


def copied(tree, device, in_double=False):
    """The same tensors, with their strides and shared storages, in new memory on a device."""
    storages = {}

    def copy(value):
        if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
            return PackedSequence(copy(value.data), value.batch_sizes, *map(copy, value[2:]))
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return device
        if in_double and isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if storage._cdata not in storages:
            data = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage._cdata] = data.to(device, copy=True).untyped_storage()
        twin = torch.empty(0, dtype=value.dtype, device=device)
        twin.set_(storages[storage._cdata], value.storage_offset(), value.shape, value.stride())
        twin = twin.double() if in_double and twin.is_floating_point() else twin
        return twin.requires_grad_(value.requires_grad)

    return tree_map(copy, tree, is_leaf=lambda v: isinstance(v, torch.Size | PackedSequence))


def gradients(result, operands):
    """Of all that needs one among `operands`, from random ones of all that has one in `result`."""
    outputs, inputs = (
        [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]
        for tree in (result, operands)
    )
    seeds = [torch.rand(t.shape, dtype=torch.float32).to(t) for t in outputs]
    return list(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True))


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


class Observer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.saw_complex = set(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(func._schema.name)
        leaves = tree_leaves((args, result))
        self.saw_complex |= any(torch.is_tensor(t) and t.is_complex() for t in leaves)
        return result


def check(run, outcome, values=True):
    """`run(device, in_double)` gives a list of results. A sample that eager refuses is left out."""

    def seeded(device, in_double=False):
        torch.manual_seed(0)
        return run(device, in_double)

    def exact(position):
        try:
            return seeded("cpu", in_double=True)[position].detach()
        except Exception:
            return None

    try:
        expected = seeded("cpu")
    except Exception:
        return
    if any(torch.is_tensor(t) and t.layout != torch.strided for t in expected):
        return
    outcome.samples += 1
    lazuli.metrics.reset()
    actual = seeded("lazuli")
    lazuli.sync()
    fallbacks = set(lazuli.metrics.fallbacks())
    outcome.fallbacks |= fallbacks
    outcome.library_calls |= set(lazuli.metrics.library_calls())
    assert lazuli.metrics.counter("replays") == 0, "generated code gave up, and ATen replayed it"
    _compare(actual, expected, exact, values=values)
    assert "lazuli::compile" not in fallbacks, "the trace did not compile"
    if core := {name for name in fallbacks if name.rstrip("_") in core_operators()}:
        with Observer() as mode:
            seeded("cpu")
        assert mode.saw_complex, f"core operator fell back: {', '.join(sorted(core))}"
