"""`python -m lazuli.bench`: times Lazuli against eager PyTorch and its peers."""

import argparse
import functools
import sys

from _lazuli.bench import (
    agreement,
    application_race,
    decoding_race,
    driver,
    operator_sweep,
    package_race,
    pattern_race,
    program_race,
    text_race,
)

_COMMANDS = {
    "agreement": agreement,
    "applications": application_race,
    "decoding": decoding_race,
    "generation": text_race,
    "operators": operator_sweep,
    "packages": package_race,
    "patterns": pattern_race,
    "programs": program_race,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m lazuli.bench", description=driver.__doc__)
    driver.add_arguments(parser)
    parser.set_defaults(run=functools.partial(driver.main, parser))
    commands = parser.add_subparsers(title="other benchmarks", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=functools.partial(module.main, command))
    args = parser.parse_args()
    if args.command and sys.argv[1] != args.command:  # argparse would ignore them.
        parser.error(f"the options of {args.command} go after it")
    sys.exit(args.run(args))
