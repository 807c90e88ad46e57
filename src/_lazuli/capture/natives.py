"""What is known of the types and functions that are written in C, whose insides cannot be traced.

Whatever is not listed here is opaque.
"""

import collections
import contextvars
import datetime
import decimal
import enum
import functools
import operator
import re
import threading
import types
import typing
import weakref
from typing import Any

import numpy as np
import torch

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size}
    | {torch.finfo, torch.iinfo, re.Pattern, decimal.Decimal, types.CodeType}
)
DICT_VIEWS = tuple(
    type(getattr(kind(), name)())
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
)
DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


class Kind(enum.Enum):
    INSTANCE = enum.auto()  # All that can change in it is in its attributes.
    TENSOR = enum.auto()
    CONTAINER = enum.auto()
    VIEW = enum.auto()  # Of a dictionary.
    ARRAY = enum.auto()
    OPAQUE = enum.auto()


_INSTANCES = (
    *ATOMS,
    *DESCRIPTORS,
    *(type, types.ModuleType, types.SimpleNamespace, BaseException, threading.local),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
    *(staticmethod, classmethod, property, super, functools.partial, types.CellType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
    *(weakref.ref, contextvars.ContextVar, type(functools.cache(id)), operator.itemgetter),
    *(np.number, np.bool_, np.dtype, np.ufunc, type(np.concatenate)),
    *(datetime.date, datetime.timedelta, torch.ScriptFunction, torch.Generator),
)
_KINDS: tuple[tuple[Kind, Any], ...] = (
    (Kind.TENSOR, torch._C.TensorBase),
    (Kind.INSTANCE, _INSTANCES),
    (Kind.CONTAINER, (dict, list, tuple, set, frozenset, slice, collections.deque)),
    (Kind.VIEW, (*DICT_VIEWS, types.MappingProxyType)),
    (Kind.ARRAY, (np.ndarray, bytearray)),
)
# These keep no state, or only what their maker gave them.
_STATELESS = re.compile(
    r"typing\.\w+|_typing\.\w+|builtins\.instancemethod|_lazuli\._C\.Setting"
    r"|torch\._C\.(_FunctionBase|FunctionSchema|Argument|_?\w*Type|DispatchKeySet|Stream)"
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def name_of_type(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def is_mutable(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_native(cls: type) -> bool:
    parts = vars(cls).values()
    return (
        not is_mutable(cls)
        or getattr(vars(cls).get("__new__"), "__self__", None) is cls
        or any(type(part) in DESCRIPTORS and part.__objclass__ is cls for part in parts)
        or any(type(part).__name__ == "instancemethod" for part in parts)  # Bound by pybind11.
    )


def native_base(cls: type) -> type:
    return next(c for c in cls.__mro__ if c is not typing.Generic and _is_native(c))


def kind_of(cls: type) -> Kind:
    base = native_base(cls)
    is_enumeration = "__members__" in dir(base)
    if base is object or is_enumeration or _STATELESS.fullmatch(name_of_type(base)):
        return Kind.INSTANCE
    return next((kind for kind, bases in _KINDS if issubclass(base, bases)), Kind.OPAQUE)


class Use(enum.Enum):
    """How far a function looks into its arguments. It has no other input, and no effect."""

    NONE = enum.auto()
    LENGTH = enum.auto()
    ITEMS = enum.auto()
    ALL = enum.auto()
    OPERATOR = enum.auto()  # As ALL, but it calls none of them.
    GETTER = enum.auto()  # It gives one of PyTorch's settings.
    SETTER = enum.auto()
    OPAQUE = enum.auto()


def _names(**modules: str) -> str:
    return "|".join(rf"{m.replace('__', '.')}\.({names})" for m, names in modules.items())


_USES = {
    Use.NONE: _names(
        builtins=r"isinstance|issubclass|callable|type|super|object|slice|property|\w*method"
        r"|__build_class__|__import__|(object|type|super)\.__(init|new|init_subclass|hash|eq|ne"
        r"|repr|instancecheck|subclasscheck|subclasshook|prepare)__|\w*(Error|Exception|Warning"
        r"|Iteration|Exit|Interrupt)(\..*)?|(function|property|\w+method)\.__\w+__",
        functools="partial.*",
        types=r"SimpleNamespace(\.__init__)?|GenericAlias",
        sys="exc_info|exception|getrecursionlimit|is_finalizing|intern",
        _abc=r"_abc_(instancecheck|subclasscheck|init)",
        _warnings=".*",
        _thread="_local",
        posix="fspath",
        _contextvars="copy_context",
        _lazuli___C="is_capturing|sync|resolve_checks|has_lowering",
        torch=r"(clear_autocast_cache|autocast_(in|de)crement_nesting|[fi]info|Tag)",
        torch___C=r"Generator|_log_api_usage_once|_(RAII|Disable|Enable|Auto|Inference|Exclude|Include|Set"
        r"|Force|Preserve|RecordFunction)\w+(\..*)?|DisableTorchFunction\w*(\..*)?|DispatchKey\w*"
        r"(\..*)?|_?(push_on|pop)_torch_(function|dispatch)_stack|_(un)?stash_obj_in_tls"
        r"|_(get|remove)_obj_(in|from)_tls|_is_key_in_tls|_(enter|exit)_dual_level"
        r"|_accelerator_getStream|_dynamo\.\w+\.set_autograd_compiler|_EngineBase\.is_checkpoint_valid|_get_(function|dispatch)_stack_at|_current_(graph_task_id|autograd_node)",
        torch___C___autograd=r"_(push|pop)_saved_tensors_default_hooks|_saved_tensors_hooks_\w+"
        r"|_make_saved_tensor|_[gs]et_(data_attr|creation_meta)",
        torch___C___profiler=r"_RecordFunctionFast(\..*)?",
        torch___C___functorch=r"_?(vmap|grad|jvp|func)_(in|de)crement_nesting|_?(un)?wrap_\w+"
        r"|_(add|remove)_batch_dim|maybe_\w+|current_level|peek_interpreter_stack|dlevel"
        r"|\w+_inplace_requires_grad_allowed",
    ),
    Use.LENGTH: _names(builtins="len|bool"),
    Use.ITEMS: _names(
        builtins="iter|next|list|tuple|dict|set|frozenset|zip|enumerate|reversed|mappingproxy",
        collections="OrderedDict|deque",
    ),
    Use.ALL: _names(
        builtins=r"abs|all|any|ascii|bin|chr|divmod|filter|format|hash|hex|map|max|min|oct|ord|pow"
        r"|range|repr|round|sorted|sum|(int|float|complex|str|bytes|bytearray|dict|tuple|list|set"
        r"|frozenset|range|code)(\..*)?|type\.(mro|__r?or__)|object\.__(str|format)__",
        collections=r"(defaultdict|OrderedDict|deque)(\..*)?",
        numpy=r"(?!fromfile|random|datetime64|.*\._?[gs]et)[\w.]+",
        math=".*",
        cmath=".*",
        itertools=".*",
        operator="itemgetter",
        re=r"(Pattern|Match)\..*",
        decimal="Decimal.*",
        _operator="(?!call).*",
        _functools="reduce|cmp_to_key",
        _collections=".*",
        _heapq=".*",
        _bisect=".*",
        _struct=".*",
        _string=".*",
        _json=".*",
        _hashlib=".*",
    ),
    Use.OPERATOR: _names(
        torch=r"(Size|device|dtype)(\..*)?|return_types\..*|from_numpy|frombuffer|\w+Tensor",
        torch___C=r"TensorBase(\..*)?|_(nn|linalg|fft|special|sparse|nested)\..*|_infer_size"
        r"|_has_torch_function\w*|_disabled_torch_\w+_impl|_dispatch_(keys|has_\w+)"
        r"|_group_tensors_by_device_and_dtype|_is_alias_of|_increment_version|_(make|unpack)_dual|_debug_\w+",
        torch___C___functorch=r"is_\w+tensor\w*|get_unwrapped",
        _lazuli___C="shard|shard_like",
    ),
    Use.SETTER: r"torch\.(_C\.)?_?(jit_)?set_\w+",
    Use.GETTER: r"torch\.(_C\.(_\w+\.)?)?_?(cuda_|dispatch_(tls_)?|accelerator_|mps_|xpu_)?"
    r"(is|get|has|are|len|top|profiler|warn)(_\w+|[A-Z]\w+)|torch\._C\._?\w+_enabled"
    r"|_lazuli\._C\.Setting\.get",
}
_OPERATORS = frozenset(dir(torch._C._VariableFunctions)) - {"from_file", "_print"}


@functools.lru_cache(maxsize=4096)
def use_of(name: str) -> Use:
    module, _, own = name.rpartition(".")
    if (module == "torch" and own in _OPERATORS) or module.startswith("torch._ops"):
        return Use.OPERATOR
    return next((use for use, names in _USES.items() if re.fullmatch(names, name)), Use.OPAQUE)


def getter_of(setter: str) -> Any:
    """PyTorch names the two alike. None if it has no such getter."""
    name = setter.rpartition("set_")[2]
    names = [f"{prefix}_{name}" for prefix in ("is", "_is", "get", "_get")]
    names += [f"_get_{name.removeprefix('sdp_use_')}_sdp_enabled"]
    return next((getattr(torch._C, name) for name in names if hasattr(torch._C, name)), None)
