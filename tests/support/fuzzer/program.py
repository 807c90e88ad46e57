"""A random program: lines of Python over named inputs, and how to run it."""

import dataclasses
import functools
import re

import torch
import torch.nn.functional as F

from _lazuli.generation import operator  # noqa: F401
from support.fuzzer import data, sharding


class Inputs(dict):
    """Tensors by name, each made from its source when it is first wanted.

    Only those named `w` or `x` get gradients.
    """

    def __init__(self):
        super().__init__()
        self.sources = {}

    def declare(self, prefix, source):
        name = f"{prefix}{len(self.sources)}"
        self.sources[name] = source
        return name

    def __missing__(self, name):
        self[name] = eval(self.sources[name], dict(vars(data)))
        return self[name]

    def named_in(self, text):
        names = dict.fromkeys(re.findall(r"\b[a-z]\d+\b", text))
        return {name: self[name] for name in names if name in self or name in self.sources}


# Eager's run draws it, since a capture may not.
@functools.lru_cache(maxsize=4)
def _output_gradient(shape):
    return data.normal(shape, seed=0)


def grouped_mm(rows, matrices, ends):
    """Eager has none for fp64, in which results are judged."""
    if rows.dtype != torch.float64:
        return torch._grouped_mm(rows, matrices, ends)
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


def new_scope():
    functions = {"sync": lambda: None, "shard": sharding.shard, "grouped_mm": grouped_mm}
    return {"torch": torch, "F": F, **functions}


@dataclasses.dataclass(frozen=True)
class Program:
    """If `inputs` holds the value of a line's variable, that stands in for the line once dropped.

    With a `dtype`, floats are computed in it, and the result is the last line's variable. Without
    one the program is exact, and every variable that is left is a result.
    """

    lines: list[str]
    inputs: Inputs
    dtype: torch.dtype | None = None
    trains: bool = False
    precision: str = "highest"  # Of its fp32 matmuls.

    @functools.cached_property
    def _variables(self):
        return [found[1] for line in self.lines if (found := re.match(r"(\w+) = ", line))]

    @functools.cached_property
    def operands(self):
        named = self.inputs.named_in("\n".join(self.lines))
        return {name: value for name, value in named.items() if name not in self._variables}

    @functools.cached_property
    def source(self):
        left = [name for name in self._variables if f"del {name}" not in self.lines]
        results = ", ".join(f"{name!r}: {name}" for name in (left[-1:] if self.dtype else left))
        head = f"def program({', '.join(self.operands)}):"
        return "\n    ".join([head, *self.lines, f"return {{{results}}}"])

    def function(self, **names):
        scope = new_scope() | names
        exec(self.source, scope)
        return scope["program"]

    def _placed(self, tensor, device, dtype):
        if self.dtype and tensor.is_floating_point():
            tensor = tensor.to(self.dtype).to(dtype or self.dtype)
        return tensor.to(device, copy=True)

    def placed_operands(self, device="cpu", dtype=None):
        return {
            name: self._placed(value, device, dtype).requires_grad_(self.trains and name[0] in "wx")
            for name, value in self.operands.items()
        }

    def with_gradients(self, function, device="cpu", dtype=None):
        """A function of the operands that gives the results and the gradients, by name."""

        def step(**operands):
            learned = {name: value for name, value in operands.items() if value.requires_grad}
            results = function(**operands)
            for result in [result for result in results.values() if result.requires_grad]:
                seed = self._placed(_output_gradient(result.shape), device, dtype)
                grads = torch.autograd.grad(
                    result, list(learned.values()), seed, materialize_grads=True
                )
                results |= {f"{name}.grad": grad for name, grad in zip(learned, grads, strict=True)}
            return results

        return step

    def runs(self, function, device="cpu", dtype=None):
        """The results and the gradients, by name, of one call after another."""
        operands = self.placed_operands(device, dtype)
        step = self.with_gradients(function, device, dtype)
        while True:
            yield step(**operands)

    def __str__(self):
        lines = [f"# in {self.dtype}, trains={self.trains}, {self.precision}"] if self.dtype else []
        for name, value in self.operands.items():
            source = self.inputs.sources.get(name)
            layout = f"{list(value.shape)}, strides {value.stride()}"
            lines.append(f"{name} = {source}" if source else f"# {name} was computed: {layout}")
        return "\n".join([*lines, self.source])
