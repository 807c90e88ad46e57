"""The command-line options that the benchmarks share."""

import argparse
import re


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def add_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--filter", type=_pattern, default="", help="a regular expression for names"
    )


def add_timing(parser: argparse.ArgumentParser, repeat: int = 5, threads: int = 2) -> None:
    add = parser.add_argument
    if repeat:
        add("--repeat", type=positive, default=repeat, help="rounds (default: %(default)s)")
    add("--threads", type=positive, default=threads, help="(default: %(default)s)")
