"""Describes the checks on data. StableHLO cannot raise, so a program returns which one failed."""

import os

from torch.fx import Node

from _lazuli.observe.places import at, place_in
from _lazuli.tracing.assertions import BAD_INDEX, BAD_PROBABILITY

# For any other operator, a check is on its indices.
_CAUSES = {
    **dict.fromkeys(["div", "floor_divide", "fmod", "remainder"], "ZeroDivisionError"),
    "binary_cross_entropy": BAD_PROBABILITY,
    "_embedding_bag": "an index or an offset is out of range",
    "histc": "the range is not finite",
    "masked_scatter": "the source has fewer elements than the mask chooses",
}
# For a bad index, eager raises IndexError in these, and RuntimeError in all others.
_RAISE_INDEX_ERROR = ("cross_entropy", "embedding", "index", "nll_loss", "put", "select", "take")


def operator_of(node: Node) -> str:
    """The one in the user's program that led to this node."""
    return str(node.meta.get("custom", {}).get("operator", node.target))


def failure(node: Node, cause: str | None = None) -> dict[str, str]:
    """The manifest's entry for a check that this node makes."""
    name = operator_of(node).removeprefix("aten.").partition(".")[0]
    kernel = str(node.meta.get("original_aten", "")).removeprefix("aten.").partition(".")[0]
    usual = _CAUSES.get(kernel.rstrip("_").removesuffix("_forward_only"), BAD_INDEX)
    cause = cause or node.meta.get("custom", {}).get("assertion") or usual
    is_index_error = cause == BAD_INDEX and name.startswith(_RAISE_INDEX_ERROR)
    # The folders of the machine that exports are nothing to the one that runs.
    line = os.path.basename(place_in(node.stack_trace).line)
    return {
        "error": "IndexError" if is_index_error else "RuntimeError",
        "message": f"{cause}, in {name}{at(line)}",
    }
