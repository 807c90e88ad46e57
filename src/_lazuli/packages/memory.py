"""What a model does to its tensors behind the tracer's back: `.data =`, `tolist()`, `.grad`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from _lazuli.capture.observer import Observer
from _lazuli.observe.places import Place, at, place_of
from _lazuli.tracing.trace import has_subclass

_READS = ("tolist", "numpy", "__array__")
_ESCAPES = ("apply_", "map_", "map2_", "__dlpack__", "share_memory_")


def is_alike(old: Any, new: Any) -> bool:
    return (
        isinstance(old, torch.Tensor)
        and isinstance(new, torch.Tensor)
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    )


def is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)


def _here() -> Place:
    return place_of(sys._getframe())


class Memory:
    """Follows storages, by their addresses, through all traces of a model.

    A fake view counts as the real storage that it stands for.
    """

    def __init__(self) -> None:
        self.written: set[int] = set()
        self.fixed: dict[int, Place] = {}  # Its values went into a graph as literals, there.
        self._origins: dict[int, int] = {}
        self._kept: list[Any] = []  # So that no address is used twice.
        self._assigned: dict[int, torch.Tensor] = {}

    def storage_of(self, tensor: torch.Tensor) -> int:
        storage = self.data_of(tensor).untyped_storage()
        self._kept.append(storage)
        return self._origins.get(storage._cdata, storage._cdata)

    def note_view(self, view: torch.Tensor, base: torch.Tensor) -> None:
        self._origins[self.storage_of(view)] = self.storage_of(base)

    def data_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """What has been assigned to its `.data`, or else itself. The tensor is never changed."""
        return self._assigned.get(id(tensor), tensor)

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        self._kept.append(tensor)
        self._assigned[id(tensor)] = data

    @contextlib.contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        """Gives the observer a variable for each attribute of a tensor that may change."""
        operators = _Operators(self, observer)
        methods = _Methods(self, observer, operators)
        try:
            with methods, operators:
                yield
            methods.check_arrays()
        finally:
            # A backward pass that is still to come would take its saved weights for overwritten.
            tensors, versions = tuple(zip(*operators.versions.values(), strict=True)) or ((), ())
            torch._C._autograd._unsafe_set_version_counter(tensors, versions)


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, memory: Memory, observer: Observer) -> None:
        super().__init__()
        self._memory, self._observer = memory, observer
        self.versions: dict[int, tuple[torch.Tensor, int]] = {}

    def meet(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_real(tensor) and not tensor.is_inference() and id(tensor) not in self.versions:
            self.versions[id(tensor)] = tensor, tensor._version
            for name in ("requires_grad", "grad") if tensor.is_leaf else ():
                self._observer.read(getattr, (tensor, name), tensor, name, put=setattr)
        return self._memory.data_of(tensor)

    def _is_from_an_array(self, tensor: torch.Tensor) -> bool:
        arrays = [v for v, _, _ in self._observer.outside.values() if isinstance(v, np.ndarray)]
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            values = tensor.numpy()
        return any(np.may_share_memory(values, array) for array in arrays)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types):
            return NotImplemented  # A subclass goes first, and comes back with its parts.
        memory = self._memory
        if op is torch.ops.aten.lift_fresh.default:
            result = op(*args)
            if not args[0].untyped_storage().resizable() and self._is_from_an_array(args[0]):
                memory.fixed[memory.storage_of(result)] = _here()
            return result
        args, kwargs = tree_map_only(torch.Tensor, self.meet, (args, kwargs or {}))
        result = op(*args, **kwargs)
        for i, parameter in enumerate(op._schema.arguments):
            given = args[i] if i < len(args) else kwargs.get(parameter.name)
            if parameter.alias_info is None or given is None:
                continue
            if parameter.alias_info.is_write:
                memory.written.update(map(memory.storage_of, tree_leaves(given)))
            elif op.is_view:
                for view in tree_leaves(result):
                    memory.note_view(view, given)
        return result


class _Methods(TorchFunctionMode):
    def __init__(self, memory: Memory, observer: Observer, operators: _Operators) -> None:
        super().__init__()
        self._memory, self._observer, self._operators = memory, observer, operators
        self._arrays: list[tuple[Any, Any, Place]] = []  # The model's copy, and the tensor's own.

    def check_arrays(self) -> None:
        for given, values, place in self._arrays:
            if given.tobytes() != values.tobytes():
                raise ValueError(
                    f"cannot package a write to the values that are taken{at(place)}. "
                    "Use operators on the tensor instead"
                )

    def _assign(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        if not is_alike(tensor, data):
            raise ValueError(
                f"cannot package the assignment to `.data`{at(_here())}, which changes a tensor's "
                "shape or type. If that happens only once, call the model first"
            )
        memory = self._memory
        if is_real(tensor):
            data_of = Memory.data_of
            variable = self._observer.read(data_of, (memory, tensor), tensor, put=Memory.set_data)
            variable.place = _here()
        memory.set_data(tensor, data.detach())

    def _values(self, method: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only a constant has any."""
        self._memory.fixed[self._memory.storage_of(tensor)] = _here()
        with _disable_current_modes():
            values = method(tensor.detach().cpu(), *args, **kwargs)
        if isinstance(values, np.ndarray):
            self._arrays.append((values.copy(), values, _here()))
            return self._arrays[-1][0]
        return values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if args and isinstance(args[0], torch.Tensor):
            self._operators.meet(args[0])
            if name == "__set__" and func.__self__.__name__ == "data":
                return self._assign(*args)
            if name in _READS and is_real(args[0]):
                return self._values(func, *args, **kwargs)
            if name in _ESCAPES or name in _READS[1:]:
                raise ValueError(
                    f"cannot package {name}(){at(_here())}, which needs the values on the host"
                )
        return func(*args, **kwargs)
