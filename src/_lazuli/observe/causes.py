"""Why a trace may be compiled again, and what to do about each reason."""

from typing import NamedTuple


class Cause(NamedTuple):
    title: str
    advice: str
    # Differences with a higher rank often only follow from one with a lower rank.
    rank: int = 0


CAUSES = {
    "shape": Cause("a changed shape", "Pad to a few fixed sizes, or drop the last short batch."),
    "dtype": Cause("a changed dtype", "Convert the data to one dtype before it reaches the step."),
    "strides": Cause("changed strides", "Pass it in one layout, for example with .contiguous()."),
    "option": Cause("a changed argument", "Keep sizes, dimensions and flags fixed across steps."),
    "branch": Cause(
        "a Python branch", "Each path compiles once. If there are many, choose with torch.where."
    ),
    "gradient": Cause(
        "gradients set to None against zeroed",
        "Call zero_grad(set_to_none=True), the default, in every step. "
        "Accumulating gradients costs this one compile.",
    ),
    "optimizer_state": Cause(
        "optimizer state made on the first step", "Nothing: this happens once."
    ),
    "host_read": Cause(
        "a host read", "Read values after the step has ended, or at the same place in every step."
    ),
    "cut": Cause("a step that ended elsewhere", "End every step at the same place, with sync()."),
    "fallback": Cause(
        "a fallback", "Use operators that have generated code; lazuli.strict() finds the others."
    ),
    "eviction": Cause("an eviction", "Raise LAZULI_CACHE_SIZE or LAZULI_CACHE_BYTES."),
    "settings": Cause("changed settings", "Choose settings before the first step."),
    "live_tensor": Cause(
        "an extra live tensor",
        "Drop it before the step ends, or keep it in every step: live tensors are stored.",
        1,
    ),
    "number": Cause(
        "a changed number",
        "Nothing, if it happens once: the number is now an argument. Otherwise pass a tensor.",
        1,
    ),
    "requires_grad": Cause(
        "a change between training and inference", "Nothing: each compiles once.", 1
    ),
    "set_up": Cause("set-up in the first step", "Call lazuli.sync() before the loop.", 2),
    "storage": Cause("a changed storage", "Pass a clone rather than a view of a larger tensor.", 3),
    "wiring": Cause("other operands", "Pass the same tensors in the same roles in every step.", 3),
}
