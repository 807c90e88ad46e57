"""What a quantized layer gives to code that asks for its float weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# Gives the real tensor. If the argument is true it is the one that lasts, which can be written.
Source = Callable[[bool], Tensor]

_library = torch.library.Library("aten", "IMPL")
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def _resolved(value: Any, writes: bool) -> Any:
    return tree_map_only(StandIn, lambda stand_in: stand_in.source(writes), value)


def _on_memory(name: str) -> Callable[..., Any]:
    """For a method that reaches for memory without an operator."""
    return lambda self, *args, **kwargs: getattr(self.realized(), name)(*args, **kwargs)


def _of_leaf(name: str) -> property:
    """A weight's autograd attributes are those of its parameter. Setting one makes it."""
    own = getattr(Tensor, name)

    def get(self: "StandIn") -> Any:
        successor = self.weight.matrix.successor if self.weight else ()
        return getattr(successor[0], name) if successor else own.__get__(self)

    def set(self: "StandIn", value: Any) -> None:
        if not self.weight:
            own.__set__(self, value)
        elif value is not get(self):
            setattr(self.realized(), name, value)

    return property(get, set)


class StandIn(Tensor):
    """A tensor that is computed whenever an operator reads it, so its type and shape cost nothing.

    Its views are stand-ins too. It gets memory when it is written, or its memory is handed out.
    """

    source: Source
    weight: Any = None  # The `Weight`, if it passes for a layer's parameter and is not a view.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Transformers would otherwise draw new weights for a layer that it has just loaded.
    _is_hf_initialized = True

    @staticmethod
    def __new__(cls: type["StandIn"], like: Tensor, device: torch.device, source: Source) -> Any:
        _watch_for_aliases()
        layout = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        torch._C._set_storage_access_error_msg(
            self, "a quantized weight has no memory of its own: use its clone()"
        )
        self.source = source
        return self

    def realized(self) -> Tensor:
        """The ordinary tensor that it stands for. Operators must not call this, but `source`."""
        return self.weight.realize(self) if self.weight else self.become(self.source(True).detach())

    def become(self, real: Any) -> Any:
        """Takes the place of a new tensor. `torch.utils.swap_tensors` refuses one with views."""
        self.__class__, real.__class__ = real.__class__, self.__class__
        self.__dict__, real.__dict__ = real.__dict__, self.__dict__
        torch._C._swap_tensor_impl(self, real)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view and isinstance(args[0], StandIn):
            # Inference mode leaves whole those that may copy, such as `to` and `reshape`.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return args[0]._viewed(lambda x: op(x, *args[1:], **kwargs))
        if torch.Tag.inplace_view in op.tags:  # Such as `t_` and `set_`.
            first, *others = _resolved(args, True)
            if isinstance(args[0], StandIn) and not args[0].weight:
                real = op(first.detach(), *others, **kwargs)
                _set_data(args[0], real)
                args[0].source = lambda writes: real
                return args[0]
            return op(first, *others, **kwargs)
        parameters = op._schema.arguments
        written = {p.name for p in parameters if p.alias_info and p.alias_info.is_write}
        args = [_resolved(x, p.name in written) for x, p in zip(args, parameters, strict=False)]
        return op(*args, **{name: _resolved(x, name in written) for name, x in kwargs.items()})

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        like = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        likes, source = view(like), self.weight.memory() if self.weight else self.source
        if isinstance(likes, Tensor):
            return StandIn(likes, self.device, lambda writes: view(source(writes)))
        return [self._viewed(lambda x, i=i: view(x)[i]) for i in range(len(likes))]  # type: ignore[misc]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.realized().data = value

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    requires_grad, grad = _of_leaf("requires_grad"), _of_leaf("grad")
    untyped_storage, data_ptr = _on_memory("untyped_storage"), _on_memory("data_ptr")
    share_memory_, __dlpack__ = _on_memory("share_memory_"), _on_memory("__dlpack__")
    apply_, map_ = _on_memory("apply_"), _on_memory("map_")

    def is_shared(self) -> bool:
        return self.source(False).is_shared()

    def tolist(self) -> Any:
        return self.source(False).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Mostly it is only read, which should leave the layer quantized."""
        array = self.source(False).numpy(force=force)
        if self.is_cpu:
            array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.source(False))


def _as_parameter(module: nn.Module, name: str, value: Any) -> Any:
    """A module's parameter has memory. `nn.Parameter` only marks a stand-in as one."""
    if not isinstance(value, StandIn):
        return None
    if value.weight:
        return value.realized()
    return value.become(nn.Parameter(value.source(True), value.requires_grad))


def _can_take_data(tensor: Tensor, data: Tensor) -> bool:
    """`tensor.data = data` asks this, and then takes the storage of `data` without an operator."""
    if isinstance(data, StandIn):
        _set_data(data, data.source(True))
    pair = [
        torch.empty(0, device=x.device) if isinstance(x, StandIn) else x for x in (tensor, data)
    ]
    on_device = "lazuli" in (tensor.device.type, data.device.type)
    keys = torch._C.DispatchKey
    key = keys.PrivateUse1 if on_device else keys.CompositeImplicitAutograd
    return torch.ops.aten._has_compatible_shallow_copy_type.default._op_dk(key, *pair)


@functools.cache
def _watch_for_aliases() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_as_parameter)
    # Only calls with a tensor subclass have this key.
    _library.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")
