"""The calls into JAX and jaxlib, but for the one in csrc/python/xla.cpp that runs a program.

They change between releases, so the extra bounds the version.
"""

import functools
import os
from typing import Any

import numpy as np

from _lazuli.callbacks import hidden_from_dynamo

_INSTALL = "pip install 'torch-lazuli[xla]'"
_OPTIONS = [
    # A 16-bit result is rounded after each operator, and a maximum keeps NaN, as in eager.
    ("xla_allow_excess_precision", False),
    ("xla_cpu_enable_fast_min_max", False),
]
_DTYPES = {
    "bool": "bool",
    "u8": "uint8",
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}


@functools.cache
def _jax() -> Any:
    try:
        import jax
    except ImportError as error:
        raise ImportError(f"lazuli needs JAX to use XLA ({error}): {_INSTALL}") from None
    if not jax.__version__.startswith("0.10."):
        raise ImportError(f"lazuli needs JAX 0.10, not {jax.__version__}: {_INSTALL}")
    return jax


@functools.cache
def device() -> Any:
    """The device of JAX's default platform that this process uses."""
    try:
        devices = _jax().local_devices()
    except (RuntimeError, AssertionError) as error:
        raise RuntimeError(
            f"XLA cannot start the platform {os.environ.get('JAX_PLATFORMS', 'it chose')!r}. "
            "For a GPU, pip install 'jax[cuda13]==0.10.*'; for a TPU, 'jax[tpu]==0.10.*'; "
            f"for the CPU, set JAX_PLATFORMS=cpu. JAX says: {error}"
        ) from None
    return devices[int(os.environ.get("LOCAL_RANK", "0")) % len(devices)]


@hidden_from_dynamo
def compile(stablehlo: str) -> Any:
    chosen = device()
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.env_option_overrides = _OPTIONS
    return chosen.client.compile_and_load(stablehlo, [chosen], options)


def put(array: np.ndarray) -> Any:
    jax, chosen = _jax(), device()
    from jaxlib import xla_client

    # The pool reuses the memory, so it has to be copied, and at once.
    return xla_client.batched_device_put(
        jax.core.ShapedArray(array.shape, array.dtype),
        jax.sharding.SingleDeviceSharding(chosen),
        [array],
        [chosen],
        force_copy=True,
        host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        enable_x64=True,
    )


@hidden_from_dynamo
def upload(data: memoryview, dtype: str) -> Any:
    return put(np.frombuffer(data, _DTYPES[dtype]))


@hidden_from_dynamo
def download(array: Any, to: memoryview) -> None:
    np.frombuffer(to, np.uint8)[:] = np.asarray(array).reshape(-1).view(np.uint8)


def wait() -> None:
    """Returns once all queued work has run."""
    if device.cache_info().currsize:
        _jax().block_until_ready(device().client.live_arrays())


def portable_artifact(stablehlo: str) -> tuple[bytes, str]:
    """The module in StableHLO's versioned format, and that version."""
    _jax()
    from jaxlib import _jax as extension
    from jaxlib.mlir.dialects import stablehlo as dialect

    oldest = dialect.StablehloCompatibilityRequirement.WEEK_12
    version = dialect.get_version_from_compatibility_requirement(oldest)
    return extension.mlir.serialize_portable_artifact(stablehlo, version), version
