"""An explanation as text that fits a screen."""

from collections import defaultdict

from _lazuli.observe.causes import CAUSES
from _lazuli.observe.findings import Findings, Recompile, Trace
from _lazuli.observe.outline import at

_TRACES = 6
_GROUPS = 3
_FALLBACKS = 4


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _calls(counts: dict[str, int], limit: int | None) -> str:
    shown = [f"{name} x{count}" for name, count in counts.items()][:limit]
    return ", ".join(shown + ["..."] * (len(shown) < len(counts)))


def headline(findings: Findings, limit: int | None = None) -> str:
    traces = findings.traces
    fallbacks = _calls(findings.fallbacks, limit)
    return (
        f"{counted(sum(t.runs for t in traces), 'step')}, {counted(len(traces), 'trace')}, "
        f"{counted(sum(t.compiles for t in traces), 'compile')}: "
        f"{sum(t.compile_seconds for t in traces) * 1e3:.1f} ms compiling, "
        f"{sum(t.run_seconds for t in traces) * 1e3:.1f} ms running. "
        + (f"Fallbacks: {fallbacks}." if fallbacks else "No fallbacks.")
    )


def ended_by(trace: Trace, limit: int | None = None) -> str:
    endings = [str(ending) for ending, _ in trace._endings.most_common(limit)]
    others = len(trace._endings) - len(endings)
    return "; ".join(endings + [f"{others} more"] * (others > 0))


def grouped(recompiles: list[Recompile]) -> list[list[Recompile]]:
    """Those with one cause on one line together: large groups first, and harmless ones last."""
    groups = defaultdict(list)
    for recompile in recompiles:
        groups[recompile.cause, recompile.line].append(recompile)
    return sorted(groups.values(), key=lambda g: (g[0].advice.startswith("Nothing:"), -len(g)))


def title(group: list[Recompile]) -> str:
    first = group[0]
    versus = "" if first.earlier is first.trace else f" (nearest: trace {first.earlier.number})"
    more = f", and {len(group) - 1} more like it" if len(group) > 1 else ""
    return f"Trace {first.trace.number}{versus}{more}: {CAUSES[first.cause].title}{at(first.line)}"


def _row(trace: Trace, limit: int | None) -> str:
    compile_ms = f"{trace.compile_seconds * 1e3:.1f}" if trace.compiles else "cached"
    fallbacks = f"; falls back: {_calls(trace.fallbacks, limit)}" if trace.fallbacks else ""
    return (
        f"{trace.number:>5}{trace.operators:>7}{trace.runs:>6}{compile_ms:>12}"
        f"{trace.run_seconds * 1e3:>9.2f}  {ended_by(trace, limit)}{fallbacks}"
    )


def render(findings: Findings, full: bool) -> str:
    traces, recompiles = findings.traces, findings.recompiles
    lines = [headline(findings, None if full else _FALLBACKS)]
    dearest = sorted(traces, key=lambda t: -t.compile_seconds - t.run_seconds)
    shown = traces if full else sorted(dearest[:_TRACES], key=lambda trace: trace.number)
    if shown:
        lines.append("trace    ops  runs  compile ms   run ms  ended by")
        lines += [_row(trace, None if full else 2) for trace in shown]
    groups = [[recompile] for recompile in recompiles] if full else grouped(recompiles)
    for group in groups if full else groups[:_GROUPS]:
        lines += ["", title(group), f"  {group[0].difference}", f"  To do: {group[0].advice}"]
    hidden = len(traces) - len(shown), 0 if full else sum(map(len, groups[_GROUPS:]))
    if any(hidden):
        lines.append(
            f"Not shown: {counted(hidden[0], 'trace')}, {counted(hidden[1], 'recompile')}. "
            "Use text(full=True), or --full."
        )
    # A file's name may hold what a terminal would obey.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
