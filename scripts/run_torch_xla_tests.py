"""Runs test files of a PyTorch/XLA checkout on Lazuli, unchanged, and prints the counts by file."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

_FILES = ["test/test_operations.py", "test/dynamo/test_dynamo.py"]


def summary(output: str) -> str:
    """Reads unittest's report. A test with several failing subtests counts once."""
    reports = re.findall(r"^Ran (\d+) tests? in .*\n\n(?:OK|FAILED)(.*)", output, re.MULTILINE)
    if not reports:
        last_line = output.strip().rpartition("\n")[2]
        return f"did not finish: {last_line}"
    total, details = int(reports[-1][0]), reports[-1][1]
    failed = set(re.findall(r"^(?:FAIL|ERROR|UNEXPECTED SUCCESS): (\w+) \((.*?)\)", output, re.M))
    if fixtures := [name for name, _ in failed if name.startswith(("setUp", "tearDown"))]:
        return f"has no count: {fixtures[0]} failed"
    skipped = sum(map(int, re.findall(r"(?:skipped|expected failures)=(\d+)", details)))
    return f"{total - len(failed) - skipped} of {total} pass, {len(failed)} fail, {skipped} skipped"


def run(file: Path, names: list[str], timeout: float) -> str:
    # Only the file's own folder gets on the path, so the checkout's `torch_xla` stays hidden.
    command = [sys.executable, "-m", "lazuli", "run", "--torch-xla", file.name, *names]
    try:
        return subprocess.run(
            command,
            cwd=file.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        ).stdout
    except subprocess.TimeoutExpired as error:
        return f"{(error.stdout or b'').decode(errors='replace')}\nstopped after {timeout:g} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", default=_FILES, help="relative to the checkout")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="classes or tests")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each file's output")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each file")
    args = parser.parse_args()
    for name in args.files:
        if not (args.checkout / name).is_file():
            parser.error(f"there is no file {args.checkout / name}")
    for name in args.files:
        output = run(args.checkout / name, args.only, args.timeout)
        if args.logs:
            args.logs.mkdir(parents=True, exist_ok=True)
            (args.logs / f"{name.replace('/', '.')}.log").write_text(output)
        print(f"{name}: {summary(output)}", flush=True)


if __name__ == "__main__":
    main()
