"""Runs PyTorch's OpInfo database on the device, and writes docs/operators.md from the results.

python -m support.conformance [--filter REGEX] [--checks float32,...] [--samples N] [--docs FILE]
"""

import argparse
import collections
import logging
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import re
import sys
import tomllib

import torch

from support import opinfo

FOLDER = pathlib.Path(__file__).parent
KNOWN_FAILURES = tomllib.loads((FOLDER / "known_failures.toml").read_text())
STATUSES = ("generated", "library", "fallback", "failed")


def known_cause(name, kind):
    causes = (
        row["cause"] for row in KNOWN_FAILURES["failure"] if kind in row["checks"].get(name, ())
    )
    return next(causes, None)


def check_sample(position, name, most, also=()):
    """The entry's first check, another that depends on its position, and any in `also`."""
    kinds = opinfo.checks_of(opinfo.ENTRIES[name])
    for kind in {kinds[0], kinds[position % len(kinds)], *also} & set(kinds) if kinds else ():
        failure = opinfo.check(name, kind, most).failure
        assert failure is None or known_cause(name, kind), f"{kind}: {failure}"


def _serve(connection, most):
    torch.set_num_threads(1)
    while True:
        connection.send(opinfo.check(*connection.recv(), most))


def run_all(tasks, most):
    """Yields each task with its outcome. A crash costs one outcome, not the run."""
    tasks, busy = iter(tasks), {}

    def hand_out(worker=None):
        if (task := next(tasks, None)) is None:
            return
        if worker is None:
            worker, theirs = multiprocessing.Pipe()
            multiprocessing.get_context("fork").Process(
                target=_serve, args=(theirs, most), daemon=True
            ).start()
            theirs.close()
        worker.send(task)
        busy[worker] = task

    for _ in os.sched_getaffinity(0):
        hand_out()
    while busy:
        for worker in multiprocessing.connection.wait(busy):
            task = busy.pop(worker)
            try:
                outcome = worker.recv()
            except EOFError:
                outcome, worker = opinfo.Outcome(samples=1, failure="the process crashed"), None
            hand_out(worker)
            yield task, outcome


def summary(results):
    counts = collections.defaultdict(collections.Counter)
    for (_, kind), outcome in results.items():
        counts[kind][outcome.status] += 1
    lines = [
        "| Check | Entries | Generated | Library | Fallback | Failed | Match | Generated alone |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for kind in [*opinfo.DTYPES, "gradients", "errors"]:
        if total := (row := counts[kind]).total():
            routes = [row[status] for status in STATUSES]
            alone = f"{row['generated'] / total:.1%}"
            if kind == "errors":
                routes[:3], alone = ["", "", ""], ""
            cells = [kind, total, *routes, f"{1 - row['failed'] / total:.1%}", alone]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def document(results):
    def listed(names):
        return ", ".join(f"`{name}`" for name in sorted(names))

    single = {name: outcome for (name, kind), outcome in results.items() if kind == "float32"}
    fallbacks = {
        name.removeprefix("aten::") for outcome in results.values() for name in outcome.fallbacks
    }
    failures = []
    for row in KNOWN_FAILURES["failure"]:
        entries = (f"`{name}` ({', '.join(kinds)})" for name, kinds in row["checks"].items())
        failures.append(f"| {row['cause']} | {'; '.join(entries)} |")
    template = (FOLDER / "operators_template.md").read_text()
    return template.format(
        version=torch.__version__.partition("+")[0],
        summary=summary(results),
        failures="\n".join(failures),
        fallbacks=listed(fallbacks),
        **{
            status: listed(n for n, outcome in single.items() if outcome.status == status)
            for status in STATUSES[:3]
        },
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for entry names")
    parser.add_argument(
        "--checks", type=lambda text: text.split(","), help="dtypes, gradients, errors"
    )
    parser.add_argument("--samples", type=int, help="at most this many for each check")
    parser.add_argument("--docs", type=pathlib.Path)
    args = parser.parse_args()
    logging.getLogger("lazuli").setLevel(logging.ERROR)
    tasks = [
        (name, kind)
        for name, op in opinfo.ENTRIES.items()
        for kind in opinfo.checks_of(op)
        if re.search(args.filter, name) and (args.checks is None or kind in args.checks)
    ]
    results, surprises = {}, 0
    for (name, kind), outcome in run_all(tasks, args.samples):
        if outcome.samples or outcome.failure:
            results[name, kind] = outcome
        listed = known_cause(name, kind) is not None
        if (outcome.failure and not listed) or (
            listed and not outcome.failure and not args.samples
        ):
            surprises += 1
            print(
                f"{name} [{kind}]: {outcome.failure or 'passes, but is listed as failing'}",
                flush=True,
            )
    print(summary(results))
    if args.docs:
        args.docs.write_text(document(results))
    print(f"{len(results) - surprises} passed, {surprises} failed")
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
