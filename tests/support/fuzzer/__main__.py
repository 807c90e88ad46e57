"""Runs the fuzzer over a range of seeds. Exits 1 on a difference, a crash or a hang.

python -m support.fuzzer [--first SEED] [--count N] [--kind KIND] [--sharded] [--jobs N]
"""

import argparse
import collections
import logging
import sys

import lazuli
from support import fuzzer, workers
from support.fuzzer.judge import PACKAGED

# Shrinking a compiled program takes about a minute at worst.
SECONDS_FOR_ONE = 300


def verdict(kind, seed, front_end):
    if front_end == "sharded":
        lazuli.config.backend = "xla"
        fuzzer.sharding.use_eight_devices()
    try:
        report = fuzzer.check(kind, seed, front_end)
    except fuzzer.EagerRefuses:
        return "not compared", None
    return "failed" if report else "passed", report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=5000, help="of each kind")
    parser.add_argument("--kind", choices=fuzzer.KINDS, help="all by default")
    # Tracing by torch.compile costs several times all the rest.
    parser.add_argument("--compile-every", type=int, default=20, metavar="K", help="0 for never")
    parser.add_argument("--capture-every", type=int, default=5, metavar="K", help="0 for never")
    parser.add_argument("--package-every", type=int, default=20, metavar="K", help="0 for never")
    parser.add_argument("--sharded", action="store_true", help="only on XLA, sharded at random")
    parser.add_argument("--jobs", type=int, help="one for each core by default")
    args = parser.parse_args()
    logging.getLogger("lazuli").setLevel(logging.ERROR)
    periods = {"device": 1, "compiled": args.compile_every, "captured": args.capture_every}
    periods |= dict.fromkeys(PACKAGED, args.package_every)
    if args.sharded:
        periods = {"sharded": 1}
    tasks = [
        (kind, seed, front_end)
        for kind in ([args.kind] if args.kind else fuzzer.KINDS)
        for seed in range(args.first, args.first + args.count)
        for front_end, period in periods.items()
        if period and seed % period == 0
        if kind == "network" or front_end not in PACKAGED
    ]
    counts = collections.defaultdict(collections.Counter)
    for (kind, seed, front_end), result in workers.run(verdict, tasks, args.jobs, SECONDS_FOR_ONE):
        status, report = result or ("failed", f"# {kind} {seed}, {front_end}: crashed or hung")
        counts[f"{kind}, {front_end}"][status] += 1
        if report:
            print(report, end="\n\n", flush=True)
    for name, row in sorted(counts.items()):
        print(f"{name}: {', '.join(f'{number} {status}' for status, number in row.items())}")
    total = sum(counts.values(), collections.Counter())
    print(f"{total['passed']} passed, {total['failed']} failed")
    return int(total["failed"] > 0 or total["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main())
