"""A captured function: finds the replay that suits a call, or runs the Python and keeps one."""

import contextlib
import dataclasses
import functools
import logging
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.autograd import forward_ad

from _lazuli import _C
from _lazuli.capture.arguments import Arguments
from _lazuli.capture.observer import invoke
from _lazuli.capture.recording import Attempt
from _lazuli.capture.replay import Replay

_MOST_SIGNATURES = 64
# Training and evaluation, with gradients and without, and a few modes or layouts of the arguments.
_MOST_REPLAYS = 16
# A training step needs up to three captures, for its gradients and its optimizer's state, and an
# evaluation may come in between.
_MOST_CAPTURES_IN_A_ROW = 6
# Shapes come in buckets, each captured before any is replayed. Plain values seldom do.
_MOST_NEW_VALUES_IN_A_ROW = 12
# Comparing more would take longer than all the other checks of a replay.
_MOST_ITEMS_SPELLED = 256
# A capture takes about as long as the Python of four calls, which four replays save. A function
# may run this many captures ahead of that.
_REPLAYS_FOR_A_CAPTURE = 4
_MOST_CREDIT = 32 * _REPLAYS_FOR_A_CAPTURE


def _is_power_of_two(count: int) -> bool:
    return count & (count - 1) == 0


@dataclasses.dataclass
class _Signature:
    replays: list[Replay] = dataclasses.field(default_factory=list)  # The last used first.
    misses: int = 0  # Since its last replay.
    trouble: str = ""  # Of its last capture.
    is_hopeless: bool = False

    def drop_expired(self) -> None:
        self.replays = [replay for replay in self.replays if not replay.guards.have_expired()]


class Replays:
    """Without `raises`, a call that reads a value on the host goes on as ordinary steps.

    `report` is told why calls keep running their Python.
    """

    def __init__(
        self, function: Callable[..., Any], report: Callable[[str], None], raises: bool = True
    ) -> None:
        self._last: weakref.ref[Replay] | None = None
        self._function, self._report, self._raises = function, report, raises
        self._signatures: dict[Hashable, _Signature] = {}
        self._credit = _MOST_CREDIT
        self._replayed = self._refused = self._new_values = 0
        self._next_audit = 2
        self._last_shapes: list[torch.Size] = []
        self._has_failed_audit = False
        # Arguments, such as options or a data set, whose contents have made a poor signature. While
        # the same objects are passed, only what is read of them counts.
        self._lasting: dict[int, object] = {}

    @property
    def last(self) -> Replay | None:
        """That of the last call, which used or made it."""
        return self._last() if self._last else None

    @last.setter
    def last(self, replay: Replay | None) -> None:
        self._last = weakref.ref(replay) if replay else None

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_owner: bool = False,
        arguments: Arguments | None = None,
        around_python: Callable[[], Any] = contextlib.nullcontext,
    ) -> Any:
        """With `has_owner`, the first argument is a method's `self`, which stands for itself.

        A caller that has the `arguments` already saves taking them apart. A call that is not
        replayed runs in the context `around_python()`.
        """
        is_transformed = (
            forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
        )
        if _C.is_capturing() or is_transformed or self._has_failed_audit:
            with around_python():
                return invoke(self._function, args, kwargs)
        named = {*self._lasting, id(args[0])} if has_owner else self._lasting
        arguments = arguments or Arguments(args, kwargs, named)
        signature = self._signatures.get(arguments.signature)
        for replay in signature.replays if signature else ():
            if signature and (operands := replay.operands(arguments)) is not None:
                self._count_replay(signature, replay)
                if self._replayed >= self._next_audit and replay.can_audit(operands):
                    self._audit(
                        replay, lambda: self._function(*args, **kwargs), operands, arguments
                    )
                return replay.run(operands, arguments)
        self.last = None
        if self._signatures or arguments.size > _MOST_ITEMS_SPELLED:
            self._lasting = {id(value): value for value in arguments.tensorless[has_owner:]}
        with around_python():
            if signature := self._worth_capturing(signature, arguments):
                attempt = Attempt(self._function, args, kwargs, arguments.named)
                return self._capture(signature, attempt)
            result = invoke(self._function, args, kwargs)
        _C.sync()
        return result

    def repeater(self, arguments: Arguments) -> Callable[[], Any]:
        """For calls like the last one, with these very arguments. Where that call's replay does not
        serve, or is due for an audit, it does nothing and gives None."""
        signature, replay = self._signatures.get(arguments.signature), self.last

        def repeat() -> Any:
            if not signature or not replay or signature.replays[:1] != [replay]:
                return None
            if self._replayed + 1 >= self._next_audit or self._has_failed_audit:
                return None
            if (operands := replay.operands(arguments)) is None:
                return None
            self._count_replay(signature, replay)
            return replay.run(operands, arguments)

        return repeat

    def _count_replay(self, signature: _Signature, replay: Replay) -> None:
        if signature.replays[0] is not replay:
            signature.replays = [replay, *(one for one in signature.replays if one is not replay)]
        signature.misses, signature.is_hopeless, self._new_values = 0, False, 0
        self.last, self._replayed = replay, self._replayed + 1
        self._credit = min(self._credit + 1, _MOST_CREDIT)

    def _audit(
        self, replay: Replay, call: Callable[[], Any], operands: Any, arguments: Arguments
    ) -> None:
        self._next_audit *= 2
        if not replay.audit(call, operands, arguments):
            self._has_failed_audit, self._signatures, self.last = True, {}, None
            raise _C.InternalError(
                "lazuli.capture: the Python has recorded other operators than a replay would have "
                "run, so earlier replays may have been wrong. This call has had its effect, and "
                "later ones will run their Python. Please report this fault of Lazuli's."
            )

    def _worth_capturing(
        self, signature: _Signature | None, arguments: Arguments
    ) -> _Signature | None:
        """Once captures have stopped paying, they are tried at ever longer intervals."""
        if signature is None:
            shapes = [tensor.shape for tensor in arguments.tensors]
            self._new_values = self._new_values + 1 if shapes == self._last_shapes else 0
            self._last_shapes = shapes
        else:
            signature.misses += 1
            if signature.misses >= _MOST_CAPTURES_IN_A_ROW and not signature.is_hopeless:
                signature.is_hopeless = True
                self._report(signature.trouble or self._why_none_holds(signature))
            if signature.is_hopeless:
                return signature if _is_power_of_two(signature.misses) else None
        if reason := self._why_too_many(signature):
            self._report(reason)
            self._refused += 1
            if not _is_power_of_two(self._refused):
                return None
        self._credit = max(self._credit - _REPLAYS_FOR_A_CAPTURE, 0)
        if signature is None:
            for oldest in list(self._signatures)[: 1 - _MOST_SIGNATURES]:
                self._signatures.pop(oldest, None)
        return signature or self._signatures.setdefault(arguments.signature, _Signature(misses=1))

    def _why_too_many(self, signature: _Signature | None) -> str:
        if signature is not None:
            is_spent = self._credit < _REPLAYS_FOR_A_CAPTURE
            return self._why_none_holds(signature) if is_spent else ""
        if self._new_values >= _MOST_NEW_VALUES_IN_A_ROW:
            return "an argument that is no tensor keeps changing. Pass it as a device tensor"
        if self._credit < _REPLAYS_FOR_A_CAPTURE or len(self._signatures) >= _MOST_SIGNATURES:
            return "its arguments have too many shapes or values. Pad them to a few shapes"
        return ""

    @staticmethod
    def _why_none_holds(signature: _Signature) -> str:
        if signature.replays and (name := signature.replays[0].guards.first_change()):
            return f"`{name}` keeps changing. Keep it in a device tensor, and write that in place"
        return (
            "the tensors that it uses keep being replaced, or lie differently. Write new values "
            "into the same device tensors, or pass them as arguments"
        )

    def _capture(self, signature: _Signature, attempt: Attempt) -> Any:
        # What has run as plain steps for a while must not raise when it is tried again.
        raises = self._raises and not signature.is_hopeless and not self._refused
        try:
            result = attempt.run(raises, signature.drop_expired)
        except BaseException:
            signature.misses -= 1
            self._credit += _REPLAYS_FOR_A_CAPTURE
            raise
        if attempt.replay is not None:
            signature.replays = [attempt.replay, *signature.replays[: _MOST_REPLAYS - 1]]
        elif attempt.trouble == signature.trouble:
            # Only the first call may have had something to set up.
            signature.is_hopeless = True
            self._report(attempt.trouble)
        self.last, signature.trouble = attempt.replay, attempt.trouble
        return result


class Captured:
    """It has the attributes of what it wraps, to read and to set."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        name, said = getattr(function, "__qualname__", type(function).__name__), list[str]()

        def report(trouble: str) -> None:
            if not said:
                said.append(trouble)
                logging.getLogger("lazuli").warning(
                    "lazuli: the captured %s runs its Python at every call, because %s.",
                    *(name, trouble),
                )

        self._replays = Replays(function, report)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], has_owner: bool) -> Any:
        if torch.compiler.is_compiling() or _C.is_capturing():
            return self.__wrapped__(*args, **kwargs)
        return self._replays.call(args, kwargs, has_owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, False)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self

        @functools.wraps(self.__wrapped__)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self._call(args, kwargs, True)

        return types.MethodType(method, owner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def _keeps_itself(self, name: str) -> bool:
        if name.startswith("__") or name == "_replays":
            return True
        wrapped = self.__wrapped__
        return isinstance(wrapped, types.MethodType) or not hasattr(wrapped, "__dict__")

    def __setattr__(self, name: str, value: object) -> None:
        if self._keeps_itself(name):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        if self._keeps_itself(name):
            super().__delattr__(name)
        else:
            delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self.__wrapped__,)


def capture(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a function or a module once for each signature of its arguments, and then replays it.

    A replay gives what the Python would, and is used only while all that the Python has read is
    unchanged. A host read or a data-dependent shape inside raises.
    """
    if not callable(function):
        raise TypeError(
            f"lazuli.capture takes a function or a module, not {type(function).__name__}"
        )
    return Captured(function)
