"""The counters that are kept for each operator."""

from _lazuli import _C


def calls(prefix: str) -> dict[str, int]:
    """Those with this prefix that are not zero, by operator."""
    counters = _C.counters().items()
    return {name.removeprefix(prefix): n for name, n in counters if name.startswith(prefix) and n}
