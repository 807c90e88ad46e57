"""Counts launches and bytes on an H100, with no GPU: python -m support.h100 [NAME...]"""

import argparse
import collections

from support import h100
from support.h100.steps import BESIDE_JAX, MODELS, steady_step


def total(found):
    return f"{len(found)} launches and {h100.traffic(found) / 1e6:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*BESIDE_JAX, *MODELS])}")
    for name in parser.parse_args().names or [*BESIDE_JAX, *MODELS]:
        if name in BESIDE_JAX:
            ours, theirs = map(h100.launches, BESIDE_JAX[name]())
            ratio = h100.traffic(ours) / h100.traffic(theirs)
            print(f"{name}: {total(ours)}, against JAX's {total(theirs)}: {ratio:.2f}x")
        elif name in MODELS:
            ours = h100.launches(steady_step(name))
            print(f"{name}: {total(ours)}")
        else:
            parser.error(f"there is no step {name!r}")
        by_kind = collections.defaultdict(list)
        for launch in ours:
            by_kind[launch.kind].append(launch)
        for found in sorted(by_kind.values(), key=h100.traffic, reverse=True)[:6]:
            largest = max(found, key=lambda launch: launch.bytes)
            print(f"  {largest.kind}: {total(found)}, as {largest.results[:80]}", flush=True)


if __name__ == "__main__":
    main()
