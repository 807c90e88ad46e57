"""sentence-transformers; tested with 6.3. It takes its default device from a fixed list."""

from typing import Any

from _lazuli.adapters.patching import wrap


def _adapt(module: Any) -> None:
    wrap(module, "get_device_name", lambda _: "lazuli")


ADAPTS = {"sentence_transformers.util.environment": _adapt}
