"""Whether the Python state that a call read is still as it was."""

import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from _lazuli import _C
from _lazuli.capture.natives import ATOMS, is_mutable
from _lazuli.capture.variables import Variable


class Guards:
    """They keep no module, tensor or function alive. Once one that they name has died they never
    hold again, and `on_expiry` is called."""

    def __init__(
        self,
        variables: Iterable[tuple[Variable, str]],
        also_named: Iterable[object],
        on_expiry: Callable[[], None],
    ) -> None:
        checks = self._checks = _C.Guards()
        # The callback must not lead back here, or they would outlive their replay.
        expired = self._expired = list[bool]()
        self._names: list[str] = []
        self._held: dict[int, object] = {}

        def expire(_: object) -> None:
            checks.expire()
            expired.append(True)
            on_expiry()

        by_table: dict[int, list[tuple[Variable, str]]] = {}
        for variable, name in variables:
            by_table.setdefault(id(variable.table), []).append((variable, name))
        named = list(also_named)
        for variable, name in itertools.chain(*by_table.values()):
            get, args, wanted = variable.get, variable.args, variable.before
            checks.add(get, args, wanted, variable.is_sequence, variable.table)
            self._names.append(name)
            self._held[id(get)] = get
            named += args
            named += wanted if variable.is_sequence else (wanted,)
        self._hold(named, expire)

    def _hold(self, values: Iterable[Any], expire: Callable[[object], None]) -> None:
        for value in values:
            if id(value) not in self._held:
                cls = type(value)
                is_weak = cls is types.FunctionType or (
                    cls not in ATOMS and is_mutable(cls) and cls.__weakrefoffset__ != 0
                )
                self._held[id(value)] = weakref.ref(value, expire) if is_weak else value

    def have_expired(self) -> bool:
        return bool(self._expired)

    def hold(self) -> bool:
        return self._checks.first_failure() < 0

    def first_change(self) -> str:
        """The name of a variable that has changed."""
        position = self._checks.first_failure()
        return self._names[position] if position >= 0 else ""
