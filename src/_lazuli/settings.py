"""The table of settings, as attributes and as environment variables.

All values are parsed here. The extension only stores them: as a path, a decimal number or a choice.
"""

import os
import re
import warnings
from decimal import Decimal

from _lazuli import _C

_PREFIX = "LAZULI_"
_TABLE = {setting.name: setting for setting in _C.settings()}
_DEFAULT_CACHE_DIR = str(_TABLE["cache_dir"].get())

_ON = ("1", "true", "on", "yes", "y", "enable", "enabled")
_OFF = ("0", "false", "off", "no", "n", "disable", "disabled")
_NO_PATH = (*_OFF, "none", "null")
_NO_LIMIT = ("unlimited", "inf", "infinity")
# More than any machine has, and still safe to add to in 64 bits.
_LARGEST = 2**62
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6}
# As for dd: G and GiB are powers of 1024, and GB one of 1000.
_BYTE_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NUMBER = re.compile(
    r"\+?((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:e\+?\d{1,3})?) *([a-z]*)"
)


def _unquoted(text: str) -> str:
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if is_quoted else text


def _refusal(name: str, value: object, advice: str) -> ValueError:
    return ValueError(f"the setting {name} cannot be {str(value)!r}: {advice}")


def read_flag(name: str, value: object) -> bool:
    word = _unquoted(str(value)).lower()
    if word not in _ON + _OFF:
        raise _refusal(name, value, "use one of 0, 1, false, true, off, on, no, yes")
    return word in _ON


def _read_count(name: str, text: str) -> int:
    word, is_size = text.lower(), name.endswith("_bytes")
    if name == "debug" and word in _ON + _OFF:
        return int(word in _ON)
    if word in _NO_LIMIT:
        return _LARGEST
    if word in _OFF and "cache" in name:
        return 0
    if word != "0" and word in _NO_PATH:
        raise _refusal(
            name, text, "that could mean 0 or no limit; use a whole number or 'unlimited'"
        )
    units = _BYTE_UNITS if is_size else _COUNT_UNITS
    if (match := _NUMBER.fullmatch(word)) and match[2] in units:
        number = Decimal(match[1].replace(",", "")) * units[match[2]]
        if number == int(number) or (is_size and units[match[2]] > 1):
            return min(int(number), _LARGEST)
    example = "of bytes, 0 or more, or a size such as 512M or 1.5GiB" if is_size else "0 or more"
    raise _refusal(name, text, f"use a whole number{' ' if is_size else ', '}{example}")


def _read_path(name: str, value: object) -> str:
    if isinstance(value, os.PathLike | bytes):
        path = os.fsdecode(value)
    else:
        path = _unquoted(str(value))
        if path.lower() in _NO_PATH:
            return ""
        if path.lower() in _ON:
            if name == "cache_dir":
                return _DEFAULT_CACHE_DIR
            raise _refusal(name, path, f"it takes a path; for a file of that name, use ./{path}")
    expanded = os.path.expanduser(os.path.expandvars(path) if path.startswith("$") else path)
    if expanded.startswith(("~", "$")):
        raise _refusal(name, path, f"{expanded.split(os.sep)[0]} stands for no folder here")
    return expanded


def _set(setting: _C.Setting, value: object) -> None:
    text = "" if value is None else _unquoted(str(value))
    if setting.is_path:
        text = _read_path(setting.name, value)
    elif isinstance(setting.get(), bool):
        text = str(int(read_flag(setting.name, text)))
    elif isinstance(setting.get(), int):
        text = str(_read_count(setting.name, text))
    else:
        text = text.lower()
    setting.set(text)


def _find(name: str) -> _C.Setting:
    try:
        return _TABLE[name.lower()]
    except KeyError:
        raise AttributeError(
            f"lazuli has no setting {name!r}; the settings are {', '.join(_TABLE)}"
        ) from None


class Config:
    """Each setting is an attribute, in lower or upper case: `lazuli.config.cache_size = 64`."""

    def __getattr__(self, name: str) -> bool | int | str:
        return _find(name).get()

    def __setattr__(self, name: str, value: object) -> None:
        _set(_find(name), value)

    def __dir__(self) -> list[str]:
        return list(_TABLE)

    def __repr__(self) -> str:
        return "\n".join(f"{name} = {row.get()!r}  # {row.help}" for name, row in _TABLE.items())


def read_environment() -> None:
    for variable, text in os.environ.items():
        if not variable.startswith(_PREFIX):
            continue
        try:
            setting = _find(variable.removeprefix(_PREFIX))
            if _unquoted(text) or setting.name == "cache_dir":
                _set(setting, text)
        except AttributeError as error:
            warnings.warn(f"{variable} is ignored: {error}", stacklevel=2)
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None
