"""A `torch.export` program as a function that can be traced again."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, traceback
from torch.utils._pytree import tree_leaves

from _lazuli.fx.operators import SYMBOLIC, value_of
from _lazuli.tracing.assertions import CheckedOneHot
from _lazuli.tracing.rng import refuse_rng
from _lazuli.tracing.trace import NotLoweredError
from _lazuli.tracing.views import grows_shared_storage, plain_form, refuse_reshaped_inputs

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class _Replay(torch.fx.Interpreter):
    """Calls `formulas` in place of their operators, in branches and loops too."""

    def __init__(self, module: GraphModule, formulas: Mapping[Any, Any]) -> None:
        super().__init__(module)
        self.extra_traceback, self._formulas = False, formulas

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, GraphModule):
            return lambda *operands: _Replay(found, self._formulas).run(*operands)
        return found

    def _alive(self) -> Iterator[Any]:
        yield from tree_leaves(list(self.env.values()))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(target, OpOverload):
            return target(*args, **kwargs)
        # Later nodes use an in-place operator's result, so a view serves for a change of metadata.
        function = self._formulas.get(target) or plain_form(target)
        try:
            with traceback.annotate({"operator": str(target)}), CheckedOneHot():
                result = function(*args, **kwargs)
        except NotLoweredError:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"cannot export {target}, which fails to trace: {reason}") from error
        if grows_shared_storage(target, args, result, self._alive()):
            raise ValueError(f"cannot export {target}, which grows a storage that has other views")
        return result


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The example of each leaf of the arguments."""
    placeholders = program.graph.find_nodes(op="placeholder")
    nodes = zip(program.graph_signature.input_specs, placeholders, strict=True)
    return [value_of(node) for spec, node in nodes if spec.kind == InputKind.USER_INPUT]


class Source:
    """`examples` has a fake for each weight and then each input. A call fills in `results`."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.weights, self.results = program, {}, list[Any]()
        self._arguments: dict[str, Any] = {}
        stored = program.state_dict | program.constants
        placeholders = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            name = spec.target or node.name
            self._arguments[name] = value_of(node)
            if spec.kind in _WEIGHTS:
                self.weights[name] = stored[name]
            elif spec.kind != InputKind.USER_INPUT:
                raise ValueError(f"cannot export the input {name}, a {spec.kind.name.lower()}")
            elif isinstance(value_of(node), SYMBOLIC):
                raise ValueError(f"cannot export {name}, a dynamic number; pass it as a tensor")
        tensors = {name: x for name, x in self._arguments.items() if torch.is_tensor(x)}
        self.inputs = {name: x for name, x in tensors.items() if name not in self.weights}
        self.examples = {name: tensors[name] for name in self.weights} | self.inputs
        for written in filter(None, (spec.target for spec in program.graph_signature.output_specs)):
            raise ValueError(f"cannot export a program that writes to {written}")
        refuse_reshaped_inputs(program.graph)
        refuse_rng(program.graph_module)

    def __call__(self, *tensors: torch.Tensor, formulas: Mapping[Any, Any] = {}) -> list[Any]:
        """Returns the results that are no constants, with the tensors row-major."""
        given = dict(zip(self.examples, tensors, strict=True))
        versions = {name: tensor._version for name, tensor in given.items()}
        replay = _Replay(self.program.graph_module, formulas)
        self.results = list(replay.run(*(self._arguments | given).values()))
        for name, tensor in given.items():
            if tensor._version != versions[name]:
                raise ValueError(f"cannot export a program that writes to {name}")
        return [
            x.clone(memory_format=torch.contiguous_format) if torch.is_tensor(x) else x
            for x in self.results
            if isinstance(x, (torch.Tensor, *SYMBOLIC))
        ]
