"""Counts and times of what Lazuli has done in this process."""

from lazuli_compile.metrics import as_dict, counter, fallbacks, library_calls, report, reset, timer

__all__ = ["as_dict", "counter", "fallbacks", "library_calls", "report", "reset", "timer"]
