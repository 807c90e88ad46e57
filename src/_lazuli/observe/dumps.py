"""Appends the graphs that run to the file that `dump_file` names."""

import logging
import os

from _lazuli import _C
from _lazuli.observe.outline import Ending
from _lazuli.settings import Config

_COMMENT = {"text": "", "dot": "// ", "stablehlo": "// "}

_config = Config()
_dumped: set[tuple[str, int]] = set()
_refused: set[str] = set()


def _listing(event: _C.Event, key: int) -> str:
    notation, detail = str(_config.dump_format), _config.dump_detail
    state = "compiled" if event.first_run else "cached"
    title = f"trace {key:016x}, {state}, process {os.getpid()}, ended by {Ending.of(event)}"
    text = event.snapshot.graph_listing(notation, title, detail in ("passes", "all"))
    for form in ("loops", "plan", "llvm", "assembly"):
        if detail in (form, "all"):
            code = event.snapshot.cpu_listing(form)
            lines = [f"## trace {key:016x}, {form}", *code.splitlines()]
            text += "".join(f"{_COMMENT[notation]}{line}\n" for line in lines)
    return text + "\n"


def dump(event: _C.Event) -> None:
    path = str(_config.dump_file)
    if not path:
        return
    key = event.snapshot.key()
    if _config.dump_distinct:
        if (path, key) in _dumped:
            return
        _dumped.add((path, key))
    try:
        # One write, so that processes which share the file do not mix their graphs.
        with open(path, "ab", buffering=0) as file:
            file.write(_listing(event, key).encode())
    except OSError as error:
        # The user's run is worth more than its dump.
        if path not in _refused:
            _refused.add(path)
            logging.getLogger("lazuli").error("lazuli: cannot write dump_file: %s", error)
