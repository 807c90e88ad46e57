"""Whether the Python state that a call read is still as it was."""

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
        for group in by_table.values():
            checks.begin_group(group[0][0].table)
            for variable, name in group:
                checks.add(variable.get, variable.args, variable.before, variable.is_sequence)
                self._names.append(name)
                self._held[id(variable.get)] = variable.get
                wanted = variable.before if variable.is_sequence else (variable.before,)
                self._hold((*variable.args, *wanted), expire)
        self._hold(also_named, expire)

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
