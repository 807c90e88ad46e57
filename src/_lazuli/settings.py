"""The table of settings, as attributes and as environment variables."""

import os
import warnings

from _lazuli import _C

_PREFIX = "LAZULI_"
_TABLE = {setting.name: setting for setting in _C.settings()}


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
        _find(name).set("" if value is None else str(value))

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
            if text or setting.name == "cache_dir":
                setting.set(text)
        except AttributeError as error:
            warnings.warn(f"{variable} is ignored: {error}", stacklevel=2)
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None
