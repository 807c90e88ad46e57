"""Lines of source, and whose they are."""

import contextlib
import functools
import os
import re
import site
import sysconfig
import traceback
import types
from typing import NamedTuple

import torch

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))

# Frames in these are never named.
HIDDEN = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    *(os.path.join(_OURS, name, "") for name in ("_lazuli", "lazuli", "lazuli_compile")),
    "<eval_with_key>",
    contextlib.__file__,
    "<frozen ",
)
# Installed packages come first, since they may lie inside the standard library's folder.
LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
    )
)


class Place(NamedTuple):
    """Each line is "file:number", or empty."""

    innermost: str = ""
    caller: str = ""  # If that is a library's, the user's own line that led there.

    @property
    def line(self) -> str:
        return self.caller or self.innermost

    @property
    def in_library(self) -> str:
        """The innermost line without its library's folder, if the user's is another."""
        folder = next(filter(self.innermost.startswith, LIBRARIES), "")
        return self.innermost.removeprefix(folder) if self.caller else ""

    def called_from(self, line: str) -> "Place":
        """A compiled graph knows no frame outside the compiled function."""
        is_lacking = not self.caller and self.innermost.startswith(LIBRARIES)
        return self._replace(caller=line) if is_lacking and line != self.innermost else self

    def __str__(self) -> str:
        return f"{self.caller} (in {self.in_library})" if self.caller else self.innermost


def at(place: Place | str) -> str:
    return f" at {place}" if str(place) else ""


@functools.lru_cache(maxsize=4096)
def place_in(stack_trace: str | None) -> Place:
    """For the text that an FX node keeps."""
    frames = re.findall(r'^\s*File "(.*)", line (\d+)', stack_trace or "", re.MULTILINE)
    lines = [
        f"{file}:{number}".encode(errors="replace").decode()
        for file, number in reversed(frames)
        if not file.startswith(HIDDEN)
    ]
    return _place_among(lines)


def place_of(frame: types.FrameType | None) -> Place:
    """For a frame that is running."""
    frames = traceback.walk_stack(frame) if frame is not None else ()
    lines = [f"{each.f_code.co_filename}:{number}" for each, number in frames]
    return _place_among([line for line in lines if not line.startswith(HIDDEN)])


def _place_among(lines: list[str]) -> Place:
    own = next((line for line in lines if not line.startswith(LIBRARIES)), "")
    return Place(lines[0], own if own != lines[0] else "") if lines else Place()
