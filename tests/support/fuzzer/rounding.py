"""Tells an error from rounding, by how far eager and a jittered run are from a run in fp64."""

import functools
import math
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.compare import error_scales

# Relative errors that need no explanation. Winograd's, of about 1e-5, is among them.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 3e-2}
# Rounding can move a value across a kink, and so change single gradients altogether.
KINKS = re.compile(r"relu|max|min|clamp|abs|hard|sort|topk|where")
KINK_TOLERANCE = 2e-2
# Two right programs differ by this much in their errors, from the order of their sums alone.
ERROR_RATIO = 8
JITTERED_RUNS = 3


class _Jitter(TorchDispatchMode):
    """Disturbs each new float by one rounding. What moves much then, no program can get right."""

    def __init__(self, dtype, seed):
        super().__init__()
        self.eps, self.generator = torch.finfo(dtype).eps, torch.Generator().manual_seed(seed)

    def disturb(self, tensor):
        if tensor.dtype != torch.float64:
            return tensor
        noise = torch.randn(tensor.shape, generator=self.generator).double()
        return tensor.mul_(1 + self.eps * noise)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(value.alias_info for value in func._schema.returns) or "view" in func.name():
            return result
        return tree_map_only(torch.Tensor, self.disturb, result)


class Reference:
    def __init__(self, program, eager):
        self.program, self.eager = program, eager
        self.exact = eager if program.dtype == torch.float64 else self._run_in_double()
        # Below this, numbers lose digits to underflow.
        least = torch.finfo(program.dtype).tiny / torch.finfo(program.dtype).eps
        self.scales = {name: error_scales(exact) + least for name, exact in self.exact.items()}

    def _run_in_double(self):
        return next(self.program.runs(self.program.function(), dtype=torch.float64))

    @functools.cached_property
    def jittered(self):
        runs = []
        for seed in range(JITTERED_RUNS):
            with _Jitter(self.program.dtype, seed):
                runs.append(self._run_in_double())
        return runs

    def error(self, run, name):
        gaps = (run[name].detach().cpu() - self.exact[name].detach()) / self.scales[name]
        return gaps.square().mean().sqrt().nan_to_num(math.inf, math.inf).item()

    def tolerance(self, name):
        dtype = self.program.dtype
        if name.endswith(".grad") and dtype != torch.float64 and KINKS.search(self.program.source):
            return max(10 * TOLERANCES[dtype], KINK_TOLERANCE)
        return TOLERANCES[dtype]

    def difference(self, actual):
        for name in self.exact:
            ours = self.error(actual, name)
            excess = (ours - self.tolerance(name)) / ERROR_RATIO
            if excess <= 0 or excess <= (eagers := self.error(self.eager, name)):
                continue
            jitter = max(self.error(run, name) for run in self.jittered)
            if excess > jitter:
                return (
                    f"{name} has error {ours:.2g}; eager's is {eagers:.2g}, jitter's {jitter:.2g}"
                )
        return None
