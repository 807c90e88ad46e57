"""What `python -m lazuli doctor` prints."""

import importlib.metadata
import os
import platform

import torch

from _lazuli import _C
from _lazuli.settings import Config

_VECTOR_FEATURES = ("avx", "fma", "f16c", "amx", "neon", "sve", "sse4")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _disk_cache() -> str:
    config = Config()
    if not (config.cache_dir and config.disk_cache_bytes):
        return "off"
    readable, writable, entries, size = _C.disk_cache_usage()
    if not readable:
        return f"{config.cache_dir}: unusable; it must be a folder that only you can write"
    return (
        f"{config.cache_dir}: {entries} kernels, {size / 2**20:.1f} of "
        f"{int(config.disk_cache_bytes) / 2**20:.0f} MiB{'' if writable else ', read-only'}"
    )


def report() -> str:
    processor, features, l2_bytes = _C.host_processor()
    present = [name[1:] for name in features.split(",") if name.startswith("+")]
    rows = {
        "lazuli": _version("torch-lazuli"),
        "torch": torch.__version__,
        "LLVM": _C.LLVM_VERSION,
        "jaxlib": _version("jaxlib"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "CPU": f"{processor}, {_C.host_vector_bits()}-bit vectors, {l2_bytes >> 10} KiB of L2",
        "features": " ".join(name for name in present if name.startswith(_VECTOR_FEATURES)),
        "threads": f"{torch.get_num_threads()} on {len(os.sched_getaffinity(0))} cores",
        "disk cache": _disk_cache(),
    }
    lines = [f"{name:<12}{value}" for name, value in rows.items()]
    return "\n".join([*lines, "", "settings", *(f"  {s}" for s in repr(Config()).splitlines())])
