"""Shows how the workloads' launches, plans and kernels differ between two commits.

A change that only moves code should show nothing. Each commit is built once, in build/commits.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_LINES_SHOWN = 30


def record(folder: Path, pattern: str) -> None:
    """Runs a step of each workload, with whichever Lazuli is on the path."""
    import torch

    import lazuli
    from _lazuli import _C
    from _lazuli.bench.workloads import WORKLOADS
    from _lazuli.observe import listener

    events: list[_C.Event] = []
    listener.compile_hooks.add(events.append)
    for name in filter(re.compile(pattern).search, WORKLOADS):
        torch.manual_seed(0)
        step = WORKLOADS[name]("lazuli", lambda function: function)
        lazuli.sync()
        events.clear()
        step().cpu()
        texts = {"launches": "", "kernels": ""}
        for event in events:
            texts["launches"] += "".join(f"{kernel[0]}\n" for kernel in event.kernels())
            if hasattr(event.snapshot, "cpu_listing"):
                texts["kernels"] += event.snapshot.cpu_listing("llvm")
                texts["plan"] = texts.get("plan", "") + event.snapshot.cpu_listing("plan")
            else:  # Commits from before plans could be printed.
                texts["kernels"] += event.snapshot.kernel_listing(False)  # type: ignore[attr-defined]
        for kind, text in texts.items():
            (folder / f"{name}.{kind}").write_text(text)


def built(commit: str) -> Path:
    """A folder that holds the packages of that commit."""
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    tree = ROOT / "build/commits" / name
    if not any(tree.glob("src/_lazuli/_C.*.so")):
        tree.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        configure = ["cmake", "-B", "build", "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"]
        subprocess.run(configure, cwd=tree, check=True)
        subprocess.run(["cmake", "--build", "build"], cwd=tree, check=True)
        for file in [tree / "build/_build.py", *tree.glob("build/_C.*.so")]:
            shutil.copy(file, tree / "src/_lazuli")
    return tree / "src"


def record_commit(commit: str | None, folder: Path, pattern: str) -> None:
    folder.mkdir()
    command = [sys.executable, __file__, "--record", str(folder), "--filter", pattern]
    environment = dict(os.environ)
    if commit is not None:
        # Without -S, the editable install's import hook would win over the path.
        command.insert(1, "-S")
        paths = [str(built(commit)), sysconfig.get_path("platlib"), *sys.path]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    subprocess.run(command, env=environment, check=True)


def report(before: Path, after: Path) -> bool:
    """Prints the start of each difference, and returns whether there was any."""
    differs = False
    for old in sorted(path for path in before.iterdir() if (after / path.name).exists()):
        # difflib would take many minutes on the kernels of a generation.
        diff = subprocess.run(["diff", old, after / old.name], capture_output=True, text=True)
        lines = diff.stdout.splitlines()
        changed = sum(line.startswith(("<", ">")) for line in lines)
        print(f"{old.name}: {changed} lines differ", *lines[:_LINES_SHOWN], sep="\n")
        differs |= changed > 0
    return differs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", nargs="?", default="HEAD")
    parser.add_argument("after", nargs="?", help="default: the working tree, as last built")
    parser.add_argument("--filter", default="", help="a regular expression for workload names")
    parser.add_argument("--record", type=Path, help="only write the installed build's files here")
    args = parser.parse_args()
    if args.record:
        record(args.record, args.filter)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before"), Path(folder, "after")
        record_commit(args.before, before, args.filter)
        record_commit(args.after, after, args.filter)
        return int(report(before, after))


if __name__ == "__main__":
    sys.exit(main())
