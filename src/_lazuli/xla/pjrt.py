"""The calls into JAX and jaxlib for one device, but for that in csrc/python/xla.cpp which runs a
program. They change between releases, so the extra bounds the version.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from _lazuli import _C
from _lazuli.callbacks import hidden_from_dynamo
from _lazuli.versions import JAX_RELEASES, array_result_handler

_INSTALL = "pip install 'torch-lazuli[xla]'"
OPTIONS = [
    # A 16-bit result is rounded after each operator, and a maximum keeps NaN, as in eager.
    ("xla_allow_excess_precision", False),
    ("xla_cpu_enable_fast_min_max", False),
    ("xla_gpu_enable_fast_min_max", False),
    # Trying Triton's products beside cuBLAS makes a compile four times as long, for no faster step.
    ("xla_gpu_enable_triton_gemm", False),
    # To merge the matmuls of one input, it would concatenate their weights at every step.
    ("xla_gpu_dot_merger_threshold_mb", 0),
    # Processes that shared the tuning would all have to compile the same program at once.
    ("xla_gpu_shard_autotuning", False),
]
DTYPES = {
    "bool": "bool",
    "u8": "uint8",
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}

latest: Any = None  # A result of the last program that ran. The extension sets it.
# A token for each of the last programs, which the extension adds.
queued: collections.deque[Any] = collections.deque()
# With other processes, it waits for an array, and raises if one of them has died.
watch: Callable[[Any], None] | None = None
# Each holds its inputs and results. A compiled training step is three, and two steps keep XLA busy.
MOST_QUEUED = 8
# Of the reference's norm: a few roundings to 16 bits.
_MOST_ERROR = 0.02


def _whole_number(variable: str, least: int) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and (not text.isdecimal() or int(text) < least):
        raise ValueError(f"{variable} must be a whole number, {least} or more, not {text!r}")
    return int(text) if text else None


@functools.cache
def jax() -> Any:
    try:
        import jax
    except ImportError as error:
        raise ImportError(f"lazuli needs JAX to use XLA ({error}): {_INSTALL}") from None
    if ".".join(jax.__version__.split(".")[:2]) not in JAX_RELEASES:
        raise ImportError(
            f"lazuli needs JAX {JAX_RELEASES[0]} to {JAX_RELEASES[-1]}, not {jax.__version__}: "
            + _INSTALL
        )
    count = _whole_number("CPU_NUM_DEVICES", 1)
    if count and jax.config.jax_num_cpu_devices < 0:
        with contextlib.suppress(RuntimeError):  # The program has started JAX in its own way.
            jax.config.update("jax_num_cpu_devices", count)
    return jax


@functools.cache
def device() -> Any:
    """The device of JAX's default platform that this process uses."""
    try:
        devices = jax().local_devices()
    except (RuntimeError, AssertionError) as error:
        raise RuntimeError(
            f"XLA cannot start the platform {os.environ.get('JAX_PLATFORMS', 'it chose')!r}. "
            f"For a GPU, pip install 'jax[cuda13]=={jax().__version__}'; for a TPU, 'jax[tpu]'; "
            f"for the CPU, set JAX_PLATFORMS=cpu. JAX says: {error}"
        ) from None
    return devices[(_whole_number("LOCAL_RANK", 0) or 0) % len(devices)]


@hidden_from_dynamo
def platform() -> str:
    client = device().client
    return "cuda" if "cuda" in client.platform_version.lower() else str(client.platform)


def _compiler_identity(devices: Sequence[Any]) -> str:
    """All but the program that decides what XLA makes of it."""
    import jaxlib

    chosen = devices[0]
    client = chosen.client.platform, chosen.client.platform_version, jaxlib.__version__
    machine = [each.id for each in devices], chosen.device_kind, _C.host_processor()
    flags = OPTIONS, os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")
    return repr((client, machine, flags))


def load(stablehlo: str, grid: Sequence[Sequence[Any]], chooses: Sequence[bool] = ()) -> Any:
    """`grid` has the devices of each replica. XLA partitions a program that `chooses` is given
    for, and picks the shardings of the results that this marks."""
    from jaxlib import xla_client

    devices, client = [each for row in grid for each in row], device().client
    options = xla_client.CompileOptions()
    options.env_option_overrides = OPTIONS
    options.num_replicas, options.num_partitions = len(grid), len(grid[0])
    ids = np.array([[each.id for each in row] for row in grid])
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    if chooses:
        build = options.executable_build_options
        build.use_spmd_partitioning = build.use_shardy_partitioner = True
        build.allow_spmd_sharding_propagation_to_output = list(chooses)
    if any(each.process_index != client.process_index() for each in devices):
        return client.compile_and_load(stablehlo, devices, options)
    key = f"{_compiler_identity(devices)}{list(chooses)}{stablehlo}"
    if (stored := _C.read_disk_cache(key)) is not None:
        with contextlib.suppress(RuntimeError):  # What XLA cannot load is a miss.
            return client.deserialize_executable(stored, devices, options)
    executable = client.compile_and_load(stablehlo, devices, options)
    with contextlib.suppress(RuntimeError):  # Not every platform can store one.
        _C.write_disk_cache(key, client.serialize_executable(executable))
    return executable


@hidden_from_dynamo
def compile(stablehlo: str) -> Any:
    return load(stablehlo, [[device()]])


def put(array: np.ndarray, chosen: Any = None) -> Any:
    from jaxlib import xla_client

    chosen = chosen or device()
    # The pool reuses the memory, so it has to be copied, and at once.
    return xla_client.batched_device_put(
        jax().core.ShapedArray(array.shape, array.dtype),
        jax().sharding.SingleDeviceSharding(chosen),
        [array],
        [chosen],
        force_copy=True,
        host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        enable_x64=True,
    )


def assemble(aval: Any, sharding: Any, shards: list[Any]) -> Any:
    return type(shards[0])(aval, sharding, shards, committed=True, _skip_checks=True)


def get(array: Any) -> np.ndarray:
    """Of an array on one device."""
    if watch is not None:
        watch(array)
    # JAX keeps the host's copy for as long as the object that it was asked for.
    return np.asarray(assemble(array.aval, array.sharding, [array]))


@hidden_from_dynamo
def result_handler(dtype: str, count: int) -> Any:
    """Wraps a flat result with no Python, which an interrupt could stop after a donation."""
    aval = jax().core.ShapedArray((count,), np.dtype(DTYPES[dtype]))
    return array_result_handler(aval, jax().sharding.SingleDeviceSharding(device()))


@hidden_from_dynamo
def upload(data: memoryview, dtype: str) -> Any:
    return put(np.frombuffer(data, DTYPES[dtype]))


@hidden_from_dynamo
def download(array: Any, to: memoryview) -> None:
    np.frombuffer(to, np.uint8)[:] = get(array).reshape(-1).view(np.uint8)


@hidden_from_dynamo
def disagreement(tried: str, reference: str, types: list[tuple[str, int]]) -> str:
    random = np.random.default_rng(0)
    arguments = [put(random.standard_normal(n, np.float32).astype(DTYPES[t])) for t, n in types]

    def results(stablehlo: str) -> list[np.ndarray]:
        arrays = compile(stablehlo).execute_sharded(arguments)
        return [
            np.asarray(x, np.float32) for (x,) in arrays.disassemble_into_single_device_arrays()
        ]

    try:
        found = results(tried)
    except RuntimeError as error:
        return f"fails ({str(error).splitlines()[0]})"
    for got, wanted in zip(found, results(reference), strict=True):
        if not np.linalg.norm(got - wanted) <= _MOST_ERROR * np.linalg.norm(wanted):
            return "gives other results"
    return ""


@hidden_from_dynamo
def wait_for_room() -> None:
    if watch is not None and len(queued) >= MOST_QUEUED:
        wait()  # A token cannot be watched.
    while len(queued) >= MOST_QUEUED:
        queued.popleft().block_until_ready()


def wait() -> None:
    """Returns once all queued work has run. A device runs programs in order."""
    global latest
    array = None if latest is None or latest.is_deleted() else latest
    if watch is not None and array is not None:
        watch(array)
    latest = None
    while queued:
        queued.popleft().block_until_ready()
    if array is not None:
        array.block_until_ready()


def portable_artifact(stablehlo: str) -> tuple[bytes, str]:
    """The module in StableHLO's versioned format, and that version."""
    jax()
    from jaxlib import _jax as extension
    from jaxlib.mlir.dialects import stablehlo as dialect

    oldest = dialect.StablehloCompatibilityRequirement.WEEK_12
    version = dialect.get_version_from_compatibility_requirement(oldest)
    return extension.mlir.serialize_portable_artifact(stablehlo, version), version
