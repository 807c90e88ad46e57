"""`python -m lazuli`: runs or explains a script, serves a model, inspects a package or itself."""

import argparse
import importlib
import os
import runpy
import sys

import lazuli
import lazuli_autoload
from _lazuli import _C, doctor
from _lazuli.adapters.transformers import SERVING_RELEASES
from lazuli_runtime.__main__ import print_package


def _script(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path!r}")
    return path


def _writable(path: str) -> str:
    """Checked first, since the script may run for hours. It may also change folder."""
    path = os.path.abspath(path)
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {path!r}")
    return path


def _run(args: argparse.Namespace) -> None:
    if args.torch_xla:
        lazuli.compat.install()
    lazuli_autoload.enable_in_children()
    sys.argv = [args.script, *args.arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(args.script))
    runpy.run_path(args.script, run_name="__main__")


def _explain(args: argparse.Namespace) -> None:
    try:
        with lazuli.explain() as explanation:
            explanation._is_a_script = True
            _run(args)
    finally:
        print(explanation.text(full=args.full), flush=True)
        if args.html:
            explanation.save_html(args.html)


def _port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no port")
    return int(text)


def _serve(args: argparse.Namespace) -> None:
    lazuli_autoload.enable_in_children()
    options = {k: v for k, v in vars(args).items() if k not in ("command", "action")}
    try:
        importlib.import_module("_lazuli.serving.server").serve(**options)
    except ImportError as error:
        sys.exit(
            f"lazuli serve needs transformers{SERVING_RELEASES} and its server ({error}). "
            "Install them with: pip install 'torch-lazuli[serve]'"
        )
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"lazuli cannot serve {args.model}: {error}")


def _doctor(args: argparse.Namespace) -> None:
    if args.clear_cache:
        _C.clear_disk_cache()
    print(doctor.report())


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m lazuli", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    explain = commands.add_parser("explain", help="run a script, and say where its time went")
    explain.add_argument("--html", metavar="FILE", type=_writable, help="write a report page too")
    explain.add_argument("--full", action="store_true", help="list every trace and recompile")
    run = commands.add_parser("run", help="run a script with the lazuli device registered")
    for command, action in ((explain, _explain), (run, _run)):
        command.add_argument("--torch-xla", action="store_true", help="stand in for torch_xla")
        command.add_argument("script", type=_script)
        command.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
        command.set_defaults(action=action)
    serve = commands.add_parser("serve", help="serve a language model, with OpenAI's interface")
    serve.add_argument("model", help="its name on the Hugging Face Hub, or its folder")
    serve.add_argument("--quantize", choices=("int8", "int4"), help="its weights, as it loads")
    serve.add_argument("--dtype", default="auto", help="such as float32; by default its own")
    serve.add_argument("--host", default="127.0.0.1", help="by default, this machine alone")
    serve.add_argument("--port", type=_port, default=8000)
    serve.add_argument("--max-model-len", type=int, metavar="TOKENS", help="of prompt and reply")
    serve.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    serve.set_defaults(action=_serve)
    inspect = commands.add_parser("inspect", help="check a package, and describe it")
    inspect.add_argument("file")
    inspect.set_defaults(action=print_package)
    check = commands.add_parser("doctor", help="print versions, CPU features, settings and cache")
    check.add_argument("--clear-cache", action="store_true", help="empty the disk cache first")
    check.set_defaults(action=_doctor)

    args = parser.parse_args(words)
    # Our own options may follow the script too, unless `--` hands them to it.
    if args.command == "explain" and "--" not in words:
        late = argparse.ArgumentParser(prog=explain.prog, add_help=False, allow_abbrev=False)
        late.add_argument("--html", type=_writable)
        late.add_argument("--full", action="store_true")
        args.arguments = late.parse_known_args(args.arguments, args)[1]
    return args


if __name__ == "__main__":
    arguments = _parse(sys.argv[1:])
    arguments.action(arguments)
