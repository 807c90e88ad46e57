"""Turns StableHLO with dynamic sizes into StableHLO for the shapes of one call."""

import re
from collections.abc import Sequence


def refined(artifact: bytes, shapes: Sequence[Sequence[int]]) -> str:
    """`shapes` are those of all of `main`'s arguments. An assertion on them raises `ValueError`."""
    import jax
    from jax.extend.mlir import refine_polymorphic_shapes
    from jax.interpreters import mlir
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    stablehlo.register_stablehlo_passes()
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        arguments = ir.SymbolTable(module.operation)["main"].arguments
        types = ",".join(
            str(ir.RankedTensorType.get(list(shape), argument.type.element_type))
            for argument, shape in zip(arguments, shapes, strict=True)
        )
        pipeline = f"builtin.module(stablehlo-refine-arguments{{types={types}}})"
        passmanager.PassManager.parse(pipeline).run(module.operation)
        try:
            fixed = refine_polymorphic_shapes(mlir.module_to_bytecode(module))
        except jax.errors.JaxRuntimeError as error:
            failed = re.search("the program needs .*", str(error))
            raise ValueError(failed[0] if failed else f"XLA refuses the sizes: {error}") from None
        return str(ir.Module.parse(fixed))
