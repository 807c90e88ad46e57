"""Runs a function's Python once, observed, and makes of it something to replay."""

import gc
import weakref
from collections.abc import Callable, Container
from typing import Any

from _lazuli import _C
from _lazuli.capture.arguments import Arguments
from _lazuli.capture.guards import Guards
from _lazuli.capture.objects import items_of
from _lazuli.capture.observer import Abandoned, collector_paused
from _lazuli.capture.replay import (
    Replay,
    argument_leaves,
    call_apart,
    has_hooks,
    run_what_is_recorded,
)
from _lazuli.capture.results import Results, Unrepeatable
from _lazuli.capture.watch import Watch
from _lazuli.observe.places import at

_MOVE_OUT = "Do that outside the captured function"
_WRITE_IN_PLACE = f"{_MOVE_OUT}, or keep the state in a device tensor and write that in place"


class Attempt:
    """One run of the Python. Afterwards it has a `replay`, or the `trouble` that prevents one."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], named: Container[int]
    ) -> None:
        self.replay: Replay | None = None
        self.trouble = ""
        self._function, self._args, self._kwargs = function, args, kwargs
        self._spell = lambda: Arguments(args, kwargs, named)
        self._given = self._spell()

    # The call's garbage then stays young, where it is cheap to collect.
    @collector_paused()
    def run(self, raises: bool, on_expiry: Callable[[], None]) -> Any:
        modes = _C.RecordingMode
        recording = _C.start_recording(modes.RAISES if raises else modes.GIVES_UP)
        try:
            watch = Watch(recording, self._given)
            result = call_apart(lambda: watch.run(self._function, self._args, self._kwargs))
            recording.stop()
            self.trouble = (
                watch.obstacle or recording.obstacle or self._find_trouble(watch, recording)
            )
            if not self.trouble:
                self.replay = self._prepare(result, watch, recording, on_expiry)
        except Unrepeatable as error:
            self.trouble = f"it returns or stores {error}. {_MOVE_OUT}"
        except Abandoned:
            if _C.is_capturing():
                recording.stop()
                watch.restore()
            raise
        except BaseException:
            # As in eager, what came before the error has its effect.
            run_what_is_recorded(recording)
            raise
        if self.replay is None:
            if raises and recording.obstacle and not watch.obstacle:
                # The function has caught the error, and may have gone another way.
                raise RuntimeError(f"lazuli cannot capture this call: {recording.obstacle}")
            run_what_is_recorded(recording)
            return result

        operands = watch.operands()
        # Whatever is still alive once these are gone, the function has kept where none can see.
        del result
        gc.collect(0)
        replay, made = self.replay, recording.finish(operands)
        if replay.capture.kept() > 0:
            self.trouble = f"it keeps a new tensor, as in a cache or a log. {_MOVE_OUT}"
        elif replay.capture.reads_too_much():
            self.trouble = "it reads a large CPU tensor. Move that to the device"
        elif replay.capture.is_stale():
            self.trouble = f"it writes a CPU tensor. {_WRITE_IN_PLACE}"
        if self.trouble:
            self.replay = None
        return replay.conclude(made, operands, self._given)

    def _find_trouble(self, watch: Watch, recording: _C.Recording) -> str:
        for variable in watch.changes():
            is_seen = variable.is_read or (items_of, id(variable.table)) in watch.variables
            if is_seen or variable.put is None:
                name = watch.name_of(variable) or "a container"
                return (
                    f"it changes `{name}`{at(variable.place)}, and reads it too. {_WRITE_IN_PLACE}"
                )
        if not watch.keeps_layouts():
            return "it changes a tensor's layout, memory or requires_grad. Write only its contents"
        if not self._keeps_arguments():
            return f"it changes the Python objects that it is given. {_MOVE_OUT}"
        return self._trouble_with_autograd(watch, recording)

    def _keeps_arguments(self) -> bool:
        try:
            after = self._spell()
        except TypeError:  # They now hold what cannot be passed, such as a CPU tensor.
            return False
        given = self._given
        return (after.signature, after.addresses()) == (given.signature, given.addresses())

    def _trouble_with_autograd(self, watch: Watch, recording: _C.Recording) -> str:
        assert recording.capture is not None
        with_history = [x for x in self._given.tensors + watch.tensors if not x.is_leaf]
        if any(map(recording.capture.writes, with_history)):
            return "it writes a tensor that has an autograd history. Work on a copy of that"
        if any(map(has_hooks, argument_leaves(self._given))) or any(
            x._backward_hooks or x.retains_grad for x in self._given.tensors if not x.is_leaf
        ):
            return "an argument has a gradient hook. Put that on a tensor that the function names"
        if watch.is_differentiating and with_history:
            return "its backward pass may go on into an earlier autograd graph. Detach its inputs"
        if watch.is_differentiating and _C.has_accumulator_hooks(list(watch.leaves.values())):
            return "a gradient's accumulator has a hook. Put that on the parameter"
        return ""

    def _prepare(
        self, result: Any, watch: Watch, recording: _C.Recording, on_expiry: Callable[[], None]
    ) -> Replay:
        """Takes the call's new tensors from where it has left them, for the replay to put back."""
        assert recording.capture is not None
        passed = self._spell()
        passed.tensors = watch.operands()
        results, leaves = Results(passed, watch.outside), list(watch.leaves.values())
        now = _C.gradients_of(leaves)
        changed = [i for i, before in enumerate(watch.gradients) if now.get(i) is not before]
        read = [variable for variable in watch.variables.values() if variable.is_read]
        written = [variable for variable in watch.variables.values() if not variable.is_read]
        pins = [pin for pin in enumerate(self._given.addresses()) if pin[1] in watch.pinned]
        named = [x for x in self._given.tensors + self._given.holders if id(x) in watch.pinned]
        named += [watch.outside[rival][0] for rival in watch.rivals]
        named += self._given.others + watch.tensors
        offsets = [tensor.storage_offset() for tensor in self._given.tensors]
        places = {id(tensor): place for place, tensor in enumerate(passed.tensors)}
        unversioned = filter(recording.capture.writes, watch.with_same_version())
        replay = Replay(
            capture=recording.capture,
            code=watch.code_run(),
            guards=Guards([(v, watch.short_name(v)) for v in read], named, on_expiry),
            takes_leaves=bool(argument_leaves(self._given)),
            outside_leaves=list(map(weakref.ref, leaves[len(argument_leaves(self._given)) :])),
            with_gradient=[i for i, before in enumerate(watch.gradients) if before is not None],
            runs_backward=watch.is_differentiating,
            pins=pins,
            rivals=frozenset(watch.rivals - watch.pinned),
            offsets=offsets if watch.uses_offsets else None,
            strides=[tensor.stride() for tensor in passed.tensors],
            unversioned=[places.get(id(x), weakref.ref(x)) for x in unversioned],
            result=results.recipe(result),
            assignments=[(v.put, v.args, results.recipe(v.now())) for v in written if v.put],
            new_gradients=[(place, results.recipe(now.get(place))) for place in changed],
            differentiable=[i for i, tensor in enumerate(results.tensors) if tensor.requires_grad],
        )
        for tensor in results.tensors:
            recording.add_result(tensor)
        for variable in written:
            variable.set(variable.before)
        for place in changed:
            leaves[place].grad = None
        return replay
