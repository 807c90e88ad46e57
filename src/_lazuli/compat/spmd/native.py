"""The part of `torch_xla._XLAC` that concerns sharding."""

from _lazuli.compat import runtime
from _lazuli.compat.spmd.marks import clear_sharding as _xla_clear_sharding
from _lazuli.compat.spmd.marks import mark as _xla_mark_sharding
from _lazuli.compat.spmd.marks import op_sharding_of as _get_xla_op_sharding
from _lazuli.compat.spmd.mesh import OpSharding
from _lazuli.compat.spmd.notation import sharding_spec as _get_xla_sharding_spec
from _lazuli.compat.spmd.notation import sharding_type as _get_xla_sharding_type
from _lazuli.compat.spmd.preemption import activate as _activate_preemption_sync_manager
from _lazuli.compat.spmd.preemption import deactivate as _deactivate_preemption_sync_manager
from _lazuli.compat.spmd.preemption import is_reached as _sync_point_reached
from _lazuli.compat.spmd.shards import from_cpu_shards as _global_tensor_from_cpu_shards

__all__ = [
    "OpSharding", "_activate_preemption_sync_manager", "_deactivate_preemption_sync_manager",
    "_ensure_xla_coordinator_initialized", "_get_xla_op_sharding", "_get_xla_sharding_spec",
    "_get_xla_sharding_type", "_global_tensor_from_cpu_shards", "_sync_point_reached",
    "_xla_clear_sharding", "_xla_mark_sharding",
]  # fmt: skip


def _ensure_xla_coordinator_initialized(
    global_rank: int, world_size: int, master_addr: str, master_port: str = ""
) -> None:
    """The processes meet where `torchrun` has told them to."""
    rank, size = runtime.process_index(), runtime.process_count()
    if (global_rank, world_size) != (rank, size):
        raise ValueError(f"this is process {rank} of {size}, not {global_rank} of {world_size}")
    runtime.global_runtime_device_count()  # In SPMD mode, this joins them.
