"""The first real difference between two traces, in words."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from _lazuli.observe.alignment import Block, align
from _lazuli.observe.causes import CAUSES
from _lazuli.observe.outline import Call, Ending, Outline, Phase
from _lazuli.observe.places import Place, at
from _lazuli.xla.tiling import Text, Tiling

_FILLS = ("aten::zero_", "aten::fill_", "aten::arange", "aten::eye")
_GRADIENT_WRITES = ("aten::zero_", "aten::add_", "aten::copy_", "aten::clone")


class Difference(NamedTuple):
    cause: str
    place: Place
    what: str
    # The positions of the calls that show it.
    old: range = range(0)
    new: range = range(0)


EVICTION = Difference("eviction", Place(), "the same trace was compiled before, and then evicted")


def share(a: Counter[Any], b: Counter[Any]) -> float:
    """What two multisets have in common, from 0 to 1."""
    return (a & b).total() / max((a | b).total(), 1)


def _cut(ending: Ending, what: str) -> Difference:
    cause = ending.cause if ending.cause in ("host_read", "fallback") else "cut"
    return Difference(cause, ending.place, what)


def _number(word: int, is_float: bool) -> float:
    return struct.unpack("d", struct.pack("q", word))[0] if is_float else word


def _spread(sharding: Text | None) -> str:
    if sharding is None or not sharding[0]:
        return "whole on all devices" if sharding else "on no mesh"
    return f"sharded as {Tiling.parse(sharding).axes}"


def _ran(calls: Sequence[Call]) -> str:
    more = f" and {len(calls) - 1} more" if len(calls) > 1 else ""
    return f"{calls[0].operator}{at(calls[0].place)}{more}" if calls else "nothing there"


def _state_made(trace: Outline) -> int:
    """How many storages the optimizer makes and keeps."""
    return sum(
        call.phase == Phase.OPTIMIZER and trace.slots[slot].is_output > trace.slots[slot].is_input
        for slot, call in trace.makers.items()
    )


def _gradient_slots(trace: Outline) -> set[int]:
    backward = (call for call in trace.calls if call.phase in (Phase.BACKWARD, Phase.ZERO_GRAD))
    return {slot for call in backward for slot in call.written_slots()}


class _Comparison:
    def __init__(self, old: Outline, new: Outline) -> None:
        self.old, self.new = old, new
        self._fixed = dict(old.snapshot.fixed)
        self._params = new.snapshot.params()
        self._partners: dict[int, int] = {}
        self._partners_back: dict[int, int] = {}

    def differences(self) -> Iterator[Difference]:
        for block in align(self.old, self.new):
            if not block.matches:
                yield self._of_block(block)._replace(old=block.old, new=block.new)
                continue
            for i, j in zip(block.old, block.new, strict=True):
                for found in self._of_calls(self.old.calls[i], self.new.calls[j]):
                    yield found._replace(old=range(i, i + 1), new=range(j, j + 1))
        if self.old.snapshot.settings != self.new.snapshot.settings:
            yield Difference("settings", Place(), "a setting or the number of threads changed")

    def _of_block(self, block: Block) -> Difference:
        """Calls that only one of the traces has."""
        old, new = self.old, self.new
        removed = old.calls[block.old.start : block.old.stop]
        added = new.calls[block.new.start : block.new.stop]
        first = block.old.start == block.new.start == 0
        set_up = []
        while first and removed and removed[0].operator in _FILLS and self._is_kept(removed[0]):
            set_up.append(removed.pop(0))
        place = (added or removed or set_up)[0].place

        if found := self._of_cut(block, removed, added):
            return found
        if found := self._of_training(removed, added, place):
            return found
        if fallback := next((call for call in added + removed if call.signature.falls_back), None):
            what = f"{'this' if fallback in added else 'the earlier'} step calls {fallback}"
            return Difference("fallback", fallback.place, f"{what}, which has no generated code")
        if first and not added and (not removed or self._is_kept(removed[-1])):
            what = f"the earlier step also ran {_ran(set_up + removed)}, whose results are now data"
            return Difference("set_up", place, what)
        if len(both := added + removed) == 1 and both[0].operator == "aten::copy_":
            to, source = both[0].signature.layouts[:2]
            if to.dtype != source.dtype:
                step = "this" if added else "the earlier"
                return Difference("dtype", place, f"only {step} step converts {source} to {to}")
        return Difference("branch", place, f"it ran {_ran(removed)}; now it runs {_ran(added)}")

    def _is_kept(self, call: Call) -> bool:
        slots = map(self.old.slots.__getitem__, call.written_slots())
        return any(slot.is_output and not slot.is_input for slot in slots)

    def _of_cut(self, block: Block, removed: list[Call], added: list[Call]) -> Difference | None:
        if bool(removed) == bool(added):
            return None
        shorter, longer = (self.new, self.old) if removed else (self.old, self.new)
        step = "this step" if removed else "the earlier step"
        rest = removed or added
        last = (block.old.stop, block.new.stop) == (len(self.old.calls), len(self.new.calls))
        if last and shorter.ending != longer.ending:
            return _cut(
                shorter.ending, f"{step} was ended by {shorter.ending}, before {_ran(rest)}"
            )
        before = shorter.before
        if block.old.start > 0 or before is None or before.ending == longer.ending:
            return None
        if share(before.places, Counter(call.site for call in rest)) < 0.5:
            return None
        return _cut(before.ending, f"{step} is the rest of one that was cut by {before.ending}")

    def _of_training(
        self, removed: list[Call], added: list[Call], place: Place
    ) -> Difference | None:
        if all(call.phase == Phase.OPTIMIZER for call in added + removed):
            made = _state_made(self.old) - _state_made(self.new)
            if made != 0 and added + removed:
                what = "the optimizer made its state, now it reads it"
                what = what if made > 0 else "the optimizer makes state that it did not have"
                return Difference("optimizer_state", place, what)
            return None
        for trace, calls in ((self.old, removed), (self.new, added)):
            gradients = _gradient_slots(trace) if calls else set()
            for call in calls:
                if (
                    call.operator not in _GRADIENT_WRITES
                    or call.written_slots()[0] not in gradients
                ):
                    return None

        def gradient(calls: list[Call]) -> str:
            operators = {call.operator for call in calls}
            if "aten::zero_" in operators:
                return "zeroed"
            return "added to" if "aten::add_" in operators else "None before backward"

        was, now = gradient(removed), gradient(added)
        if was == now:
            return None
        return Difference("gradient", place, f"the gradient was {was}, now it is {now}")

    def _of_calls(self, old: Call, new: Call) -> Iterator[Difference]:
        """Calls of one operator."""
        if old.signature != new.signature:
            yield self._of_signatures(old, new)
            return
        for k, (label, is_float) in enumerate(new.signature.params):
            was, now = self._fixed.get(old.first_param + k), self._params[new.first_param + k]
            if was is not None and was != now:
                values = f"was {_number(was, is_float)}, now {_number(now, is_float)}"
                yield Difference("number", new.place, f"{label} of {new.operator} {values}")
        for k, (was, now) in enumerate(zip(old.slots, new.slots, strict=True)):
            if was not in self._partners and now not in self._partners_back:
                self._partners[was], self._partners_back[now] = now, was
                yield from self._of_slots(was, new, k)
            elif self._partners.get(was) != now:
                yield Difference("wiring", new.place, f"{self._name(new, k)} is another tensor")

    def _name(self, call: Call, k: int) -> str:
        if self.new.slots[call.slots[k]].is_input:
            return f"input {self.new.input_number(call.slots[k])}"
        role = "the result" if call.slots[k] in call.written_slots() else f"operand {k}"
        return f"{role} of {call.operator}"

    def _of_signatures(self, old: Call, new: Call) -> Difference:
        before, after = old.signature, new.signature
        changed = [
            (k, was, now)
            for k, (was, now) in enumerate(zip(before.layouts, after.layouts, strict=False))
            if was != now
        ]
        if len(before.layouts) != len(after.layouts):
            counts = f"took {len(before.written)} tensors, now {len(after.written)}"
            return Difference("shape", new.place, f"{new.operator} {counts}")
        if not changed or (changed[0][0] >= len(after.written) and before.options != after.options):
            old_options = ", ".join(o for o in before.options if o not in after.options)
            new_options = ", ".join(o for o in after.options if o not in before.options)
            what = f"had {old_options or 'its defaults'}, now {new_options or 'its defaults'}"
            return Difference("option", new.place, f"{new.operator} {what}")
        k, was, now = next(
            (c for c in changed if self.new.slots[new.slots[c[0]]].is_input), changed[0]
        )
        if str(was) == str(now):
            what = f"had strides [{was.strides}], now [{now.strides}]"
            return Difference("strides", new.place, f"{self._name(new, k)}, {now}, {what}")
        cause = "shape" if was.dtype == now.dtype else "dtype"
        # Where only the rows differ, it is a batch.
        is_a_box = was.sizes.partition(",")[2] != now.sizes.partition(",")[2]
        if cause == "shape" and is_a_box and was.strides == now.strides:
            cause = "slice"
        return Difference(cause, new.place, f"{self._name(new, k)} was {was}, now {now}")

    def _of_slots(self, old_slot: int, call: Call, k: int) -> Iterator[Difference]:
        was, now = self.old.slots[old_slot], self.new.slots[call.slots[k]]
        if was == now:
            return
        name = f"{self._name(call, k)}, {call.signature.layouts[k]},"
        maker = self.old.makers.get(old_slot, call)
        if (
            now.is_input > was.is_input
            and call.phase == Phase.BACKWARD
            and maker.operator in _FILLS
        ):
            yield Difference(
                "gradient", call.place, "the gradient was a fresh zero, now it is data"
            )
        elif was.is_input != now.is_input:
            what = (
                "was computed, now it is data" if now.is_input else "was data, now it is computed"
            )
            yield Difference("wiring", call.place, f"{name} {what}")
        elif (was.is_output, was.is_donated) != (now.is_output, now.is_donated):
            alive_now = now.is_output > was.is_output or now.is_donated < was.is_donated
            step = "this" if alive_now else "the earlier"
            what = f"{name} is still alive only at the end of {step} step"
            yield Difference("live_tensor", call.place, what)
        elif was.is_trained != now.is_trained:
            what = "is now being trained" if now.is_trained else "is no longer being trained"
            yield Difference("requires_grad", call.place, f"{name} {what}")
        elif was.bytes == now.bytes:
            what = f"{name} was {_spread(was.sharding)}, now it is {_spread(now.sharding)}"
            yield Difference("sharding", call.place, what)
        else:
            what = f"{name} lay in a storage of {was.bytes} bytes, now in one of {now.bytes}"
            yield Difference("storage", call.place, what)


def first_difference(old: Outline, new: Outline) -> Difference:
    best = None
    for found in _Comparison(old, new).differences():
        if best is None or CAUSES[found.cause].rank < CAUSES[best.cause].rank:
            best = found
        if CAUSES[best.cause].rank == 0:
            break
    best = best or Difference(
        "option", Place(), "the default dtype or an operator's overload changed"
    )
    return best if best.place.line else best._replace(place=new.ending.place)
