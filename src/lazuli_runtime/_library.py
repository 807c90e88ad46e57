"""lazuli.h, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_uint8, c_void_p
from typing import Any

from lazuli_runtime import _installed


class OperandError(IndexError, RuntimeError):
    """An index is out of range, or an integer divisor is 0. Eager raises one or the other base."""


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class CSignature(ctypes.Structure):
    _fields_ = (
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("inputs", POINTER(DLTensor)),
        ("outputs", POINTER(DLTensor)),
        ("input_names", POINTER(c_char_p)),
        ("output_names", POINTER(c_char_p)),
        ("writes_input", POINTER(c_uint8)),
        ("structure", c_char_p),
    )


class CRange(ctypes.Structure):
    _fields_ = (("min", c_int64), ("max", c_int64), ("step", c_int64), ("name", c_char_p))


class CLanguage(ctypes.Structure):
    _fields_ = (
        ("context", c_int32),
        ("vocabulary", c_int32),
        ("stop_count", c_int32),
        ("stops", POINTER(c_int32)),
    )


class CSampling(ctypes.Structure):
    _fields_ = (
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("repetition_penalty", c_float),
        ("seed", ctypes.c_uint64),
    )


MAX_NDIM = 64
_TENSORS = (POINTER(DLTensor), c_int32)
# The result and the parameters of each function. Those that return a status raise instead.
_STATUS = ctypes.c_uint
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "open": (_STATUS, c_char_p, POINTER(c_void_p)),
    "open_mapped": (_STATUS, c_char_p, POINTER(c_void_p)),
    "new_instance": (_STATUS, c_void_p, POINTER(c_void_p)),
    "close": (None, c_void_p),
    "signature_count": (c_int32, c_void_p),
    "signature_at": (POINTER(CSignature), c_void_p, c_int32),
    "input_ranges": (POINTER(CRange), c_void_p, c_int32, c_int32),
    "output_shape": (_STATUS, c_void_p, *_TENSORS, c_int32, POINTER(c_int64), POINTER(c_int32)),
    "language_of": (POINTER(CLanguage), c_void_p),
    "next_token": (_STATUS, c_void_p, c_void_p, c_int32, POINTER(CSampling), POINTER(c_int32)),
    "logits": (_STATUS, c_void_p, c_void_p, c_int32, c_void_p),
    "tokens_fed": (c_int64, c_void_p),
    "run": (_STATUS, c_void_p, *_TENSORS, *_TENSORS),
    "reset": (_STATUS, c_void_p),
    "set_threads": (_STATUS, c_void_p, c_int32),
    "threads": (c_int32, c_void_p),
    "target": (c_char_p, c_void_p),
    "inspect": (_STATUS, c_char_p, POINTER(c_char_p)),
}
_ERRORS = {2: OperandError, 5: MemoryError}
_SYSTEM_ERROR = 6


def prefix() -> str:
    """The folder whose `lib` and `include` hold the C runtime, for CMake and pkg-config."""
    return os.path.dirname(_installed.__file__)


def _raise_failure(status: Any, *_: Any) -> Any:
    if status == 0:
        return status
    cause = ctypes.get_errno()
    message = os.fsdecode(library().lazuli_last_error())
    if status == _SYSTEM_ERROR:
        raise OSError(cause, message)
    raise _ERRORS.get(status, ValueError)(message)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(os.path.join(prefix(), "lib", "liblazuli.so"), use_errno=True)
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(loaded, f"lazuli_{name}")
        function.restype, function.argtypes = result, parameters
        if result is _STATUS:
            function.errcheck = _raise_failure
    return loaded


def c_path(path: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"the path {path!r} has a null byte")
    return encoded


def inspect(path: str | os.PathLike[str]) -> str:
    """Checks all of a package, and describes its inputs, outputs, targets and sizes."""
    text = c_char_p()
    library().lazuli_inspect(c_path(path), text)
    return (text.value or b"").decode(errors="replace")
