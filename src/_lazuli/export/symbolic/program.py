"""Writes a whole program."""

import functools
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from _lazuli.export.exported import Exported, described
from _lazuli.export.source import Source, user_inputs
from _lazuli.export.symbolic.arrays import Array, array, as_array
from _lazuli.export.symbolic.decompositions import decompositions, functional
from _lazuli.export.symbolic.function import UnsupportedError, module, new_values, writing
from _lazuli.export.symbolic.interpreter import Interpreter
from _lazuli.export.symbolic.resizing import RESIZING
from _lazuli.export.symbolic.scalars import first_failure, require
from _lazuli.export.symbolic.sizes import Sizes
from _lazuli.fx.operators import SYMBOLIC
from _lazuli.tracing.trace import trace


def dynamic_sizes(source: Source) -> dict[str, Any]:
    return {
        f"{name}.shape[{dim}]": size
        for name, tensor in source.inputs.items()
        for dim, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }


def _restore_guards(program: ExportedProgram) -> None:
    """A program that was saved has its guards only as code. To run that makes them guards again."""
    check = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise ValueError("cannot export dynamic sizes from a program without its example_inputs")
    check(*user_inputs(program))


def _traced(source: Source) -> GraphModule:
    dynamic, examples = dynamic_sizes(source), list(source.examples.values())
    if dynamic and source.program._guards_code:
        _restore_guards(source.program)
    fake_mode: Any = detect_fake_mode(examples) or FakeTensorMode(shape_env=ShapeEnv())
    # Otherwise a shortcut that the example's sizes allow, or do not, becomes a condition on all.
    with _config.patch(backed_size_oblivious=True), enable_python_dispatcher():  # type: ignore[attr-defined]
        function = functional(functools.partial(source, formulas=RESIZING))
        graph = trace(function, examples, fake_mode, decompositions())
    for name, size in dynamic.items():
        if not size.node.expr.free_symbols:
            raise ValueError(f"cannot export {name} as dynamic: an operator needs it to be {size}")
    return graph


def _opening(sizes: Sizes, tensors: dict[str, torch.Tensor]) -> dict[str, Array]:
    """The function's arguments, with the sizes read from them."""
    values = new_values(list(map(sizes.type_of, tensors.values())))
    arrays = dict(zip(tensors, map(as_array, values), strict=True))
    sizes.read(arrays)
    return arrays


def _written(source: Source, graph: GraphModule) -> Exported:
    sizes = Sizes(source.inputs, source.program.range_constraints)
    with writing() as main:
        arrays = _opening(sizes, source.examples)
        for guard in sizes.guards():
            require(guard)
        results = Interpreter(sizes).run(graph, list(arrays.values()))
        examples = (x for x in source.results if isinstance(x, (torch.Tensor, *SYMBOLIC)))
        outputs = [
            array(result, sizes.type_of(example).dtype)
            for result, example in zip(results, examples, strict=True)
        ]
        text = module(
            list(arrays.values()), [*outputs, first_failure()] if main.checks else outputs
        )
    exported = Exported(
        text,
        source.weights,
        [described(name, arrays[name]) for name in source.inputs],
        [described(f"output_{i}", output) for i, output in enumerate(outputs)],
        source.results,
        main.checks,
        sizes.described(),
    )
    if exported.sizes:
        with writing():
            arrays = _opening(sizes, source.inputs)
            for condition in main.conditions:
                require(condition)
            exported.size_checks = module(list(arrays.values()), [])
    return exported


def export_symbolic(source: Source) -> Exported:
    try:
        return _written(source, _traced(source))
    except UnsupportedError as error:
        raise ValueError(f"cannot export the program, {error}") from None
