"""An explanation as one page, which has no script and loads nothing."""

import html
import importlib.resources
import itertools
import linecache
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from _lazuli.observe import summary
from _lazuli.observe.advice import advise
from _lazuli.observe.alignment import align
from _lazuli.observe.findings import Findings, Recompile, Span, Trace
from _lazuli.observe.outline import Call
from _lazuli.observe.places import Place
from _lazuli.observe.words import counted, duration

_TIMELINE_PIXELS = 1000
_CONTEXT_ROWS = 2
_MAX_ROWS = 200


class _Markup(str):
    """Text that is HTML already. Any other is escaped."""


def _tag(name: str, *children: Any, **attributes: Any) -> _Markup:
    opening = "".join(
        f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    inside = "".join(c if isinstance(c, _Markup) else html.escape(str(c)) for c in children)
    return _Markup(f"<{name}{opening}>{inside}</{name}>")


def _table(numbers: int, heads: Sequence[str], rows: Iterable[Sequence[Any]]) -> _Markup:
    """Its first columns hold numbers."""

    def row(cell: str, values: Sequence[Any]) -> _Markup:
        cells = (_tag(cell, v, class_="number" * (i < numbers)) for i, v in enumerate(values))
        return _tag("tr", *cells)

    return _tag("table", row("th", heads), *(row("td", values) for values in rows))


def _source(place: Place) -> _Markup:
    file, _, number = place.line.rpartition(":")
    code = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    return _tag("span", place, " ", _tag("code", code), class_="line")


def _split(findings: Findings) -> Iterator[_Markup]:
    bars, legend = [], []
    for part, name in summary.PARTS.items():
        seconds = findings.seconds[part]
        share = summary.share_of(findings, seconds)
        bars.append(_tag("span", class_=part.value, title=name, style=f"width:{share:.3%}"))
        remark = summary.remark(findings, part)
        label = (
            _tag("strong", f"{name} {share:.0%}"),
            _tag("span", duration(seconds), remark and f", {remark}", class_="line"),
        )
        legend.append(_tag("div", _tag("span", class_=f"swatch {part.value}"), *label))
    yield _tag("div", *bars, class_="split")
    yield _tag("div", *legend, class_="legend")
    yield _tag("p", summary.peak_memory(findings))


def _advice(findings: Findings) -> Iterator[_Markup]:
    advice = advise(findings)
    for item in advice:
        title = _tag("strong", summary.saving(findings, item))
        text = _tag("p", item.evidence), _tag("p", f"To do: {item.cure}")
        yield _tag("div", title, _source(Place(item.line)), *text, class_="advice")
    if not advice:
        yield _tag("p", summary.NO_ADVICE)


def _costliest(findings: Findings) -> _Markup:
    rows = (
        (
            f"{cost.seconds * 1e3:,.2f}",
            f"{summary.share_of(findings, cost.seconds):.1%}",
            cost.calls,
            summary.of_peak(findings, cost),
            _tag("code", cost.name),
            _source(cost.place),
        )
        for cost in summary.costliest(findings, full=False)
    )
    return _table(4, ("ms", "of the time", "calls", "of peak", "kernel or call", "source"), rows)


def _lane(name: str, spans: Iterable[Span], start: int, length: int) -> _Markup:
    bars, covered = [], -1
    for span in spans:
        left, width = (span.start_ns - start) / length, span.nanoseconds / length
        # Thousands of short steps would be drawn on the same pixels.
        if int((left + width) * _TIMELINE_PIXELS) <= covered:
            continue
        covered = int((left + width) * _TIMELINE_PIXELS)
        number = span.trace.number
        bar = _tag(
            "a",
            number if width > 0.015 else "",
            href=f"#trace-{number}",
            title=f"trace {number}: {span.nanoseconds / 1e6:.2f} ms",
            style=f"left:{left:.3%};width:{width:.3%}",
        )
        bars.append(bar)
    return _tag("div", _tag("span", name), _tag("div", *bars), class_=f"lane {name}")


def _timeline(spans: Sequence[Span]) -> Iterator[_Markup]:
    start = min(span.start_ns for span in spans)
    length = max(span.start_ns + span.nanoseconds for span in spans) - start + 1
    yield _lane("compiles", (span for span in spans if span.is_compile), start, length)
    yield _lane("steps", (span for span in spans if not span.is_compile), start, length)
    ticks = (_tag("span", f"{length * i / 4e6:,.1f} ms") for i in range(5))
    yield _tag("div", _tag("span"), _tag("div", *ticks), class_="lane axis")


def _side_by_side(recompile: Recompile) -> _Markup:
    old, new, found = recompile.earlier._outline, recompile.trace._outline, recompile._found
    pairs: list[tuple[int | None, int | None, str]] = []
    for block in align(old, new):
        for i, j in itertools.zip_longest(block.old, block.new):
            same = block.matches and old.calls[i].signature == new.calls[j].signature
            is_first = (i is not None and i in found.old) or (j is not None and j in found.new)
            pairs.append((i, j, "first" if is_first else "" if same else "changed"))
    marked = [row for row, (_, _, mark) in enumerate(pairs) if mark]
    begin = next((row for row in marked if pairs[row][2] == "first"), 0) - _MAX_ROWS // 4
    near = {row + step for row in marked for step in range(-_CONTEXT_ROWS, _CONTEXT_ROWS + 1)}
    shown = set(sorted(row for row in near if row >= begin)[:_MAX_ROWS])

    def cell(calls: list[Call], position: int | None, mark: str) -> _Markup:
        if position is None:
            return _tag("td")
        return _tag("td", calls[position], _source(calls[position].place), class_=mark)

    heads = (f"trace {trace.number}" for trace in (recompile.earlier, recompile.trace))
    rows = [_tag("tr", *(_tag("th", head) for head in heads))]
    for visible, group in itertools.groupby(range(len(pairs)), shown.__contains__):
        run = [pairs[row] for row in group]
        if visible:
            rows += [_tag("tr", cell(old.calls, i, m), cell(new.calls, j, m)) for i, j, m in run]
        else:
            gap = f"\N{HORIZONTAL ELLIPSIS} {counted(len(run), 'call')}"
            rows.append(_tag("tr", _tag("td", gap, colspan=2, class_="note")))
    return _tag("table", *rows, class_="sides")


def _recompile(group: list[Recompile], is_open: bool) -> _Markup:
    first = group[0]
    return _tag(
        "details",
        _tag("summary", summary.title(group)),
        _tag("p", first.difference),
        "" if first.earlier is first.trace else _side_by_side(first),
        **({"open": ""} if is_open else {}),
    )


def _kernels(trace: Trace, is_open: bool) -> _Markup:
    calls = trace._outline.calls
    rows = []
    for kernel in sorted(trace._kernels, key=lambda kernel: -kernel.nanoseconds)[:_MAX_ROWS]:
        origins = [calls[origin] for origin in sorted(kernel.origins)]
        operators = ", ".join(dict.fromkeys(c.operator.removeprefix("aten::") for c in origins))
        lines = map(_source, dict.fromkeys(call.place for call in origins))
        each = max(kernel.nanoseconds / trace.runs, 1)
        rates = f"{kernel.flops / each:.1f}", f"{kernel.bytes / each:.1f}"
        source = _tag("div", operators, *lines)
        rows.append((f"{each / 1e3:,.1f}", *rates, _tag("code", kernel.name), source))
    title = f"Trace {trace.number}: {counted(len(trace._kernels), 'kernel')}"
    return _tag(
        "details",
        _tag("summary", title, f", the slowest {len(rows)}" * (len(rows) < len(trace._kernels))),
        _table(3, ("\N{MICRO SIGN}s a run", "GFLOP/s", "GB/s", "kernel", "source"), rows),
        id=f"trace-{trace.number}",
        **({"open": ""} if is_open else {}),
    )


def _body(findings: Findings) -> Iterator[_Markup]:
    traces = findings.traces
    yield _tag("h1", "Lazuli report")
    yield _tag("p", summary.headline(findings))
    yield from _split(findings)
    yield from _advice(findings)
    if findings.costs:
        yield _tag("h2", "Costliest")
        yield _costliest(findings)
    if not traces:
        return
    yield _tag("h2", "Timeline")
    yield from _timeline(findings.spans)
    yield _tag("h2", "Traces")
    heads = ("trace", "operators", "runs", "compile ms", "run ms", "ended by", "fallbacks")
    rows = (
        (
            _tag("a", t.number, href=f"#trace-{t.number}"),
            t.operators,
            t.runs,
            f"{t.compile_seconds * 1e3:.1f}" if t.compiles else "cached",
            f"{t.run_seconds * 1e3:.2f}",
            summary.ended_by(t),
            ", ".join(t.fallbacks) or "none",
        )
        for t in traces
    )
    yield _table(5, heads, rows)
    if traffic := summary.traffic(traces):
        yield _tag("h2", "Collectives")
        yield _table(
            3,
            ("trace", "count", "bytes for each device", "kind", "operator", "source"),
            ((x.trace, x.calls, x.bytes, x.kind, x.operator, _source(x.place)) for x in traffic),
        )
    if groups := summary.grouped(findings.recompiles):
        yield _tag("h2", "Recompiles")
        yield from (_recompile(group, i == 0) for i, group in enumerate(groups))
    yield _tag("h2", "Kernels")
    busiest = max(traces, key=lambda trace: trace.run_seconds)
    yield from (_kernels(trace, trace is busiest) for trace in traces)


def render(findings: Findings) -> str:
    style = importlib.resources.files(__package__).joinpath("page.css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>Lazuli report</title><style>{style}</style>"
        f"{_tag('body', *_body(findings))}</html>\n"
    )
