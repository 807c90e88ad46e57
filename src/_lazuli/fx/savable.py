"""A compiled graph that `torch.compile(...).aot_compile` can save, and load in another process."""

from typing import Any

from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from _lazuli.fx.assemble import Boxed, assemble

# The rest of a node's notes may hold the user's classes and frames, which need not pickle.
_NEEDED_NOTES = ("val", "stack_trace")


class SavableGraph(OutputCode):
    """What is saved is the FX graph. Its kernels are compiled again, or found in the disk cache."""

    def __init__(self, module: GraphModule, **options: Any) -> None:
        self._boxed_call = True  # On the instance, whose attributes Dynamo's wrappers copy.
        self._options = options
        self._run: Boxed | None = assemble(module, **options)
        notes = Options(ops_filter=None, node_metadata_key_filter=_NEEDED_NOTES.__contains__)
        self._pickled = GraphPickler.dumps(module, notes)

    def __call__(self, inputs: Any) -> Any:
        assert self._run is not None
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        self._run = None

    def post_compile(self, *_: Any, **__: Any) -> None:
        if self._run is None:
            module: Any = GraphPickler.loads(self._pickled, FakeTensorMode(shape_env=ShapeEnv()))
            self._run = assemble(module, **self._options)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass
