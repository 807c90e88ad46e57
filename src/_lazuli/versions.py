"""All that differs, in Python, between the supported releases of PyTorch and JAX.

Importing it checks what the linker would report only as an undefined symbol, or not at all.
"""

import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from _lazuli._build import TORCH_VERSION

TORCH_RELEASES = ">=2.11,<2.17"
JAX_RELEASES = ("0.10", "0.11", "0.12")

if (_installed := torch.__version__.partition("+")[0]) != TORCH_VERSION:
    raise ImportError(
        f"this lazuli was built for PyTorch {TORCH_VERSION}, but {_installed} is installed. "
        f"Install a wheel for {_installed}, or build lazuli again with pip install --no-cache-dir."
    )


def is_draw(node: torch.fx.Node) -> bool:
    """Whether the partitioner takes a node for a random one."""
    from torch._functorch import partitioners

    if hasattr(partitioners, "is_rng_op"):
        return partitioners.is_rng_op(node)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def register_gloo(name: str) -> None:
    """Gives Gloo another name, under which it serves CPU and device tensors."""
    c10d: Any = torch.distributed.distributed_c10d

    def create(options: Any, _: Any) -> Any:
        gloo = c10d.ProcessGroupGloo(
            options.store, options.group_rank, options.group_size, timeout=options.timeout
        )
        gloo.options.global_ranks_in_group = options.global_ranks_in_group
        gloo.options.group_name = options.group_id
        return gloo

    register = c10d.Backend.register_backend
    takes_type = "_backend_type" in inspect.signature(register).parameters
    kind = {"_backend_type": c10d.ProcessGroup.BackendType.GLOO} if takes_type else {}
    creator = getattr(c10d, "_create_gloo_process_group", create)
    register(name, creator, extended_api=True, devices=["cpu", "lazuli"], **kind)


def never_merging(draws: Iterable[Any]) -> AbstractContextManager[Any]:
    """Older partitioners know draws from a short list, and merge equal calls of any others."""
    from torch._functorch import compile_utils

    listed = [*getattr(compile_utils, "rand_ops", ()), *(draw.overloadpacket for draw in draws)]
    return mock.patch.object(compile_utils, "rand_ops", listed, create=True)


def array_result_handler(aval: Any, sharding: Any) -> Any:
    """JAX 0.10 has to be told not to check an array that has no shards yet."""
    from jaxlib import xla_client

    try:
        return xla_client.array_result_handler(aval, sharding, committed=True, _skip_checks=True)
    except TypeError:
        return xla_client.array_result_handler(aval, sharding, committed=True)


def savable(compiled: Any) -> Any:
    """For `aot_compile`, which in older releases recognizes only its own back ends' results."""
    if not (
        torch._functorch.config.bundled_autograd_cache and getattr(compiled, "serialize", None)
    ):
        return compiled
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    return BundledAOTAutogradSerializableCallable(compiled)
