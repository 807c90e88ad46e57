"""An explanation as text that fits a screen."""

from collections import defaultdict
from typing import NamedTuple

from _lazuli.observe.advice import advise, is_a_piece
from _lazuli.observe.causes import CAUSES
from _lazuli.observe.costs import measure_peak
from _lazuli.observe.findings import Advice, Cost, Findings, Part, Recompile, Trace
from _lazuli.observe.places import Place, at
from _lazuli.observe.words import counted, duration, size

_COSTS = 5
_COSTS_IN_FULL = 25
_TRACES = 4
_GROUPS = 2
_FALLBACKS = 4
_COLLECTIVES = 5

PARTS = {
    Part.PYTHON: "Python and recording",
    Part.COMPILING: "compiling",
    Part.KERNELS: "kernels",
    Part.LIBRARY: "library calls",
    Part.FALLBACKS: "fallbacks",
}
NO_ADVICE = "Nothing was found that would save a tenth of the time."


def _calls(counts: dict[str, int], limit: int | None) -> str:
    shown = [f"{name} x{count}" for name, count in counts.items()][:limit]
    return ", ".join(shown + ["..."] * (len(shown) < len(counts)))


def headline(findings: Findings, limit: int | None = None) -> str:
    traces = findings.traces
    fallbacks = _calls(findings.fallbacks, limit)
    return (
        f"{counted(sum(t.runs for t in traces), 'step')}, {counted(len(traces), 'trace')}, "
        f"{counted(sum(t.compiles for t in traces), 'compile')} "
        f"in {duration(findings.total_seconds)}, "
        f"and {duration(findings.seconds[Part.WATCHING])} more to watch them. "
        + (f"Fallbacks: {fallbacks}." if fallbacks else "No fallbacks.")
    )


def share_of(findings: Findings, seconds: float) -> float:
    return seconds / max(findings.total_seconds, 1e-9)


def remark(findings: Findings, part: Part) -> str:
    if part is Part.PYTHON and findings.start_up_seconds:
        return f"{duration(findings.start_up_seconds)} of it start-up, before the first step"
    if part is Part.COMPILING and findings.tracing_seconds:
        return f"{duration(findings.tracing_seconds)} of it torch.compile's tracing"
    return ""


def peak_memory(findings: Findings) -> str:
    if (memory := findings.memory) is None:
        return "No step has run."
    return (
        f"Peak memory: {size(memory.total)}, in trace {memory.trace.number}: inputs "
        f"{size(memory.inputs)}, results {size(memory.results)}, work {size(memory.work)}."
    )


def saving(findings: Findings, advice: Advice) -> str:
    whole = "the time after start-up" if findings.start_up_seconds else "the time"
    return f"Up to {duration(advice.seconds)}, {advice.share:.0%} of {whole}: {advice.title}"


def of_peak(findings: Findings, cost: Cost) -> str:
    """For what ATen runs, its kind instead."""
    if cost.part is not Part.KERNELS:
        return "fallback" if cost.part is Part.FALLBACKS else "library"
    try:
        peak = measure_peak(findings.threads)
    except MemoryError:
        return "unknown"
    useful = cost.bytes - cost.needless_bytes
    return f"{min(peak.share(cost.flops, useful, cost.seconds), 1):.0%}"


def costliest(findings: Findings, full: bool) -> list[Cost]:
    return findings.costs[: _COSTS_IN_FULL if full else _COSTS]


def ended_by(trace: Trace, limit: int | None = None) -> str:
    endings = [str(ending) for ending, _ in trace._endings.most_common(limit)]
    others = len(trace._endings) - len(endings)
    return "; ".join(endings + [f"{others} more"] * (others > 0))


def grouped(recompiles: list[Recompile]) -> list[list[Recompile]]:
    """Those with one cause on one line together: large groups first, and harmless ones last."""
    groups = defaultdict(list)
    for recompile in recompiles:
        groups[is_a_piece(recompile) or (recompile.cause, recompile.line)].append(recompile)
    return sorted(groups.values(), key=lambda g: (not has_cure(g[0]), -len(g)))


def has_cure(recompile: Recompile) -> bool:
    return CAUSES[recompile.cause].has_cure and not is_a_piece(recompile)


def title(group: list[Recompile]) -> str:
    first = group[0]
    versus = "" if first.earlier is first.trace else f" (nearest: trace {first.earlier.number})"
    more = f", and {len(group) - 1} more like it" if len(group) > 1 else ""
    cause = CAUSES[first.cause].title + at(first._found.place)
    if is_a_piece(first):
        cause = f"another piece of the step that is cut by {first.earlier._outline.ending}"
    seconds = duration(sum(r.trace.compile_seconds / r.trace.compiles for r in group))
    return f"Trace {first.trace.number}{versus}{more}, {seconds}: {cause}"


class Traffic(NamedTuple):
    """The collectives of one kind that one operator at one line needs, in a run of a trace."""

    trace: int
    kind: str
    operator: str
    place: Place
    calls: int
    bytes: int


def traffic(traces: list[Trace]) -> list[Traffic]:
    """The most bytes first."""
    sizes = defaultdict(list)
    for trace in traces:
        for each in trace.collectives:
            sizes[trace.number, each.kind, each.operator, each._place].append(each.bytes)
    found = [Traffic(*key, len(each), sum(each)) for key, each in sizes.items()]
    return sorted(found, key=lambda row: -row.bytes)


def _collectives(traces: list[Trace], full: bool) -> list[str]:
    rows = traffic(traces)
    shown = rows if full else rows[:_COLLECTIVES]
    lines = ["", "trace  count      bytes  collective, for each device and run"] if rows else []
    for row in shown:
        what = f"{row.kind} for {row.operator}" if row.operator else row.kind
        lines.append(f"{row.trace:>5}{row.calls:>7}{size(row.bytes):>11}  {what}{at(row.place)}")
    if rest := rows[len(shown) :]:
        calls, total = sum(row.calls for row in rest), sum(row.bytes for row in rest)
        lines.append(f"{'':>5}{calls:>7}{size(total):>11}  others")
    return lines


def _row(trace: Trace, limit: int | None) -> str:
    compile_ms = f"{trace.compile_seconds * 1e3:.1f}" if trace.compiles else "cached"
    fallbacks = f"; falls back: {_calls(trace.fallbacks, limit)}" if trace.fallbacks else ""
    return (
        f"{trace.number:>5}{trace.operators:>7}{trace.runs:>6}{compile_ms:>12}"
        f"{trace.run_seconds * 1e3:>9.2f}  {ended_by(trace, limit)}{fallbacks}"
    )


def _time(findings: Findings, full: bool) -> list[str]:
    lines = []
    for part, name in PARTS.items():
        seconds = findings.seconds[part]
        amounts = f"{duration(seconds):>10}{share_of(findings, seconds):>6.0%}"
        lines.append(f"  {name:<21}{amounts}  {remark(findings, part)}".rstrip())
    lines += [peak_memory(findings)]
    advice = advise(findings)
    for item in advice:
        lines += ["", saving(findings, item), f"  {item.evidence}", f"  To do: {item.cure}"]
    lines += [] if advice else [NO_ADVICE]
    if costs := costliest(findings, full):
        lines += ["", f"{'ms':>9}{'calls':>8}{'of peak':>10}  costliest"]
    for cost in costs:
        amounts = f"{cost.seconds * 1e3:>9.2f}{cost.calls:>8}{of_peak(findings, cost):>10}"
        lines.append(f"{amounts}  {cost.name}{at(cost.place)}")
    return lines


def render(findings: Findings, full: bool) -> str:
    traces, recompiles = findings.traces, findings.recompiles
    lines = [headline(findings, None if full else _FALLBACKS), *_time(findings, full)]
    dearest = sorted(traces, key=lambda t: -t.compile_seconds - t.run_seconds)
    shown = traces if full else sorted(dearest[:_TRACES], key=lambda trace: trace.number)
    if shown:
        lines += ["", "trace    ops  runs  compile ms   run ms  ended by"]
        lines += [_row(trace, None if full else 2) for trace in shown]
    lines += _collectives(traces, full)
    groups = [[recompile] for recompile in recompiles] if full else grouped(recompiles)
    lines += [""] if groups else []
    for group in groups if full else groups[:_GROUPS]:
        lines += [title(group), f"  {group[0].difference}"]
        lines += [f"  To avoid it: {group[0].advice}"] if full and has_cure(group[0]) else []
    hidden = len(traces) - len(shown), 0 if full else sum(map(len, groups[_GROUPS:]))
    if any(hidden):
        lines.append(
            f"Not shown: {counted(hidden[0], 'trace')}, {counted(hidden[1], 'recompile')}. "
            "Use text(full=True), or --full."
        )
    # A file's name may hold what a terminal would obey.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
