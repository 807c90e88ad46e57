"""Collects what ran while `lazuli.explain()` watched, and where the time went."""

import os
import threading
import time
from collections import Counter
from typing import NamedTuple

import torch

from _lazuli import _C
from _lazuli.observe import page, summary
from _lazuli.observe.account import Account, Entry
from _lazuli.observe.advice import advise
from _lazuli.observe.causes import CAUSES
from _lazuli.observe.costs import kernel_costs
from _lazuli.observe.counts import calls
from _lazuli.observe.difference import EVICTION, first_difference, share
from _lazuli.observe.findings import (
    Advice,
    Collective,
    Findings,
    Kernel,
    Memory,
    Part,
    Recompile,
    Span,
    Step,
    Trace,
)
from _lazuli.observe.loops import is_generating
from _lazuli.observe.outline import Ending, Outline, Phase

# A recompile is compared with this many of the traces that ran last.
_CANDIDATES = 32


class _Compile(NamedTuple):
    trace: Trace
    run: int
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
        earlier, found = trace, EVICTION._replace(place=compile.ending.place)
    else:
        scores = {t: _likeness(t._outline, trace._outline) for t in reversed(compile.candidates)}
        if not any(scores.values()):
            return None
        earlier = max(scores, key=scores.__getitem__)
        found = first_difference(earlier._outline, trace._outline)
    advice = CAUSES[found.cause].advice
    return Recompile(
        trace, earlier, found.cause, found.place.line, found.what, advice, found, compile.run
    )


def _memory(trace: Trace) -> Memory:
    slots = trace._outline.slots
    inputs = sum(slot.bytes for slot in slots if slot.is_input)
    results = sum(slot.bytes for slot in slots if slot.is_output and not slot.is_input)
    return Memory(trace, inputs, results, max(trace._bytes_taken - results, 0))


def _fallback_counts() -> Counter[str]:
    return Counter(calls(_C.FALLBACK_PREFIX))


class Explanation:
    """What `lazuli.explain()` saw. Printing it gives a summary."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self._locks: dict[int, threading.RLock] = {}
        self._recent: dict[int, Trace] = {}  # By key, in the order of their last runs.
        self._spans: list[Span] = []
        self._unexplained: list[_Compile] = []
        self._recompiles: list[Recompile] = []
        self._fallbacks_before = _fallback_counts()
        self._fallbacks_after: Counter[str] | None = None
        self._steps: list[Step] = []
        self._account = Account()
        self._threads = torch.get_num_threads()
        self._is_a_script = False  # Then its imports and its loading are no part of its work.
        self._start_up_seconds = 0.0
        self._start = time.monotonic()
        self._end: float | None = None

    @property
    def _lock(self) -> "threading.RLock":
        """Each process has its own, since another thread may hold it at a fork."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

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

    @property
    def collectives(self) -> list[Collective]:
        """Those of each trace, once."""
        return [collective for trace in list(self.traces) for collective in trace.collectives]

    @property
    def seconds(self) -> dict[str, float]:
        """The wall time, in parts."""
        return {part.value: seconds for part, seconds in self._findings().seconds.items()}

    @property
    def advice(self) -> list[Advice]:
        """The cures that would each save a tenth of the time or more, the best first."""
        return advise(self._findings())

    @property
    def peak_bytes(self) -> int:
        """The most that one step needed for its inputs, its results and its work."""
        memory = self._findings().memory
        return memory.total if memory else 0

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
        wall = (self._end or time.monotonic()) - self._start
        with self._lock:
            account, traces, steps = self._account, list(self.traces), list(self._steps)
            costs = kernel_costs(traces)
            seconds = dict.fromkeys(Part, 0.0)
            for cost in (*costs, *account.calls.values()):
                seconds[cost.part] += cost.seconds
            # A run is more than its kernels: it also takes memory, and packs weights.
            between = sum(t.run_seconds for t in traces) - sum(cost.seconds for cost in costs)
            seconds[Part.KERNELS] += max(between - sum(s.replay_seconds for s in steps), 0)
            seconds[Part.COMPILING] = account.tracing + sum(t.compile_seconds for t in traces)
            seconds[Part.WATCHING] = account.watching
            # With several threads at work, the others may add up to more than the wall time.
            seconds[Part.PYTHON] = max(wall - sum(seconds.values()), 0)
            return Findings(
                *(traces, self.recompiles, self.fallbacks, list(self._spans), steps),
                seconds=seconds,
                tracing_seconds=account.tracing,
                start_up_seconds=self._start_up_seconds,
                costs=sorted([*costs, *account.calls.values()], key=lambda cost: -cost.seconds),
                pauses=list(account.pauses.values()),
                memory=max(map(_memory, traces), key=lambda memory: memory.total, default=None),
                threads=self._threads,
            )

    def _close(self) -> None:
        self._fallbacks_after = _fallback_counts()
        self._end = time.monotonic()

    def _enter(self, entries: list[Entry]) -> None:
        with self._lock:
            self._account.enter(entries)

    def _add(self, event: _C.Event, entries: list[Entry]) -> None:
        key, ending = event.snapshot.key(), Ending.of(event)
        with self._lock:
            trace = self._recent.pop(key, None) or self._new_trace(key, event)
            if event.first_run:
                trace.compiles += 1
                trace.compile_seconds += event.compile_ns / 1e9
                self._spans.append(Span(trace, True, event.compile_start_ns, event.compile_ns))
                candidates = list(self._recent.values())[-_CANDIDATES:]
                evicted = event.was_evicted or trace.runs > 0
                self._unexplained.append(_Compile(trace, trace.runs, ending, evicted, candidates))
            self._recent[key] = trace
            self._add_step(trace, ending, event, entries)
            self._spans.append(Span(trace, False, event.start_ns, event.run_ns))
            trace._endings[ending] += 1
            trace.runs += 1
            trace.run_seconds += event.run_ns / 1e9
            trace._bytes_taken = max(trace._bytes_taken, event.bytes_taken)
            for kernel, nanoseconds in zip(trace._kernels, event.kernel_ns, strict=False):
                kernel.nanoseconds += nanoseconds

    def _add_step(
        self, trace: Trace, ending: Ending, event: _C.Event, entries: list[Entry]
    ) -> None:
        account = self._account
        interval = account.enter(entries, ending.line)
        if self._is_a_script and not self._steps:
            self._start_up_seconds = sum(pause.seconds for pause in account.pauses.values())
            account.pauses.clear()
        if not event.was_replayed:
            self._threads = torch.get_num_threads()
        # Kernels may have run before a check failed.
        replay_seconds = (event.run_ns - sum(event.kernel_ns)) / 1e9 if event.was_replayed else 0
        if event.was_replayed:
            part = Part.FALLBACKS if event.has_defect else Part.LIBRARY
            account.add_call(part, "a whole step in ATen", ending.place, 1, replay_seconds)
        step = Step(
            *(trace, trace.runs, ending),
            is_new=event.first_run or (event.was_replayed and trace.runs == 0),
            is_generating=is_generating(),
            is_backward_graph=ending.cause == "compile" and event.source[2] == Phase.BACKWARD,
            calls_before=interval.calls,
            recording_seconds=interval.recording,
            tracing_seconds=interval.tracing,
            compile_seconds=event.compile_ns / 1e9 if event.first_run else 0,
            replay_seconds=replay_seconds,
        )
        self._steps.append(step)

    def _new_trace(self, key: int, event: _C.Event) -> Trace:
        outline = Outline(event, self._spans[-1].trace._outline if self._spans else None)
        kernels = [Kernel(*kernel) for kernel in event.kernels()]
        number, ending = len(self.traces) + 1, outline.ending
        trace = Trace(number, len(event.snapshot), ending.cause, ending.line, key, outline, kernels)
        for kind, size, origin in event.collectives():
            call = outline.calls[origin] if origin >= 0 else None
            operator, place = (call.operator, call.place) if call else ("", ending.place)
            trace.collectives.append(Collective(kind, size, operator, place.line, place))
        self.traces.append(trace)
        return trace
