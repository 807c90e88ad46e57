"""An instance of a package, called as its model was."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import json
import operator
import os
import reprlib
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lazuli_runtime import _trees
from lazuli_runtime._library import MAX_NDIM, CSampling, DLTensor, OperandError, c_path, library

# DLPack's codes.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class TensorType(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Signature(NamedTuple):
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]


class Language(NamedTuple):
    context: int  # The most tokens that it can be given.
    vocabulary: int
    stops: tuple[int, ...]  # The tokens that end a text.


class Arrays(Protocol):
    """What differs between the libraries whose arrays a model takes."""

    kind: Any

    def dtype_name(self, array: Any) -> str: ...
    def on_host(self, array: Any) -> Any:
        """The array itself, if DLPack can describe it in host memory; otherwise such a copy."""

    def address(self, array: Any) -> int: ...
    def strides(self, array: Any) -> Sequence[int] | None:
        """In elements; None if it is row-major."""

    def overlap(self, first: Any, second: Any) -> bool: ...
    def empty(self, like: TensorType) -> Any: ...
    def check_writable(self, array: Any, name: str) -> None: ...
    def write_back(self, array: Any, written: Any) -> None: ...


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return str(dtype)


class NumPyArrays:
    kind: Any = (np.ndarray, np.generic)

    def dtype_name(self, array: Any) -> str:
        return _numpy_name(array.dtype)

    def on_host(self, array: Any) -> Any:
        # A field of a structured array may step by a fraction of its elements.
        is_whole = array.flags.c_contiguous or all(s % array.itemsize == 0 for s in array.strides)
        return np.asarray(array, order="K" if is_whole else "C")

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def strides(self, array: Any) -> Sequence[int] | None:
        return None if array.flags.c_contiguous else [s // array.itemsize for s in array.strides]

    def overlap(self, first: Any, second: Any) -> bool:
        return np.shares_memory(first, second)

    def empty(self, like: TensorType) -> Any:
        if like.dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
        return np.empty(like.shape, like.dtype)

    def check_writable(self, array: Any, name: str) -> None:
        if not (isinstance(array, np.ndarray) and array.flags.writeable):
            raise ValueError(f"the model writes to {name}, which is read-only")

    def write_back(self, array: Any, written: Any) -> None:
        if written is not array:
            np.copyto(array, written)


def _types_of(tensors: Any, names: Any, count: int) -> tuple[TensorType, ...]:
    return tuple(
        TensorType(
            name.decode(),
            "bool" if _KINDS[tensor.code] == "bool" else f"{_KINDS[tensor.code]}{tensor.bits}",
            tuple(tensor.shape[: tensor.ndim]),
        )
        for tensor, name in zip(tensors[:count], names[:count])
    )


class _Entry:
    """A signature, with the C tensors that its calls fill in."""

    def __init__(self, handle: ctypes.c_void_p, number: int) -> None:
        listed = library().lazuli_signature_at(handle, number).contents
        inputs, outputs = listed.input_count, listed.output_count
        self.signature = Signature(
            _types_of(listed.inputs, listed.input_names, inputs),
            _types_of(listed.outputs, listed.output_names, outputs),
        )
        axes = [
            library().lazuli_input_ranges(handle, number, i)[: len(tensor.shape)]
            for i, tensor in enumerate(self.signature.inputs)
        ]
        self.ranges = [tuple(range(a.min, a.max + 1, a.step) for a in own) for own in axes]
        self.is_dynamic = any(axis.name for own in axes for axis in own)
        self.inputs = (DLTensor * inputs)(*listed.inputs[:inputs])
        self.outputs = (DLTensor * outputs)(*listed.outputs[:outputs])
        self.written = [i for i in range(inputs) if listed.writes_input[i]]
        structure = json.loads(listed.structure)
        self.positional: list[str] = structure["positional"]
        self.arguments, self.result = structure["arguments"], structure["result"]
        self.updates = structure.get("updates", [])

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.positional, args)) | kwargs

    def tensors_in(self, args: Sequence[Any], kwargs: dict[str, Any], arrays: Arrays) -> Any:
        """None unless it takes these arguments."""
        named = self.named(args, kwargs)
        tensors: list[Any] = []
        fits = (
            len(named) == len(args) + len(kwargs)
            and _trees.matches(self.arguments, named, arrays.kind, tensors)
            and all(
                arrays.dtype_name(tensor) == like.dtype
                and len(tensor.shape) == len(ranges)
                and all(map(operator.contains, ranges, tensor.shape))
                for tensor, like, ranges in zip(tensors, self.signature.inputs, self.ranges)
            )
        )
        return tensors if fits else None

    def outputs_for(self, handle: ctypes.c_void_p, given: Sequence[Any]) -> Sequence[TensorType]:
        """It gives the C tensors the shapes of this call."""
        if not self.is_dynamic:
            return self.signature.outputs
        for i, value in enumerate(given):
            self.inputs[i].shape = (ctypes.c_int64 * len(value.shape))(*value.shape)
        types = []
        for i, like in enumerate(self.signature.outputs):
            shape, ndim = (ctypes.c_int64 * MAX_NDIM)(), ctypes.c_int32()
            library().lazuli_output_shape(handle, self.inputs, len(given), i, shape, ndim)
            self.outputs[i].shape, self.outputs[i].ndim = shape, ndim
            types.append(TensorType(like.name, like.dtype, tuple(shape[: ndim.value])))
        return types

    def __str__(self) -> str:
        def text_of(sizes: range) -> str:
            steps = f" by {sizes.step}" if sizes.step > 1 else ""
            return f"{sizes[0]} to {sizes[-1]}{steps}" if len(sizes) > 1 else str(sizes[0])

        texts = (
            _Text(f"{like.dtype}[{', '.join(map(text_of, ranges))}]")
            for like, ranges in zip(self.signature.inputs, self.ranges)
        )
        arguments = _trees.built(self.arguments, texts)
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


class _Text(str):
    __repr__ = str.__str__


def _as_tokens(values: Any) -> Any:
    tokens = np.asarray(values.tolist() if hasattr(values, "tolist") else list(values))
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"a prompt is one sequence of token ids, not {tokens.dtype}{list(tokens.shape)}"
        )
    if (narrow := tokens.astype(np.int32)).tolist() != tokens.tolist():
        raise OperandError(f"the token {tokens[narrow != tokens][0]} is not in the vocabulary")
    return narrow


def _given_text(value: Any, arrays: Arrays) -> str:
    if isinstance(value, arrays.kind):
        return f"{arrays.dtype_name(value)}{list(value.shape)}"
    if (items := _trees.items_of(value)) is not None:
        return f"{{{', '.join(f'{k!r}: {_given_text(v, arrays)}' for k, v in items.items())}}}"
    if isinstance(value, (tuple, list)) and len(value) <= reprlib.aRepr.maxlist:
        return f"({', '.join(_given_text(item, arrays) for item in value)})"
    is_constant = type(value) in _trees.CONSTANTS
    return (
        reprlib.repr(value) if is_constant else f"a {type(value).__module__}.{type(value).__name__}"
    )


def _point_at(values: Sequence[Any], tensors: Any, arrays: Arrays) -> None:
    for i, value in enumerate(values):
        tensor, strides = tensors[i], arrays.strides(value)
        tensor.data = arrays.address(value)
        tensor.strides = strides and (ctypes.c_int64 * len(strides))(*strides)


def _require_apart(
    given: Sequence[Any], inputs: Sequence[Any], entry: _Entry, arrays: Arrays
) -> None:
    """The runtime checks what it is given, but cannot know where a copy came from."""
    for i, j in itertools.product(entry.written, range(len(given))):
        has_copy = inputs[i] is not given[i] or inputs[j] is not given[j]
        if i != j and has_copy and arrays.overlap(given[i], given[j]):
            names = " and ".join(entry.signature.inputs[k].name for k in sorted((i, j)))
            raise ValueError(f"{names} overlap, and the model writes to one of them")


_MODELS: weakref.WeakSet[Model] = weakref.WeakSet()


def _renew_locks() -> None:
    """A child lacks the threads that held them. The runtime has let their calls finish."""
    for model in _MODELS:
        model._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)


class Model:
    """An instance of a package. It runs one call at a time, on threads of its own."""

    def __init__(self, handle: ctypes.c_void_p, arrays: Arrays) -> None:
        runtime = library()
        self._handle, self._arrays, self._lock = handle, arrays, threading.Lock()
        _MODELS.add(self)
        self._close = weakref.finalize(self, runtime.lazuli_close, handle)
        self._close.atexit = False  # A daemon thread may still be running it.
        self._entries = [_Entry(handle, i) for i in range(runtime.lazuli_signature_count(handle))]
        self.signatures = tuple(entry.signature for entry in self._entries)
        self.ranges = tuple(
            {like.name: ranges for like, ranges in zip(entry.signature.inputs, entry.ranges)}
            for entry in self._entries
        )
        self.language: Language | None = None
        if listed := runtime.lazuli_language_of(handle):
            own = listed.contents
            self.language = Language(
                own.context, own.vocabulary, tuple(own.stops[: own.stop_count])
            )
        self.target: str = runtime.lazuli_target(handle).decode()

    @classmethod
    def _open(
        cls, path: str | os.PathLike[str], arrays: Arrays, threads: int | None, map: bool
    ) -> Model:
        handle = ctypes.c_void_p()
        (library().lazuli_open_mapped if map else library().lazuli_open)(c_path(path), handle)
        model = cls(handle, arrays)
        if threads is not None:
            model.threads = threads
        return model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._arrays
        for entry in self._entries:
            if (given := entry.tensors_in(args, kwargs, arrays)) is not None:
                break
        else:
            texts = [_given_text(value, arrays) for value in args]
            texts += [f"{name}={_given_text(value, arrays)}" for name, value in kwargs.items()]
            taken = "".join(dict.fromkeys(f"\n  ({entry})" for entry in self._entries))
            raise ValueError(
                f"the package was not compiled for ({', '.join(texts)}). It takes:{taken}"
            )
        for i in entry.written:
            arrays.check_writable(given[i], entry.signature.inputs[i].name)
        inputs = [arrays.on_host(array) for array in given]
        _require_apart(given, inputs, entry, arrays)
        with self._lock:
            handle = self._open_handle()
            outputs = [arrays.empty(like) for like in entry.outputs_for(handle, inputs)]
            _point_at(inputs, entry.inputs, arrays)
            for i, output in enumerate(outputs):
                entry.outputs[i].data = arrays.address(output)
            library().lazuli_run(handle, entry.inputs, len(inputs), entry.outputs, len(outputs))
        for i in entry.written:
            arrays.write_back(given[i], inputs[i])
        if entry.updates:
            _trees.apply(entry.updates, entry.named(args, kwargs), outputs)
        return _trees.built(entry.result, iter(outputs))

    def generate(
        self,
        prompt: Iterable[int],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stops: Iterable[int] | None = None,
        on_token: Callable[[int], object] | None = None,
    ) -> list[int]:
        """The tokens that continue a text, up to and with a stop token, or to the context's end.

        The prompt is all of the text so far. What it shares with the last one is not fed again. At
        a temperature of 0 it is greedy, and with no seed it takes a new one. `on_token` hears of
        each token, and ends the text by returning True.
        """
        language, tokens = self._language(), _as_tokens(prompt)
        if max_new_tokens is not None and operator.index(max_new_tokens) < 0:
            raise ValueError(f"max_new_tokens cannot be {max_new_tokens}")
        if top_p == 0 or repetition_penalty == 0:  # In C, that turns them off.
            raise ValueError("top_p and repetition_penalty must be above 0")
        seed = int.from_bytes(os.urandom(8), "little") if seed is None else operator.index(seed)
        top_k = max(-1, min(operator.index(top_k), language.vocabulary))
        sampling = CSampling(temperature, top_k, top_p, repetition_penalty, seed % 2**64)
        stops = set(language.stops if stops is None else map(operator.index, stops))
        made: list[int] = []
        token = ctypes.c_int32()
        # The loop is here and not in C, so that an exception or Ctrl-C ends it.
        while len(made) != max_new_tokens and (not made or len(tokens) <= language.context):
            with self._lock:
                handle = self._open_handle()
                library().lazuli_next_token(
                    handle, tokens.ctypes.data, len(tokens), sampling, token
                )
            made.append(token.value)
            if (on_token is not None and on_token(made[-1]) is True) or made[-1] in stops:
                break
            tokens = np.append(tokens, np.int32(made[-1]))
        return made

    def logits(self, prompt: Iterable[int]) -> Any:
        """Those of the token that follows a text. It uses the cache as `generate` does."""
        tokens = _as_tokens(prompt)
        logits = self._arrays.empty(TensorType("logits", "float32", (self._language().vocabulary,)))
        with self._lock:
            handle, address = self._open_handle(), self._arrays.address(logits)
            library().lazuli_logits(handle, tokens.ctypes.data, len(tokens), address)
        return logits

    @property
    def tokens_fed(self) -> int:
        """How many tokens have gone through a language model, and were not found in its cache."""
        with self._lock:
            return int(library().lazuli_tokens_fed(self._open_handle()))

    def _language(self) -> Language:
        if self.language is None:
            raise ValueError(
                "this is no language model: write it with lazuli.package_language_model"
            )
        return self.language

    @property
    def threads(self) -> int:
        with self._lock:
            return int(library().lazuli_threads(self._open_handle()))

    @threads.setter
    def threads(self, count: int) -> None:
        if ctypes.c_int32(operator.index(count)).value != count:
            raise ValueError(f"there cannot be {count} threads")
        with self._lock:
            library().lazuli_set_threads(self._open_handle(), count)

    def new_instance(self) -> Model:
        """Another one on the same weights, with its own threads and the state that was packaged."""
        handle = ctypes.c_void_p()
        with self._lock:
            library().lazuli_new_instance(self._open_handle(), handle)
        return type(self)(handle, self._arrays)

    def reset(self) -> None:
        """Returns the buffers that the model writes to the values that were packaged."""
        with self._lock:
            library().lazuli_reset(self._open_handle())

    def close(self) -> None:
        with self._lock:
            self._close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a loaded package cannot be copied: use new_instance(), or load it again")

    def _open_handle(self) -> ctypes.c_void_p:
        if not self._close.alive:
            raise ValueError("the package has been closed")
        return self._handle
