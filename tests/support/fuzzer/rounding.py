"""Tells an error from rounding, element by element, by Monte Carlo arithmetic.

The program runs in fp64, and again with each operation disturbed as rounding might. An element may
be off by as much as those runs move it. So a gradient is excused at a kink, such as a ReLU's, only
where rounding can carry a value across, and only in the elements that this value reaches.
"""

import math
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.compare import error_scales

# Relative errors that need no explanation.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 3e-2}
# Runs are added only while an element is unexplained. One crosses a kink only by chance.
MOST_RUNS = 32
# An element may be off by this many times the most that a run has moved it.
MARGIN = 2
# The roundings that a long sum gathers within one operation, as a disturbance of its operands.
INNER_ROUNDINGS = 8
# Winograd's error in fp32, which follows the usual size of the results and not each one's own.
WINOGRAD_ERROR = 2e-5
# The same for a matmul at precision "high": twice TF32's.
LOOSE_ERROR = 6e-4
# These only move, choose or compare values, so equal values must stay equal.
_EXACT = re.compile(
    r"(clone|copy|cat|stack|flip|roll|repeat|\w*_pad\w*d|index|index_select|gather|embedding|where"
    r"|masked_fill|index_fill|tril|im2col|pixel_shuffle|_?upsample_nearest\w*d|_unsafe_view|fill"
    r"|relu|clamp|hardtanh\w*|amax|\w*max_pool\dd(_with_indices)?|eq|ge|gt|le|lt"
    r"|(new_)?(zeros?|ones|full|empty)\w*|scalar_tensor)_?"
)


def _is_exact(func, args):
    name = func.overloadpacket.__name__
    chooses = name == "scatter_reduce" and args[4] == "amax"
    return func.is_view or chooses or _EXACT.fullmatch(name)


class _Jitter(TorchDispatchMode):
    def __init__(self, program, seed):
        super().__init__()
        self.dtype, self.precision = program.dtype, program.precision
        self.generator = torch.Generator().manual_seed(seed)

    def noise(self, tensor, size):
        return torch.randn(tensor.shape, generator=self.generator).double() * size

    def operand(self, tensor):
        if tensor.dtype != torch.float64:
            return tensor
        inner = torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps
        return tensor.clone().mul_(1 + self.noise(tensor, INNER_ROUNDINGS * inner))

    def result(self, tensor, shared_error):
        if tensor.dtype != torch.float64:
            return tensor
        if shared_error:
            tensor += self.noise(tensor, shared_error) * error_scales(tensor)
        return tensor.mul_(1 + self.noise(tensor, torch.finfo(self.dtype).eps / 2))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if _is_exact(func, args):
            return func(*args, **kwargs or {})
        if not func._schema.is_mutable:
            args = tree_map_only(torch.Tensor, self.operand, args)
        filters = [x for x in args[1:3] if getattr(x, "shape", ())[2:] == (3, 3)]
        may_be_winograd = "convolution" in func.name() and filters and self.dtype != torch.float64
        is_loose = func.name() in ("aten::mm", "aten::addmm") and self.precision == "high"
        error = WINOGRAD_ERROR if may_be_winograd else LOOSE_ERROR if is_loose else 0
        results = func(*args, **kwargs or {})
        return tree_map_only(torch.Tensor, lambda x: self.result(x, error), results)


class Reference:
    def __init__(self, program, eager):
        self.program, self.runs = program, 0
        self.operands = program.placed_operands(dtype=torch.float64)
        self.step = program.with_gradients(program.function(), dtype=torch.float64)
        self.exact = eager if program.dtype == torch.float64 else self.step(**self.operands)
        # Below this, numbers lose digits to underflow.
        least = torch.finfo(program.dtype).tiny / torch.finfo(program.dtype).eps
        self.tolerances = {
            name: TOLERANCES[program.dtype] * (error_scales(exact) + least)
            for name, exact in self.exact.items()
        }
        # For each element, the most that eager or a disturbed run has been off.
        self.spreads = self.errors(eager)

    def errors(self, run):
        return {
            name: (run[name].detach().cpu() - exact.detach()).abs().nan_to_num(math.inf, math.inf)
            for name, exact in self.exact.items()
        }

    def add_run(self):
        with _Jitter(self.program, self.runs):
            run = self.step(**self.operands)
        self.runs += 1
        for name, errors in self.errors(run).items():
            self.spreads[name] = self.spreads[name].maximum(errors)

    def bounds(self, name):
        return self.tolerances[name] + MARGIN * self.spreads[name]

    def difference(self, actual):
        for name, errors in self.errors(actual).items():
            while (wrong := errors > self.bounds(name)).any() and self.runs < MOST_RUNS:
                self.add_run()
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                got, wanted, bound = (
                    x.detach().cpu()[at].item()
                    for x in (actual[name], self.exact[name], self.bounds(name))
                )
                return (
                    f"{name} has {int(wrong.sum())} of {wrong.numel()} elements wrong: "
                    f"{list(at)} is {got:.6g}, not {wanted:.6g} ± {bound:.2g}"
                )
        return None
