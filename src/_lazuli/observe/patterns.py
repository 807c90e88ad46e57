"""Recognizes habits of programs that look like other causes, one trace at a time."""

import functools

import torch

from _lazuli.observe.difference import Difference
from _lazuli.observe.outline import Call, Layout, Outline, Phase
from _lazuli.observe.places import Place

_SORTS = ("aten::topk", "aten::sort")
_ALL_TRUE = ("aten::all", "aten::_is_all_true")


@functools.cache
def has_sizes_from_data(operator: str) -> bool:
    packet = getattr(torch.ops.aten, operator.removeprefix("aten::"), None) if operator else None
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(torch.Tag.dynamic_output_shape in overload.tags for overload in overloads)


def ends_in_routing(trace: Outline) -> bool:
    """Whether what it has computed decides the sizes of what follows."""
    if trace.ending.cause == "host_read":
        return any(operator in _SORTS for operator, _ in trace.places)
    return trace.ending.cause == "library" and has_sizes_from_data(trace.ending.operator)


def continues(first: Outline, second: Outline) -> bool:
    """Whether the second takes up an array that the first had just made when it was cut."""
    if first.ending.is_chosen:
        return False
    # A single number says nothing: any step may make one, and take one.
    made = {s.bytes for s in first.slots if s.is_output and not s.is_input and s.bytes > 8}
    return any(slot.is_input and slot.bytes in made for slot in second.slots)


def ends_in_validation(trace: Outline) -> bool:
    """As each distribution of torch.distributions does."""
    return trace.ending.cause == "host_read" and trace.calls[-1].operator in _ALL_TRUE


def has_backward(trace: Outline) -> bool:
    return any(call.phase == Phase.BACKWARD for call in trace.calls)


def _joins(trace: Outline) -> list[Call]:
    return [call for call in trace.calls if call.operator == "aten::cat"]


def _is_one_longer(old: Layout, new: Layout) -> bool:
    was, now = old.sizes.split(","), new.sizes.split(",")
    if len(was) != len(now) or not old.sizes or not new.sizes:
        return False
    return [int(b) - int(a) for a, b in zip(was, now, strict=True) if a != b] == [1]


def growth(old: Outline, new: Outline, found: Difference) -> tuple[Place, str] | None:
    """Where something is longer at each step, and in words what."""
    # Under torch.compile, the position that is written changes an option first.
    if found.cause not in ("shape", "slice", "option"):
        return None
    results = {(call.place, str(call.signature.layouts[-1])) for call in _joins(old)}
    grown = []
    for call in _joins(new):
        *operands, result = call.signature.layouts
        was = next((str(x) for x in operands if (call.place, str(x)) in results), str(result))
        if was != str(result):
            grown.append((new.slots[call.slots[-1]].bytes, call.place, f"{was} to {result}"))
    if grown:
        _, place, sizes = max(grown)  # Rather a cache than the mask that grows with it.
        return place, f"aten::cat makes it longer at each step, as from {sizes}"
    # A slice of a cache that is written in place, or all the tokens so far.
    writes = any(slot.is_input and slot.is_output for slot in new.slots) and not has_backward(new)
    for before, call in zip(
        old.calls[found.old.start :], new.calls[found.new.start :], strict=False
    ):
        if before.site != call.site:
            break
        for then, now in zip(before.signature.layouts, call.signature.layouts, strict=False):
            if _is_one_longer(then, now) and (writes or now.dtype == "i64"):
                return call.place, f"it is one longer at each step, as from {then} to {now}"
    return None
