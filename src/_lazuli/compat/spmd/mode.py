"""SPMD mode, in which the processes and all their devices are one replica."""

import os

from _lazuli.compat.unsupported import refusal
from _lazuli.settings import Config

_config = Config()


def is_spmd() -> bool:
    return os.environ.get("XLA_USE_SPMD", "").strip().lower() not in ("", "0", "false")


def use_spmd(auto: bool = False) -> None:
    if auto:
        raise NotImplementedError(refusal("use_spmd(auto=True)"))
    if _config.backend != "xla":
        _config.backend = "xla"
    os.environ["XLA_USE_SPMD"] = "1"


def require_spmd() -> None:
    """Otherwise the script would also sum its gradients over the processes."""
    if not is_spmd():
        raise RuntimeError("call torch_xla.runtime.use_spmd() before sharding a tensor")
    use_spmd()
