"""What PyTorch/XLA has and Lazuli lacks: it can be imported, and raises when it is used."""

import dis
import functools
import re
from importlib import resources
from types import FrameType
from typing import Any, NoReturn

# `from module import name` and `module.name`, unlike `hasattr` and `getattr`.
_MENTIONS = ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")


# Libraries that probe for a feature expect the first base.
class UnsupportedName(AttributeError, NotImplementedError):
    pass


def refusal(name: str) -> str:
    return f"{name} is not supported by lazuli; docs/migrating.md lists what is"


@functools.cache
def known_names() -> dict[str, list[str]]:
    """Each module of PyTorch/XLA, with the names in it."""
    text = resources.files(__package__).joinpath("names.txt").read_text()
    entries = re.findall(r"^([\w.]+):(.*(?:\n .*)*)", text, re.MULTILINE)
    return {module: names.split() for module, names in entries}


class _Placeholder(type):
    """Its instances are classes, so that they can be bases, annotations and `isinstance`'s."""

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(refusal(cls._name))

    __call__ = __getitem__ = __iter__ = __contains__ = __bool__ = _refuse

    def __getattr__(cls, attribute: str) -> NoReturn:
        raise UnsupportedName(refusal(cls._name))

    def __repr__(cls) -> str:
        return f"<unsupported {cls._name}>"


@functools.cache
def _placeholder(module: str, name: str) -> type:
    return _Placeholder(name, (), {"__module__": module, "_name": f"{module}.{name}"})


def stand_in(module: str, name: str, asker: FrameType) -> type:
    """Code that spells out a real name gets a placeholder. A probe is told that there is none."""
    is_mention = dis.opname[asker.f_code.co_code[asker.f_lasti]] in _MENTIONS
    if not is_mention or name not in known_names()[module]:
        raise UnsupportedName(refusal(f"{module}.{name}"))
    return _placeholder(module, name)
