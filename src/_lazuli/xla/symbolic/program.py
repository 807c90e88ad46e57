"""Writes a whole program."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from _lazuli.fx.operators import SYMBOLIC, value_of
from _lazuli.xla.draws import refuse_draws
from _lazuli.xla.exported import Exported, described
from _lazuli.xla.signature import arguments_of, refuse_writes, user_inputs
from _lazuli.xla.symbolic.arrays import Array, array, as_array
from _lazuli.xla.symbolic.decompose import decomposed
from _lazuli.xla.symbolic.function import UnsupportedError, module, new_values, writing
from _lazuli.xla.symbolic.interpreter import CONTROL_FLOW, Interpreter
from _lazuli.xla.symbolic.scalars import first_failure, require
from _lazuli.xla.symbolic.sizes import Sizes


def _dynamic_sizes(program: ExportedProgram) -> dict[str, Any]:
    return {
        f"{node.name}.shape[{dim}]": size
        for node in program.graph.find_nodes(op="placeholder")
        for dim, size in enumerate(getattr(value_of(node), "shape", ()))
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }


def is_symbolic(program: ExportedProgram) -> bool:
    """Whether it has dynamic sizes or control flow."""
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule)]
    branches = any(node.target in CONTROL_FLOW for graph in graphs for node in graph.nodes)
    return branches or bool(_dynamic_sizes(program))


def _restore_guards(program: ExportedProgram) -> None:
    """A program that was saved has its guards only as code. To run that makes them guards again."""
    if not (program._guards_code and _dynamic_sizes(program)):
        return
    check = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise ValueError("cannot export dynamic sizes from a program without its example_inputs")
    check(*user_inputs(program))


def _opening(sizes: Sizes, tensors: dict[str, torch.Tensor]) -> dict[str, Array]:
    """The function's arguments, with the sizes read from them."""
    values = new_values(list(map(sizes.type_of, tensors.values())))
    arrays = dict(zip(tensors, map(as_array, values), strict=True))
    sizes.read(arrays)
    return arrays


def _written(program: ExportedProgram) -> Exported:
    arguments, weights = arguments_of(program)
    inputs = {
        name: v for name, v in arguments.items() if torch.is_tensor(v) and name not in weights
    }
    sizes = Sizes(inputs, program.range_constraints)
    with writing() as main:
        arrays = _opening(sizes, weights | inputs)
        for guard in sizes.guards():
            require(guard)
        given = (arguments | arrays).values()
        results = Interpreter(sizes).run(program.graph_module, list(given))
        examples = list(map(value_of, tree_leaves(program.graph.output_node().args[0])))
        outputs = [
            array(result, sizes.type_of(example).dtype)
            for result, example in zip(results, examples, strict=True)
            if isinstance(example, (torch.Tensor, *SYMBOLIC))
        ]
        text = module(
            list(arrays.values()), [*outputs, first_failure()] if main.checks else outputs
        )
    exported = Exported(
        text,
        weights,
        [described(name, arrays[name]) for name in inputs],
        [described(f"output_{i}", output) for i, output in enumerate(outputs)],
        examples,
        main.checks,
        sizes.described(),
    )
    if exported.sizes:
        with writing():
            arrays = _opening(sizes, inputs)
            for condition in main.conditions:
                require(condition)
            exported.size_checks = module(list(arrays.values()), [])
    return exported


def export_symbolic(program: ExportedProgram) -> Exported:
    _restore_guards(program)
    dynamic = _dynamic_sizes(program)
    program = decomposed(program)
    for name, size in dynamic.items():
        if not size.node.expr.free_symbols:
            raise ValueError(f"cannot export {name} as dynamic: an operator needs it to be {size}")
    refuse_writes(program)
    refuse_draws(program.graph_module)
    try:
        return _written(program)
    except UnsupportedError as error:
        raise ValueError(f"cannot export the program, {error}") from None
