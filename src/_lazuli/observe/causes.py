"""Why a trace may be compiled again, what else may waste time, and what to do about each."""

from typing import NamedTuple

# No cure is offered that saves less of the time than this.
LEAST_SHARE = 0.1


class Cause(NamedTuple):
    title: str
    advice: str
    # Differences with a higher rank often only follow from one with a lower rank.
    rank: int = 0

    @property
    def has_cure(self) -> bool:
        return not self.advice.startswith("Nothing:")


CAUSES = {
    "shape": Cause("a changed shape", "Pad to a few fixed sizes."),
    "slice": Cause(
        "a slice of changing size",
        "Work on the whole tensor, and choose the part with a mask and torch.where.",
    ),
    "dtype": Cause("a changed dtype", "Convert the data to one dtype before it reaches the step."),
    "strides": Cause("changed strides", "Pass it in one layout, for example with .contiguous()."),
    "sharding": Cause("a changed sharding", "Shard the tensor before the first step.", 1),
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

# What shows only over many steps, or only in their times.
HABITS = {
    "growing_cache": Cause(
        "a growing cache or sequence",
        "With Transformers, pass custom_generate=lazuli.generate. Otherwise allocate it whole, "
        "write it with index_copy_, mask the unused part, and wrap the step in lazuli.capture.",
    ),
    "routing": Cause(
        "routing by data",
        "Keep the sizes fixed: weight by a mask, give each expert a fixed capacity, or sort the "
        "rows for one torch._grouped_mm. Then lazuli.capture can hold the step too.",
    ),
    "pieces": Cause(
        "a step cut in pieces",
        "Move that out of the step, or decide with torch.where. Then wrap the step in "
        "lazuli.capture.",
    ),
    "graph_breaks": Cause(
        "a step cut in pieces by graph breaks",
        "Compile with fullgraph=True, which names each break, and remove them.",
    ),
    "python": Cause(
        "Python, in the step that ends", "Wrap the step in lazuli.capture, which runs it once."
    ),
    "sparse_step": Cause(
        "Python, in a step with sparse gradients",
        "lazuli.capture cannot hold those. Look the rows up outside it, capture the dense part, "
        "and have that return the rows' gradient for rows.backward().",
    ),
    "generation": Cause(
        "the model's Python, in generate",
        "Pass custom_generate=lazuli.generate, which runs it once.",
    ),
    "around_graphs": Cause(
        "Python, around the compiled call",
        "Compile more of the loop as one function, or use the device with lazuli.capture.",
    ),
    "retracing": Cause(
        "a failed guard of torch.compile", "Run with TORCH_LOGS=recompiles, which names the guard."
    ),
    "slow_fallback": Cause(
        "a slow fallback", "Write it with operators that have generated code, or call it less."
    ),
    "traffic": Cause(
        "needless memory traffic",
        "Take out the rows that change, work on those, and put them back with index_copy_.",
    ),
    "draws": Cause(
        "random masks", 'For dropout, set lazuli.config.dropout = "counter"; the masks then differ.'
    ),
    "pause": Cause(
        "other work, before the operator",
        "If it prepares data, leave that to a DataLoader's workers. If it computes with CPU "
        "tensors, move them to the device or into the compiled function.",
    ),
}
