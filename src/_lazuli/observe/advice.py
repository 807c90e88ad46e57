"""Puts each step's avoidable time down to a cause, and keeps the causes that are worth curing."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from _lazuli.observe import patterns
from _lazuli.observe.causes import CAUSES, HABITS, LEAST_SHARE, Cause
from _lazuli.observe.findings import Advice, Cost, Findings, Part, Recompile, Step
from _lazuli.observe.outline import Ending
from _lazuli.observe.places import Place, at
from _lazuli.observe.words import size

# What has happened fewer times is no habit: a longer run would not pay more for it. It is worth
# curing only if it alone is a wait.
_FEWEST_TIMES = 3
_A_WAIT = 1.0
# A read or two, as of a loss or an accuracy, leave a step whole enough.
_FEWEST_PIECES = 3
# Dropout draws its masks with these.
_DRAWS = ("aten::bernoulli", "aten::bernoulli_")


class _Charge(NamedTuple):
    cause: str
    place: Place
    what: str
    seconds: float
    times: int = 1
    group: str = ""  # Charges of one cause are added up if this is the same too.
    more_to_do: str = ""


def is_a_piece(recompile: Recompile) -> bool:
    """Whether the two traces are parts of one step, rather than two versions of it."""
    outline, earlier = recompile.trace._outline, recompile.earlier._outline
    if recompile.trace.runs == 1 and recompile.earlier.ended_by == "bound":
        return False  # It may never be cut at the same place again.
    if recompile.cause == "fallback" or patterns.growth(earlier, outline, recompile._found):
        return False
    while outline.before is not None and patterns.continues(outline.before, outline):
        outline = outline.before
        if outline is earlier:
            return True
    return False


def _routers(steps: Sequence[Step]) -> Iterator[tuple[str, Place] | None]:
    """For each step, what has made its sizes depend on data."""
    router = None
    for before, step in zip([None, *steps], steps, strict=False):
        calls = [call for call in step.calls_before if patterns.has_sizes_from_data(call[0])]
        outline = step.trace._outline
        if calls:
            router = calls[0]
        elif before is None or not step.is_new or before.ending.is_chosen:
            router = None
        elif not before.is_new:
            # The same step as ever has sorted something, and a new one follows.
            is_read = patterns.ends_in_routing(before.trace._outline)
            router = ("a host read", before.ending.place) if is_read else None
        elif router and not patterns.continues(before.trace._outline, outline):
            router = router if patterns.has_backward(outline) else None
        yield router


def _routing(router: tuple[str, Place], seconds: float) -> _Charge:
    what = f"the result of {router[0]} decides the sizes of what follows, and cuts the step"
    return _Charge("routing", router[1], what, seconds)


def _of_recompile(step: Step, recompile: Recompile) -> _Charge | None:
    old, new, found = recompile.earlier._outline, recompile.trace._outline, recompile._found
    seconds = step.compile_seconds + step.tracing_seconds + step.replay_seconds
    if growth := patterns.growth(old, new, found):
        return _Charge("growing_cache", *growth, seconds + step.recording_seconds)
    # Each new length of a prompt compiles, and there is nothing for the user to do about it.
    if step.is_generating and found.cause != "eviction":
        return None
    if not CAUSES[found.cause].has_cure or is_a_piece(recompile):
        return None
    return _Charge(found.cause, found.place, found.what, seconds)


def _cuts(steps: Sequence[Step], inside: Ending) -> tuple[Ending, Ending | None, int]:
    """Of the loop with this ending: what ends a whole step, what cuts it most, and its pieces."""
    positions = [i for i, step in enumerate(steps) if step.ending == inside]
    loop = steps[max(positions[0] - 1, 0) : positions[-1] + 2]
    counts = Counter(step.ending for step in loop if not step.is_backward_graph)
    recurring = [ending for ending, times in counts.most_common() if times >= _FEWEST_TIMES - 1]
    whole = next((ending for ending in recurring if ending.is_chosen), (recurring or [inside])[-1])
    cuts = Counter(
        first.ending
        for first, second in itertools.pairwise(loop)
        if first.ending != whole
        and not (first.is_backward_graph or second.is_backward_graph)
        and patterns.continues(first.trace._outline, second.trace._outline)
    )
    wholes = [i for i, step in enumerate(loop) if step.ending == whole]
    if not cuts or len(wholes) < 2:
        return whole, None, 1
    # The loop may start and end in the middle of a step.
    share = cuts.total() / len(loop) * (wholes[-1] - wholes[0]) / (len(wholes) - 1)
    return whole, cuts.most_common(1)[0][0], 1 + round(share)


def _for_capture(steps: list[Step]) -> str:
    """What else these steps need if they are to be captured."""
    traces = {step.trace._outline for step in steps}
    endings = {step.ending.cause for step in steps}
    needs = {
        " Keep host reads, such as .item(), outside it.": "host_read" in endings,
        " Give a distribution validate_args=False.": any(map(patterns.ends_in_validation, traces)),
        " Give an optimizer capturable=True, if it takes that.": "optimizer" in endings,
    }
    return "".join(need for need, applies in needs.items() if applies)


def _of_python(steps: Sequence[Step], repeated: list[Step]) -> _Charge:
    """The Python of steps that have run before."""
    seconds: Counter[Ending] = Counter()
    for step in repeated:
        seconds[step.ending] += step.recording_seconds  # type: ignore[assignment]
    whole, cut, pieces = _cuts(steps, max(seconds, key=seconds.__getitem__))
    charge = _Charge("python", whole.place, "", sum(seconds.values()), len(repeated))
    if any(step.has_sparse_tensors for step in steps):
        charge = charge._replace(cause="sparse_step")
    elif all(step.ending.cause != "compile" for step in repeated):
        charge = charge._replace(more_to_do=_for_capture(repeated))
    if cut is not None and pieces >= _FEWEST_PIECES and charge.cause == "python":
        cause = "graph_breaks" if cut.cause == "compile" else "pieces"
        what = f"each step runs as {pieces} traces, most often cut by {cut}"
        return charge._replace(cause=cause, place=cut.place, what=what)
    if any(step.ending.cause == "compile" for step in repeated):
        what = "it runs between the compiled graphs, and includes torch.compile's guards"
        return charge._replace(cause="around_graphs", what=what)
    operators = sum(step.trace.operators for step in repeated)
    what = f"it records the same steps again and again, {operators:,} operators in all"
    if cut is not None and cut.cause != "check":
        what += f"; a capture cannot hold {cut}"
    return charge._replace(what=what)


def _of_generation(repeated: list[Step]) -> _Charge:
    model = max(repeated, key=lambda step: step.trace.operators)
    what = f"the model records {model.trace.operators:,} operators again for each token"
    seconds = sum(step.recording_seconds + step.compile_seconds for step in repeated)
    return _Charge("generation", Place(model.ending.line), what, seconds, len(repeated))


def _of_steps(findings: Findings) -> Iterator[_Charge]:
    steps = findings.steps
    recompiles = {(recompile.trace, recompile._run): recompile for recompile in findings.recompiles}
    repeated: dict[bool, list[Step]] = {False: [], True: []}
    routed: set[tuple[Place, Ending]] = set()
    for step, router in zip(steps, _routers(steps), strict=True):
        recompile = recompiles.get((step.trace, step.run))
        if router and not step.is_generating:
            # Fixed sizes would have to be compiled once too.
            if (router[1], step.ending) in routed:
                lost = step.compile_seconds + step.tracing_seconds + step.replay_seconds
                yield _routing(router, lost + step.recording_seconds)
            routed.add((router[1], step.ending))
        elif recompile is not None:
            charge = _of_recompile(step, recompile)
            if charge and charge.cause == "growing_cache" and step.is_generating:
                repeated[True].append(step)
            elif charge:
                yield charge
        elif step.is_new or step.ending.cause == "capture":
            continue
        elif step.tracing_seconds:
            what = "Dynamo traced the function again, and came to the same graph"
            yield _Charge("retracing", step.ending.place, what, step.tracing_seconds)
        elif step.ending.cause == "library" and patterns.ends_in_routing(step.trace._outline):
            yield _routing((step.ending.operator, step.ending.place), step.recording_seconds)
        elif not step.replay_seconds:
            repeated[step.is_generating].append(step)
    if repeated[False]:
        yield _of_python(steps, repeated[False])
    if repeated[True] and not any(s.is_generating and s.ending.cause == "capture" for s in steps):
        yield _of_generation(repeated[True])


def _of_costs(costs: list[Cost]) -> Iterator[_Charge]:
    for cost in costs:
        charge = _Charge("", cost.place, "", cost.seconds, cost.calls, cost.name)
        if cost.part is Part.FALLBACKS:
            yield charge._replace(cause="slow_fallback", what=f"{cost.name} has no generated code")
        elif cost.part is Part.LIBRARY and cost.name in _DRAWS:
            what = f"{cost.name} draws eager's own stream, one number at a time"
            yield charge._replace(cause="draws", what=what)
        elif cost.needless_bytes:
            moved, needed = cost.bytes / cost.calls, (cost.bytes - cost.needless_bytes) / cost.calls
            what = f"a kernel moves {size(moved)}, where its operators touch {size(needed)}"
            yield _Charge("traffic", cost.place, what, cost.needless_seconds, cost.calls)
        elif cost.part is Part.PYTHON and cost.calls >= _FEWEST_TIMES:
            each = cost.seconds / cost.calls * 1e3
            what = f"{cost.calls:,} times, {each:,.1f} ms passed with no work for Lazuli"
            yield charge._replace(cause="pause", what=what, group=cost.place.line)


def advise(findings: Findings) -> list[Advice]:
    """The largest saving first."""
    groups = defaultdict(list)
    for charge in itertools.chain(_of_steps(findings), _of_costs(findings.costs + findings.pauses)):
        groups[charge.cause, charge.group].append(charge)
    advice = []
    for (name, _), charges in groups.items():
        seconds, times = sum(c.seconds for c in charges), sum(c.times for c in charges)
        share = seconds / max(findings.working_seconds, 1e-9)
        if share < LEAST_SHARE or (times < _FEWEST_TIMES and seconds < _A_WAIT):
            continue
        by_place = defaultdict(list)
        for charge in charges:
            by_place[charge.place].append(charge)
        chief = max(by_place.values(), key=lambda same: sum(c.seconds for c in same))[-1]
        cause: Cause = (CAUSES | HABITS)[name]
        title = cause.title + at(chief.place)
        cure = cause.advice + chief.more_to_do
        advice.append(Advice(name, chief.place.line, seconds, share, title, chief.what, cure))
    return sorted(advice, key=lambda item: -item.seconds)
