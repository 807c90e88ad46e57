"""Runs a function's Python once, observed, and makes of it something to replay."""

import gc
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from _lazuli import _C
from _lazuli.capture.arguments import Arguments, check_dense, is_on_device
from _lazuli.capture.guards import Guards
from _lazuli.capture.objects import items_of
from _lazuli.capture.observer import Observer
from _lazuli.capture.replay import (
    Replay,
    argument_leaves,
    call_apart,
    has_hooks,
    run_what_is_recorded,
)
from _lazuli.capture.results import Results, Unrepeatable
from _lazuli.capture.variables import Variable
from _lazuli.observe.places import at, place_of

_MOVE_OUT = "Do that outside the captured function"
_PASS_IN = f"{_MOVE_OUT}, and pass in the result as a device tensor"
_WRITE_IN_PLACE = f"{_MOVE_OUT}, or keep the state in a device tensor and write that in place"
_GRADIENT = ("grad", "_grad")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_PLACED = ("storage_offset", "untyped_storage", "set_", "as_strided")


def _active_modes() -> tuple[Any, ...]:
    """Each `with torch.device(...)` makes a new mode, which is known by its device."""
    functions = torch.overrides._get_current_function_mode_stack()
    return (
        *[mode.device if type(mode).__name__ == "DeviceContext" else mode for mode in functions],
        *torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        *(torch._C._autograd._top_saved_tensors_default_hooks(True) or ()),
    )


# What operators depend on, without any Python asking for it.
_SETTINGS: list[tuple[Any, ...]] = [
    (torch.is_grad_enabled,),
    (torch.is_inference_mode_enabled,),
    *[(torch.is_autocast_enabled, device) for device in ("lazuli", "cpu")],
    *[(torch.get_autocast_dtype, device) for device in ("lazuli", "cpu")],
    (torch.get_default_dtype,),
    (torch.is_anomaly_enabled,),
    (torch._C._get_deterministic_algorithms,),
    (torch._C._get_flash_sdp_enabled,),
    (torch._C._get_math_sdp_enabled,),
    *[(setting.get,) for setting in _C.settings() if setting.name in ("dropout", "draws")],
]


class _Watch(Observer):
    """Adds to the Python state what is particular to tensors: gradients, hooks and addresses."""

    def __init__(self, recording: _C.Recording, arguments: Arguments) -> None:
        super().__init__()
        self.leaves: dict[int, torch.Tensor] = {}  # Those whose gradients matter.
        self.gradients: list[torch.Tensor | None] = []  # Theirs, before the call.
        self.tensors: list[torch.Tensor] = []  # From outside, and on the device.
        self.pinned: set[int] = set()
        self.rivals: set[int] = set()
        self.uses_offsets = self.is_differentiating = False
        self._recording, self._arguments = recording, arguments
        for tensor in arguments.tensors:
            recording.add_argument(tensor)
        for leaf in argument_leaves(arguments):
            self._follow_gradient(leaf)
        for get, *args in _SETTINGS:
            self.setting(get, tuple(args))
        modes = self.read(_active_modes, (), None, "an active mode", is_sequence=True)
        for value in (*modes.before, *arguments.others):
            self.adopt(value)

    def obstruct(self, what: str) -> None:
        """It may be another thread, which has to find the values of this one's tensors."""
        self._note_obstacle(what)
        self.stop()
        self._recording.give_up(self.obstacle)

    def _note_obstacle(self, what: str) -> None:
        if not self.obstacle:
            place = at(place_of(self.frame))
            self.obstacle = f"it uses {what}{place}, which a replay cannot check. {_PASS_IN}"

    def ignores(self, code: types.CodeType) -> bool:
        # It raises, after all that it does for other devices.
        return code is inspect.unwrap(torch.manual_seed).__code__ or super().ignores(code)

    def use_generator(self, name: str) -> None:
        """The recording goes on, and raises if there is a draw that it cannot repeat."""
        frame = self.frame
        while frame is not None and frame.f_code.co_filename != torch.utils.checkpoint.__file__:
            frame = frame.f_back if frame.f_globals.get("__name__") in _SAVING else None
        # Checkpointing puts back what it has saved.
        if frame is None:
            self._note_obstacle(f"a generator's {name}()")

    def meet_outside(self, value: object) -> None:
        self.identify(value)
        super().meet_outside(value)

    def identify(self, value: object) -> None:
        if self._arguments.has(value):
            self.pinned.add(id(value))

    def compare(self, first: object, second: object) -> None:
        for one, other in ((first, second), (second, first)):
            if self._arguments.has(one) and id(other) in self.outside:
                self.rivals.add(id(other))

    def meet_tensor(self, tensor: torch.Tensor) -> None:
        self._recording.note(tensor)
        with torch._C.DisableTorchFunction():
            if is_on_device(tensor):
                self.tensors.append(tensor)
            elif tensor.requires_grad:
                self.use_tensor(tensor, "grad")
            if self.is_differentiating:
                self._follow_leaf(tensor)

    def use_tensor(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.is_cpu and not hasattr(getattr(torch.Tensor, name, None), "__set__"):
            return self._recording.note_contents(tensor)
        if name.startswith(_PLACED):
            self.uses_offsets = True
        elif id(tensor) in self.leaves and name in _GRADIENT:
            pass
        elif id(tensor) in self.outside or self._arguments.has(tensor):
            self.adopt(tensor)
            if name in _GRADIENT and not tensor.is_cpu:
                self._follow_gradient(tensor)
            elif hasattr(descriptor := getattr(torch._C.TensorBase, name, None), "__set__"):
                self.read(descriptor.__get__, (tensor,), tensor, name, (id(tensor), name))  # type: ignore[union-attr]

    def differentiate(self) -> None:
        self.is_differentiating = True
        for tensor in self.tensors:
            self._follow_leaf(tensor)

    def _follow_leaf(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and is_on_device(tensor):
            self._follow_gradient(tensor)
            for name in _HOOKS:
                self.use_tensor(tensor, name)
                self.consume(getattr(tensor, name), is_deep=False)

    def _follow_gradient(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self.leaves:
            gradient = _C.gradients_of([leaf]).get(0)
            if gradient is not None:
                check_dense(gradient, "a gradient")
                self._recording.add_argument(gradient)
            self.leaves[id(leaf)] = leaf
            self.gradients.append(gradient)

    def short_name(self, variable: Variable) -> str:
        if isinstance(variable.key, str) and variable.key:
            return variable.key
        _, _, key = self.outside.get(id(variable.holder), (None, None, None))
        return key if isinstance(key, str) and key else "a container"


_SAVING = ("torch.random", "contextlib")


class Attempt:
    """One run of the Python. Afterwards it has a `replay`, or the `trouble` that prevents one."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], has_owner: bool
    ) -> None:
        self.replay: Replay | None = None
        self.trouble = ""
        self._function, self._args, self._kwargs = function, args, kwargs
        self._spell = lambda: Arguments(args, kwargs, has_owner)
        self._given = self._spell()
        for tensor in self._given.tensors:
            check_dense(tensor, "an argument")
        self._layouts = self._argument_layouts()

    def _argument_layouts(self) -> list[tuple[Any, ...]]:
        return [
            (x.untyped_storage()._cdata, x.storage_offset(), x.stride(), x.requires_grad)
            for x in self._given.tensors
        ]

    def run(self, raises: bool, on_expiry: Callable[[], None]) -> Any:
        modes = _C.RecordingMode
        recording = _C.start_recording(modes.RAISES if raises else modes.GIVES_UP)
        try:
            watch = _Watch(recording, self._given)
            result = call_apart(lambda: watch.run(self._function, self._args, self._kwargs))
            recording.stop()
            self.trouble = (
                watch.obstacle or recording.obstacle or self._find_trouble(watch, recording)
            )
            if not self.trouble:
                self.replay = self._prepare(result, watch, recording, on_expiry)
        except Unrepeatable as error:
            self.trouble = f"it returns or stores {error}. {_MOVE_OUT}"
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

        operands = self._given.tensors + [x for x in watch.gradients if x is not None]
        # Whatever is still alive once these are gone, the function has kept where none can see.
        del result
        gc.collect(1)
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

    def _find_trouble(self, watch: _Watch, recording: _C.Recording) -> str:
        for variable in watch.changes():
            is_seen = variable.is_read or (items_of, id(variable.table)) in watch.variables
            if is_seen or variable.put is None:
                name = watch.name_of(variable) or "a container"
                return (
                    f"it changes `{name}`{at(variable.place)}, and reads it too. {_WRITE_IN_PLACE}"
                )
        before, after = self._given, self._spell()
        if after.signature != before.signature or any(
            a is not b
            for a, b in zip(
                after.tensors + after.holders, before.tensors + before.holders, strict=True
            )
        ):
            return f"it changes the Python objects that it is given. {_MOVE_OUT}"
        if self._argument_layouts() != self._layouts or not recording.is_undisturbed():
            return "it changes a tensor's layout, memory or requires_grad. Write in place, under no_grad"
        return self._trouble_with_autograd(watch, recording)

    def _trouble_with_autograd(self, watch: _Watch, recording: _C.Recording) -> str:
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
        self, result: Any, watch: _Watch, recording: _C.Recording, on_expiry: Callable[[], None]
    ) -> Replay:
        """Takes the call's new tensors from where it has left them, for the replay to put back."""
        assert recording.capture is not None
        passed = self._spell()
        passed.tensors += [gradient for gradient in watch.gradients if gradient is not None]
        results, leaves = Results(passed, watch.outside), list(watch.leaves.values())
        now = _C.gradients_of(leaves)
        changed = [i for i, before in enumerate(watch.gradients) if now.get(i) is not before]
        read = [variable for variable in watch.variables.values() if variable.is_read]
        written = [variable for variable in watch.variables.values() if not variable.is_read]
        given = [*self._given.tensors, *self._given.holders]
        pins = [
            (place, id(value)) for place, value in enumerate(given) if id(value) in watch.pinned
        ]
        named = [given[place] for place, _ in pins] + self._given.others + watch.tensors
        named += [watch.outside[rival][0] for rival in watch.rivals]
        offsets = [tensor.storage_offset() for tensor in self._given.tensors]
        replay = Replay(
            capture=recording.capture,
            code=watch.code_run(),
            guards=Guards([(v, watch.short_name(v)) for v in read], named, on_expiry),
            outside_leaves=list(map(weakref.ref, leaves[len(argument_leaves(self._given)) :])),
            with_gradient=[i for i, before in enumerate(watch.gradients) if before is not None],
            runs_backward=watch.is_differentiating,
            pins=pins,
            rivals=frozenset(watch.rivals - watch.pinned),
            offsets=offsets if watch.uses_offsets else None,
            strides=[tensor.stride() for tensor in self._given.tensors],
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
