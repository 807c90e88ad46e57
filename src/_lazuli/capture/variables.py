"""The Python state that a call has touched: objects older than the call, and parts of them."""

import gc
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from _lazuli import _C
from _lazuli.capture.natives import ATOMS, DICT_VIEWS
from _lazuli.observe.places import Place, place_of

MISSING = _C.MISSING
# They never change, so whoever can reach one can reach its parts.
_WRAPPERS = frozenset(
    {types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType}
    | {staticmethod, classmethod, property, partial, super, slice, *DICT_VIEWS}
)
# A path leaves these out, as in a state dict.
_UNNAMED = ("_parameters", "_buffers", "_modules", "__dict__", "")


class Variable:
    """`get(*args)` gave `before` when the call first touched it, and `put(*args, value)` sets it.

    A `get` that raises counts as giving MISSING. With `is_sequence`, it gives a new tuple.
    """

    is_read = True  # Otherwise the call overwrote it unseen.
    is_sequence = False
    table: dict[Any, Any] | None = None  # The dictionary that alone decides it.
    put: Callable[..., None] | None = None
    place = Place()  # Where it was written, if that is known.

    def __init__(
        self, get: Callable[..., Any], args: tuple[Any, ...], holder: object, key: object
    ) -> None:
        self.get, self.args, self.holder, self.key = get, args, holder, key
        self.before = self.now()

    def now(self) -> Any:
        try:
            return self.get(*self.args)
        except Exception:
            return MISSING

    def set(self, value: Any) -> None:
        if self.put is not None:
            self.put(*self.args, value)

    def has_changed(self) -> bool:
        return not _C.is_same(self.now(), self.before)


def put_entry(table: dict[Any, Any], key: object, _: object, value: object) -> None:
    # An OrderedDict keeps its order apart from its entries.
    kind: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    if value is MISSING:
        kind.pop(table, key, None)
    else:
        kind.__setitem__(table, key, value)


class Variables:
    """An object is *outside* if the call has reached it from something older than itself.

    All else is the call's own, and needs no guard.
    """

    def __init__(self) -> None:
        self.outside: dict[int, tuple[object, object, object]] = {}  # With its holder and key.
        self.variables: dict[Hashable, Variable] = {}
        self.frame: Any = None  # The one whose instruction is being looked at.

    def meet_tensor(self, tensor: torch.Tensor) -> None:
        """Called for each tensor from outside, before the call can have used it."""

    def meet_outside(self, value: object) -> None:
        """The same for any object."""

    def adopt(self, value: object, holder: object = None, key: object = "") -> None:
        if type(value) in ATOMS or value is MISSING or id(value) in self.outside:
            return
        self.outside[id(value)] = value, holder, key
        if type(value) in _WRAPPERS:
            for part in gc.get_referents(value):
                self.adopt(part, holder, key)
        else:
            self.meet_outside(value)

    def read(
        self,
        get: Callable[..., Any],
        args: tuple[Any, ...],
        holder: object,
        key: object = "",
        identity: Hashable = None,
        **traits: Any,
    ) -> Variable:
        """`identity` tells it from other variables, where the arguments' addresses do not."""
        identity = identity or (get, *map(id, args))
        variable = self.variables.get(identity)
        if variable is None:
            variable = self.variables[identity] = Variable(get, args, holder, key)
            for trait in traits.items():
                setattr(variable, *trait)
            if variable.is_read and not variable.is_sequence:
                self.adopt(variable.before, holder, key)
        return variable

    def entry(self, table: dict[Any, Any], key: Any, is_read: bool = True) -> Variable:
        identity = id(table), key
        variable = self.variables.get(identity)
        if variable is None:  # As `read` would, but most variables come this way.
            variable = self.variables[identity] = Variable(
                dict.get, (table, key, MISSING), table, key
            )
            variable.table, variable.put, variable.is_read = table, put_entry, is_read
            if is_read:
                self.adopt(variable.before, table, key)
        return variable

    def note_write(self, variable: Variable) -> None:
        if not variable.place.innermost:
            variable.place = place_of(self.frame)

    def changes(self) -> list[Variable]:
        """Those that the call has left changed."""
        return [variable for variable in self.variables.values() if variable.has_changed()]

    def restore(self) -> None:
        """Undoes them, the last first."""
        for variable in reversed(self.changes()):
            variable.set(variable.before)

    def name_of(self, value: object) -> str:
        """The path by which the call reached a variable, or an object from outside."""
        path: list[str] = []
        link: Any = self.outside.get(id(value))
        if isinstance(value, Variable):
            link = None, value.holder, value.key
        while link is not None and len(path) < len(self.outside):
            _, holder, key = link
            path.append(str(key) if isinstance(key, str | int) else "[...]")
            link = self.outside.get(id(holder))
        return ".".join(part for part in reversed(path) if part not in _UNNAMED).replace(".[", "[")
