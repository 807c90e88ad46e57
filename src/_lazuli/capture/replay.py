"""What stands in for a call: its trace, when that holds, and what the Python would have left."""

import dataclasses
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from _lazuli import _C
from _lazuli.capture.arguments import Arguments
from _lazuli.capture.guards import Guards
from _lazuli.capture.results import Parts, Recipe

_NO_BACKWARD = (
    b"a backward pass cannot enter a captured call, which keeps no autograd graph. Capture the "
    b"whole training step, with its backward(), or use torch.compile."
)


def argument_leaves(arguments: Arguments) -> list[torch.Tensor]:
    return [tensor for tensor in arguments.tensors if tensor.requires_grad and tensor.is_leaf]


def has_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


@dataclasses.dataclass(eq=False)
class Replay:
    """The gradients of the leaves are further arguments of the capture, and further results."""

    capture: _C.Capture
    code: frozenset[types.CodeType]  # Of the functions that ran.
    guards: Guards
    takes_leaves: bool  # Among its arguments. Its capture accepts no others that need a gradient.
    outside_leaves: list[weakref.ref[torch.Tensor]]  # They follow those among the arguments.
    with_gradient: list[int]
    runs_backward: bool
    # Arguments, as tensors and then holders, that must be the very objects that they were; and the
    # objects that the function tells from its arguments with `is`. The guards name them all.
    pins: list[tuple[int, int]]
    rivals: frozenset[int]
    offsets: list[Any] | None  # Of the arguments, if the function has looked at any.
    strides: list[tuple[int, ...]]  # Of the operands.
    # What is written with no new version: tensors from outside, and the positions of operands.
    unversioned: list[weakref.ref[torch.Tensor] | int]
    result: Recipe
    assignments: list[tuple[Callable[..., None], tuple[Any, ...], Recipe]]
    new_gradients: list[tuple[int, Recipe]]  # With the position of the leaf.
    differentiable: list[int]

    def _leaves(self, arguments: Arguments) -> list[Any]:
        given = argument_leaves(arguments) if self.takes_leaves else []
        return given + list(map(operator.call, self.outside_leaves))

    def operands(self, arguments: Arguments) -> list[torch.Tensor] | None:
        """None unless it would do what the Python would."""
        if not self.guards.hold() or not self._takes(arguments):
            return None
        leaves = self._leaves(arguments)
        gradients = _C.gradients_of(leaves)
        if list(gradients) != self.with_gradient:
            return None
        if self.runs_backward and (
            _C.has_accumulator_hooks(leaves) or any(map(has_hooks, argument_leaves(arguments)))
        ):
            return None
        operands = [*arguments.tensors, *gradients.values()]
        return operands if self.capture.accepts(operands) and not self.capture.is_stale() else None

    def _takes(self, arguments: Arguments) -> bool:
        if self.pins or self.rivals:
            given = arguments.addresses()
            if any(given[place] != address for place, address in self.pins):
                return False
            if not self.rivals.isdisjoint(given):
                return False
        offsets = self.offsets
        return offsets is None or offsets == [x.storage_offset() for x in arguments.tensors]

    def run(self, operands: list[torch.Tensor], arguments: Arguments) -> Any:
        replay = self._replay_keeping_versions if self.unversioned else self.capture.replay
        return self.conclude(replay(operands), operands, arguments)

    def _replay_keeping_versions(self, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """A capture counts every write, which would fail a backward pass that is still to come."""
        found: list[Any] = [operands[x] if isinstance(x, int) else x() for x in self.unversioned]
        with torch._C.DisableTorchFunction():
            tensors = tuple([tensor for tensor in found if not tensor.is_inference()])
            versions = tuple([tensor._version for tensor in tensors])
        try:
            return self.capture.replay(operands)
        finally:
            torch._C._autograd._unsafe_set_version_counter(tensors, versions)

    def conclude(
        self, results: list[torch.Tensor], operands: list[torch.Tensor], arguments: Arguments
    ) -> Any:
        for place in self.differentiable:
            refusal = torch._C._functions.DelayedError(_NO_BACKWARD, 1)
            with torch.enable_grad():
                results[place] = refusal(results[place].requires_grad_())
        parts = Parts(results, operands, arguments.holders)
        if self.new_gradients:
            leaves = self._leaves(arguments)
            for place, gradient in self.new_gradients:
                leaves[place].grad = gradient(parts)
        for put, args, value in self.assignments:
            put(*args, value(parts))
        return self.result(parts)

    def can_audit(self, operands: list[torch.Tensor]) -> bool:
        """A stride of a dimension of size 1 changes no result, but may change the operators."""
        return self.strides == [tensor.stride() for tensor in operands]

    def audit(
        self, call: Callable[[], Any], operands: list[torch.Tensor], arguments: Arguments
    ) -> bool:
        """Whether the Python still records this trace. If it does, none of that has run; if not,
        all of it has."""
        leaves = self._leaves(arguments)
        gradients = [leaf.grad for leaf in leaves]
        recording = _C.start_recording(_C.RecordingMode.AUDITS)
        is_repeated = False
        try:
            call_apart(call)
            recording.stop()
            is_repeated = recording.repeats(self.capture, operands)
        finally:
            if not is_repeated:
                run_what_is_recorded(recording)
        if is_repeated:
            for place, _ in self.new_gradients:
                leaves[place].grad = gradients[place]
        return is_repeated


def call_apart(call: Callable[[], Any]) -> Any:
    """A cast that autocast remembers would be no part of the recording, or would outlive it."""
    torch.clear_autocast_cache()
    try:
        return call()
    finally:
        torch.clear_autocast_cache()


def run_what_is_recorded(recording: _C.Recording) -> None:
    """As an ordinary step, which fills the tensors that the Python has made."""
    recording.stop()
    if recording.capture is not None:
        recording.finish([])
