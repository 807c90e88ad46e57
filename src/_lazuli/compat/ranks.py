"""This process's place among the replicas, and their connection."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from _lazuli.compat.spmd.mode import is_spmd
from _lazuli.versions import register_gloo
from _lazuli.xla import cluster

Groups = Sequence[Sequence[int]] | None

# The file through which processes started by `launch` meet. With torchrun there is none.
meeting_file: str | None = None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def global_ordinal() -> int:
    return int(os.environ.get("RANK", "0"))


def local_ordinal() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def replica_count() -> int:
    """In SPMD mode the processes are one replica together."""
    return 1 if is_spmd() else world_size()


def replica_index() -> int:
    return 0 if is_spmd() else global_ordinal()


def local_replica_index() -> int:
    return 0 if is_spmd() else local_ordinal()


@functools.cache
def _store() -> dist.Store:
    if world_size() == 1:
        return dist.HashStore()
    if meeting_file is not None:
        return dist.FileStore(meeting_file, world_size())
    return next(dist.rendezvous("env://"))[0]


@functools.cache
def _group(members: tuple[int, ...]) -> Any:
    store = dist.PrefixStore(f"torch_xla {members}", _store())
    place = members.index(global_ordinal()), len(members)
    # Only through a `ProcessGroup` does a call reach the device's own collectives.
    made: Any = dist.ProcessGroup(store, *place)
    gloo, kind = dist.ProcessGroupGloo(store, *place), dist.ProcessGroup.BackendType.GLOO
    made._set_default_backend(kind)
    for device in "cpu", "lazuli":
        made._register_backend(torch.device(device), kind, gloo)
    return made


def join_devices() -> None:
    """Lets XLA's programs reach the other processes, all of which call it."""
    cluster.join(_store(), global_ordinal(), world_size())


def group(groups: Groups = None) -> Any:
    """The one that holds this process. It is not PyTorch's default, which the script may want."""
    for members in groups or [range(world_size())]:
        if global_ordinal() in members:
            return _group(tuple(members))
    raise ValueError(f"none of the groups {groups} holds the ordinal {global_ordinal()}")


def _rendezvous(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    yield _store(), global_ordinal(), world_size()


def register_process_group() -> None:
    """For `init_process_group("xla", init_method="xla://")`."""
    register_gloo("xla")
    dist.register_rendezvous_handler("xla", _rendezvous)
