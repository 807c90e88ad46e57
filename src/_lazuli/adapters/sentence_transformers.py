"""sentence-transformers takes its default device from a fixed list."""

from typing import Any

from _lazuli.adapters.patching import Adapter, amend


def _adapt(library: Any) -> None:
    amend(library.util, "get_device_name", lambda _: "lazuli")


ADAPTERS = [Adapter("the device as the default", "sentence_transformers", ">=3,<7", _adapt)]
