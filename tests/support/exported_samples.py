"""Puts PyTorch's OpInfo samples through export, with fixed and with dynamic sizes.

python -m support.exported_samples [--filter REGEX] [--dtype NAME] [--samples N] [--list-refusals]
"""

import argparse
import collections
import contextlib
import itertools
import json
import logging
import pathlib
import re
import sys
import tomllib
import warnings

import torch
from torch.export import Dim
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from _lazuli.export.program import export
from support import workers
from support.opinfo import _UNINITIALISED, DTYPES, ENTRIES
from support.samples import _compare as compare
from support.samples import spread

REFUSALS = pathlib.Path(__file__).with_name("export_refusals.toml")
SIZES = ("fixed", "dynamic")


class NoSample(Exception):
    """Eager or torch.export takes none."""


class Sample:
    """One sample, as a function of its tensors."""

    def __init__(self, op, sample):
        self._op = op
        arguments = sample.input, sample.args, sample.kwargs
        self._leaves, self._spec = tree_flatten(arguments, lambda x: isinstance(x, torch.Size))
        self.tensors = [
            leaf.detach().clone(memory_format=torch.contiguous_format)
            for leaf in filter(torch.is_tensor, self._leaves)
        ]

    def __call__(self, tensors):
        rest = iter(tensors)
        leaves = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._spec)
        return list(filter(torch.is_tensor, tree_leaves(self._op(first, *args, **kwargs))))

    def accepts(self, tensors):
        with contextlib.suppress(Exception):
            return bool(self([tensor.clone() for tensor in tensors]))
        return False


class Samples(torch.nn.Module):
    """To export costs more than one operator does, so several samples share a program."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, groups):
        return [y for call, group in zip(self.calls, groups, strict=True) for y in call(group)]


def _doubled(tensor, dim):
    """With new floats, since eager leaves the order of ties open."""
    more = tensor * (0.97 - dim / 89) if tensor.is_floating_point() else tensor
    return torch.cat([tensor, more.flip(dim)], dim)


def _cut_to_one(tensor, dim):
    return tensor.narrow(dim, 0, 1)


def _resized(calls, entries, change):
    """Other sizes for each sample that eager takes them for."""
    entries, groups = iter(entries), []
    for call in calls:
        group = []
        for tensor in call.tensors:
            for dim, size in enumerate(next(entries)["shape"]):
                tensor = change(tensor, dim) if isinstance(size, str) else tensor
            group.append(tensor.contiguous())
        groups.append(group if call.accepts(group) else call.tensors)
    return groups


def _compare(actual, module, groups, values):
    def exact(position):
        with contextlib.suppress(Exception):
            wide = [[t.double() if t.is_floating_point() else t for t in g] for g in groups]
            return module(wide)[position]

    compare(actual, [y.contiguous() for y in module(groups)], exact, values=values)


def _exported(calls, sizes):
    groups = [call.tensors for call in calls]
    free = [
        [{dim: Dim.AUTO for dim, size in enumerate(t.shape) if size > 1} for t in group]
        for group in groups
    ]
    # PyTorch cannot take dynamic shapes for no tensors at all.
    shapes = (free,) if sizes == "dynamic" and tree_leaves(groups) else None
    try:
        program = torch.export.export(Samples(calls), (groups,), dynamic_shapes=shapes)
    except Exception as error:
        raise NoSample from error
    return export(program)


def _is_refusal(error):
    return isinstance(error, ValueError) and str(error).startswith("cannot export")


def _is_exported(call, sizes):
    try:
        _exported([call], sizes)
    except Exception as error:
        if not (isinstance(error, NoSample) or _is_refusal(error)):
            raise
        return False
    return True


def _calls(op, dtype, most):
    samples = (s for s in op.sample_inputs("cpu", dtype) if _is_dense(s))
    calls = (Sample(op.op, sample) for sample in samples)
    calls = [call for call in calls if call.accepts(call.tensors)]
    # The first samples are often scalars or empty, which say least.
    telling = [call for call in calls if call.tensors and call.tensors[0].numel() > 1]
    return spread((telling if len(telling) >= most else calls)[::-1], most)


def _is_dense(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return all(t.layout == torch.strided for t in filter(torch.is_tensor, leaves))


def check(name, dtype=torch.float32, most=4, sizes="dynamic"):
    """Returns how many sets of sizes were compared. The program may refuse those that are new.

    It raises if export refuses all samples.
    """
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        if not (calls := _calls(ENTRIES[name], dtype, most)):
            raise NoSample
        try:
            exported = _exported(calls, sizes)
        except (ValueError, NoSample):
            calls = [call for call in calls if len(calls) > 1 and _is_exported(call, sizes)]
            if not calls:
                raise
            exported = _exported(calls, sizes)
        module, groups = Samples(calls), [call.tensors for call in calls]
        run, values = exported.load(), not name.startswith(_UNINITIALISED)
        _compare(run(tree_leaves(groups)), module, groups, values)
        compared = 1
        for change in (_doubled, _cut_to_one) if exported.sizes else ():
            groups = _resized(calls, exported.inputs, change)
            try:
                actual = run(tree_leaves(groups))
            except ValueError as error:
                assert "the program needs" in str(error), error
                continue
            _compare(actual, module, groups, values)
            compared += 1
    return compared


def _outcome(*arguments):
    try:
        return "matched", check(*arguments)
    except NoSample:
        return "without a sample", None
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
        return "refused" if _is_refusal(error) else "failed", reason


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for entry names")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--samples", type=int, default=1, help="at most this many for each entry")
    parser.add_argument("--jobs", type=int, help="one for each core by default")
    parser.add_argument("--verbose", action="store_true", help="print every outcome")
    parser.add_argument("--list-refusals", action="store_true", help=f"as {REFUSALS.name} does")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    dtype, listed = DTYPES[args.dtype], tomllib.loads(REFUSALS.read_text())
    names = [name for name in ENTRIES if re.search(args.filter, name)]
    names = [name for name in names if ENTRIES[name].supports_dtype(dtype, "cpu")]
    tasks = itertools.product(names, [dtype], [args.samples], SIZES)
    found, surprises = collections.defaultdict(list), 0
    for (name, _, _, sizes), outcome in workers.run(_outcome, tasks, args.jobs):
        status, detail = outcome or ("failed", "the process crashed")
        found[sizes, status].append(name)
        is_surprise = status == "failed" or (status == "refused" and name not in listed[sizes])
        surprises += is_surprise
        if is_surprise or args.verbose:
            print(f"{name} [{sizes}] {status}: {detail}", flush=True)
    for sizes in SIZES if args.list_refusals else ():
        print(sizes, "=", json.dumps(sorted(found[sizes, "refused"])))
    for (sizes, status), entries in sorted(found.items()):
        print(f"{sizes} sizes: {len(entries)} {status}")
    print(f"{surprises} failed, or are refused but not listed")
    return int(surprises > 0 or not names)


if __name__ == "__main__":
    sys.exit(main())
