"""Collects what ran while `lazuli.explain()` watched, and finds the cause of each compile."""

import os
import threading
from collections import Counter
from typing import NamedTuple

from _lazuli import _C
from _lazuli.observe import page, summary
from _lazuli.observe.causes import CAUSES
from _lazuli.observe.counts import calls
from _lazuli.observe.difference import EVICTION, first_difference, share
from _lazuli.observe.findings import Findings, Kernel, Recompile, Span, Trace
from _lazuli.observe.outline import Ending, Outline

# A recompile is compared with this many of the traces that ran last.
_CANDIDATES = 32


class _Compile(NamedTuple):
    trace: Trace
    ending: Ending
    was_evicted: bool
    candidates: list[Trace]


def _likeness(old: Outline, new: Outline) -> float:
    """0 if the two are different work, rather than two versions of one step."""
    same_ending = old.ending == new.ending
    places = share(old.places, new.places)
    inside = (old.places & new.places).total() / max(min(len(old.calls), len(new.calls)), 1)
    # A compiled graph's backward has the lines of its forward, and is no version of it.
    related = places > 0.8 if new.ending.cause == "compile" else inside >= 0.5
    if not (same_ending or related):
        return 0
    return places + 0.2 * same_ending + 0.1 * share(old.signatures, new.signatures)


def _recompile(compile: _Compile) -> Recompile | None:
    trace = compile.trace
    if compile.was_evicted:
        earlier, found = trace, EVICTION._replace(line=compile.ending.line)
    else:
        scores = {t: _likeness(t._outline, trace._outline) for t in reversed(compile.candidates)}
        if not any(scores.values()):
            return None
        earlier = max(scores, key=scores.__getitem__)
        found = first_difference(earlier._outline, trace._outline)
    advice = CAUSES[found.cause].advice
    return Recompile(trace, earlier, found.cause, found.line, found.what, advice, found)


def _fallback_counts() -> Counter[str]:
    return Counter(calls(_C.FALLBACK_PREFIX))


class Explanation:
    """What `lazuli.explain()` saw. Printing it gives a summary."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self._lock = threading.RLock()
        self._recent: dict[int, Trace] = {}  # By key, in the order of their last runs.
        self._spans: list[Span] = []
        self._unexplained: list[_Compile] = []
        self._recompiles: list[Recompile] = []
        self._fallbacks_before = _fallback_counts()
        self._fallbacks_after: Counter[str] | None = None

    @property
    def recompiles(self) -> list[Recompile]:
        with self._lock:
            compiles, self._unexplained = self._unexplained, []
            self._recompiles += filter(None, map(_recompile, compiles))
            return list(self._recompiles)

    @property
    def fallbacks(self) -> dict[str, int]:
        """Calls that fell back, by operator."""
        after = _fallback_counts() if self._fallbacks_after is None else self._fallbacks_after
        return dict(after - self._fallbacks_before)

    def text(self, *, full: bool = False) -> str:
        """The summary; if `full`, with every trace and recompile however many there are."""
        return summary.render(self._findings(), full)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one self-contained page."""
        contents = page.render(self._findings())
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.write(contents)

    def __repr__(self) -> str:
        return self.text()

    def _findings(self) -> Findings:
        return Findings(self.traces, self.recompiles, self.fallbacks, self._spans)

    def _close(self) -> None:
        self._fallbacks_after = _fallback_counts()

    def _add(self, event: _C.Event) -> None:
        key, ending = event.snapshot.key(), Ending.of(event)
        with self._lock:
            trace = self._recent.pop(key, None) or self._new_trace(key, event)
            if event.first_run:
                trace.compiles += 1
                trace.compile_seconds += event.compile_ns / 1e9
                self._spans.append(Span(trace, True, event.compile_start_ns, event.compile_ns))
                candidates = list(self._recent.values())[-_CANDIDATES:]
                evicted = event.was_evicted or trace.runs > 0
                self._unexplained.append(_Compile(trace, ending, evicted, candidates))
            self._recent[key] = trace
            self._spans.append(Span(trace, False, event.start_ns, event.run_ns))
            trace._endings[ending] += 1
            trace.runs += 1
            trace.run_seconds += event.run_ns / 1e9
            for kernel, nanoseconds in zip(trace._kernels, event.kernel_ns, strict=False):
                kernel.nanoseconds += nanoseconds

    def _new_trace(self, key: int, event: _C.Event) -> Trace:
        outline = Outline(event, self._spans[-1].trace._outline if self._spans else None)
        kernels = [Kernel(*kernel) for kernel in event.kernels()]
        number, ending = len(self.traces) + 1, outline.ending
        trace = Trace(number, len(event.snapshot), ending.cause, ending.line, key, outline, kernels)
        self.traces.append(trace)
        return trace
