"""Writes random programs of views, writes, reductions and casts, on small tensors of any type.

Values stay small multiples of 1/8, so that results are exact in any order of summation.
"""

import random
import re

import torch

from support.fuzzer.program import Inputs, Program, new_scope

DTYPES = ["float32"] * 5 + [
    "float64",
    "bfloat16",
    "float16",
    "int64",
    "int32",
    "int8",
    "uint8",
    "bool",
]
SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 17, 33]
MAX_ELEMENTS = 20_000
_BINARY = ["{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "{} < {}", "{} == {}"]
_UNARY = [
    "neg()",
    "abs()",
    "relu()",
    "floor()",
    "sign()",
    "clone()",
    "contiguous()",
    "clamp(-1, 2)",
]


def overlaps_itself(tensor):
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


class Writer:
    """Writes a program line by line, running it on the CPU to learn what each line may be."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.inputs = Inputs()
        self.restart([])

    def restart(self, lines):
        self.scope, self.lines, self.names = new_scope(), [], []
        for line in lines:
            self.run(line)

    def run(self, line):
        self.scope |= {name: value.clone() for name, value in self.inputs.named_in(line).items()}
        exec(line, self.scope)
        self.lines.append(line)
        self.names = [name for name in self.scope if re.fullmatch(r"t\d+", name)]

    def fresh(self, shape=None, dtype=None):
        rng = self.rng
        if shape is None:
            shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
            if shape and rng.random() < 0.03:
                shape[0] = 0
        source = f"eighths({shape}, torch.{dtype or rng.choice(DTYPES)}, {rng.randrange(999)})"
        return self.inputs.declare("d", source)

    def number(self):
        return self.rng.choice([0, 1, 2, 3, -1, 0.5, -0.25, 2.0, True])

    def partner(self, x, apart=False):
        """An operand that broadcasts to `x`. With `apart`, it shares no memory with it."""
        fitting = [
            name
            for name in self.names
            if self.scope[name].dim() <= x.dim()
            and all(
                a in (1, b)
                for a, b in zip(self.scope[name].shape[::-1], x.shape[::-1], strict=False)
            )
        ]
        if fitting and self.rng.random() < 0.7:
            name = self.rng.choice(fitting[-4:])
            return (
                f"{name}.clone()" if apart and torch._C._is_alias_of(self.scope[name], x) else name
            )
        shape = [size if self.rng.random() < 0.7 else 1 for size in x.shape]
        return self.fresh(shape[self.rng.randrange(len(shape) + 1) :])

    def subscript(self, x):
        parts = []
        for size in x.shape[: self.rng.randint(1, max(x.dim(), 1))]:
            start = self.rng.randrange(max(size, 1))
            stop = self.rng.randint(start + 1, max(size, 1))
            parts.append(
                self.rng.choice(
                    [":", str(start), f"{start}:{stop}", f"{start}::2", f":{stop}:3", "1:"]
                )
            )
        return f"[{', '.join(parts) or '...'}]"

    def view(self, name, x, dim):
        rng = self.rng
        size = x.shape[dim] if x.dim() else 1
        factor = rng.choice([k for k in range(1, max(size, 1) + 1) if size % k == 0])
        sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        return name + rng.choice(
            [
                self.subscript(x),
                self.subscript(x),
                f".permute({rng.sample(range(x.dim()), x.dim())})",
                f".transpose({dim}, -1)",
                f".reshape({rng.choice(SIZES)}, -1)",
                f".flatten({dim})",
                f".unflatten({dim}, ({factor}, -1))",
                f".unsqueeze({dim})",
                f".unsqueeze({dim}).expand({[-1] * dim + [3] + [-1] * (x.dim() - dim)})",
                ".squeeze()",
                f".diagonal({rng.randint(-1, 1)}, {dim}, -1)",
                f".unfold({dim}, {rng.randint(1, 3)}, {rng.randint(1, 3)})",
                f".as_strided({sizes}, {[rng.randint(0, 7) for _ in sizes]}, {rng.randint(0, 3)})",
                f".chunk(2, {dim})[-1]",
                ".view(torch.uint8)" if not x.is_floating_point() else ".detach()",
            ]
        )

    def compute(self, name, x, dim):
        rng = self.rng
        size = x.shape[dim] if x.dim() else 1
        seed = rng.randrange(999)
        dims = rng.sample(range(x.dim()), rng.randint(0, x.dim()))
        keep = rng.random() < 0.5
        dtype = str(x.dtype).removeprefix("torch.")
        right = self.fresh([x.shape[-1] if x.dim() else 1, rng.choice([*SIZES, 70])], dtype)
        filters = self.fresh([rng.choice(SIZES), x.shape[-3] if x.dim() > 2 else 1, 2, 3], dtype)
        margins = [rng.randint(-1, 2) for _ in range(rng.choice([2, 4]))]
        picks = self.inputs.declare("i", f"indices([{rng.choice(SIZES)}], {size}, {seed})")
        places = self.inputs.declare("i", f"indices({list(x.shape)}, {size}, {seed})")
        return rng.choice(
            [
                rng.choice(_BINARY).format(name, self.partner(x)),
                rng.choice(_BINARY).format(self.partner(x), name),
                rng.choice(_BINARY).format(name, self.number()),
                f"{name}.{rng.choice(_UNARY)}",
                f"{name}.clamp(0, 100).to(torch.{rng.choice(DTYPES)})",
                f"torch.where({self.partner(x)} > 0, {name}, {self.partner(x)})",
                f"{name}.{rng.choice(['sum', 'amax', 'amin', 'any'])}({dims}, {keep})",
                f"{name}.{rng.choice(['argmax', 'argmin'])}({dim}, {keep})",
                f"{name} - {name}.amax({dim}, True)",
                f"{name}.cumsum({dim})",
                f"{name}.flip({dims})",
                f"{name}.roll({rng.randint(-3, 3)}, {dim})",
                f"torch.cat([{name}, {self.partner(x)}.expand_as({name})], {dim})",
                f"F.pad({name}, {margins}, value=1)",
                f"{name}.index_select({dim}, {picks})",
                f"{name}.gather({dim}, {places})",
                f"{name}.scatter_add({dim}, {places}, {name})",
                f"{name} @ {right}",
                f"{name} @ {name}.mT",
                f"F.conv2d({name}, {filters}, None, {rng.randint(1, 2)}, {rng.randrange(2)})",
                f"F.max_pool2d({name}, 2, {rng.randint(1, 2)}, 1)",
                f"{name}.sort(dim={dim}, stable=True)[1]",
            ]
        )

    def write(self, name, x, dim):
        rng = self.rng
        target = name + rng.choice(["", self.subscript(x)])
        part = eval(target, self.scope)
        if overlaps_itself(x):
            return "sync()"
        other = self.partner(part, apart=True)
        if part.dim() and rng.random() < 0.35:
            return self.indexed_write(target, part)
        return rng.choice(
            [
                f"{target}.{rng.choice(['add_', 'sub_', 'mul_'])}({other})",
                f"{target}.{rng.choice(['add_', 'mul_', 'fill_'])}({self.number()})",
                f"{target}.copy_({other}.clamp(0, 100))",
                f"{target}.{rng.choice(['zero_', 'neg_', 'relu_'])}()",
                f"{target}.masked_fill_({other} > 0, 2)",
                f"torch.add({target}, {other}, out={target})",
            ]
        )

    def indexed_write(self, target, part):
        rng = self.rng
        dim, seed = rng.randrange(part.dim()), rng.randrange(999)
        size = part.shape[dim]
        shape = list(part.shape)
        shape[dim] = count = rng.randint(1, max(size, 1))
        rows = self.inputs.declare("i", f"distinct_indices({count}, {size}, {seed})")
        places = self.inputs.declare("i", f"indices({shape}, {size}, {seed})")
        flat = self.inputs.declare("i", f"distinct_indices({count}, {part.numel()}, {seed})")
        values = self.fresh(shape, str(part.dtype).removeprefix("torch."))
        chosen = f"{target}[{':, ' * dim}{rows}]"
        return rng.choice(
            [
                f"{chosen} = {rng.choice([self.number(), values])}",
                f"{chosen} += 1",
                f"{target}.{rng.choice(['index_copy_', 'index_add_'])}({dim}, {rows}, {values})",
                f"{target}.index_fill_({dim}, {rows}, 2)",
                f"{target}.scatter_({dim}, {places}, 1)",
                f"{target}.scatter_add_({dim}, {places}, {values})",
                f"{target}.scatter_reduce_({dim}, {places}, {values}, 'amax', "
                f"include_self={rng.random() < 0.5})",
                f"{target}.put_({flat}, {values}.flatten()[:{count}], {rng.random() < 0.5})",
            ]
        )

    def add_line(self):
        rng = self.rng
        new = f"t{len(self.lines)}"
        kind = rng.choices(
            ["fresh", "view", "compute", "write", "sync", "drop"], [1, 5, 7, 5, 1, 3]
        )[0]
        if not self.names or kind == "fresh":
            line = f"{new} = {self.fresh()}"
        elif kind == "sync":
            line = "sync()"
        else:
            name = rng.choice(self.names[-3:] if rng.random() < 0.7 else self.names)
            x = self.scope[name]
            dim = rng.randrange(max(x.dim(), 1))
            line = f"del {name}" if kind == "drop" else getattr(self, kind)(name, x, dim)
            line = f"{new} = {line}" if kind in ("view", "compute") else line
        self.run(line)

    def is_tame(self):
        """Whether every value is still exact whatever the order of summation."""
        for tensor in map(self.scope.get, self.names):
            if tensor.numel() > MAX_ELEMENTS:
                return False
            if tensor.is_floating_point() and tensor.numel():
                values = tensor.double()
                bits = 2 ** {2: 3, 4: 6, 8: 6}[tensor.element_size()]
                if values.abs().max() > 2 * bits or not torch.equal(
                    (values * bits).round(), values * bits
                ):
                    return False
        return True


def generate(seed):
    writer = Writer(seed)
    for _ in range(writer.rng.randint(8, 45)):
        kept = list(writer.lines)
        try:
            writer.add_line()
            if writer.is_tame():
                continue
        except (RuntimeError, IndexError, ValueError, TypeError, OverflowError):
            pass
        writer.restart(kept)
    return Program(writer.lines, writer.inputs)
