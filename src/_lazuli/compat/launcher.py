"""`torch_xla.distributed.xla_multiprocessing`."""

import importlib
import multiprocessing.spawn
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from _lazuli.compat import environment, ranks
from _lazuli.compat.spmd.mode import is_spmd
from _lazuli.compat.unsupported import refusal

__all__ = ["spawn"]


def _run_rank(index: int, count: int, meeting_file: str, script: Any, work: Any) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count))
    ranks.meeting_file = meeting_file
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    importlib.import_module("lazuli.compat").install()
    environment.apply()
    if script is not None:
        multiprocessing.spawn.import_main_path(script)
    function, args = pickle.loads(work) if isinstance(work, bytes) else work
    function(index, *args)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls `fn(index, *args)` in each of CPU_NUM_DEVICES processes; in SPMD mode, in this one."""
    if not join:
        raise NotImplementedError(refusal("spawn(join=False)"))
    wanted = str(nprocs or os.environ.get("CPU_NUM_DEVICES", "1"))
    if not wanted.isdigit() or int(wanted) == 0:
        raise ValueError(f"the number of processes (CPU_NUM_DEVICES) cannot be {wanted!r}")
    if "RANK" in os.environ or int(wanted) == 1 or is_spmd():
        fn(ranks.local_replica_index(), *args)
        return
    main = sys.modules["__main__"]
    script = None
    work: Any = fn, args
    if start_method != "fork":
        # A child may import the script only once torch_xla is there, so Python must not do it.
        script, work = getattr(main, "__file__", None), pickle.dumps(work)
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        with tempfile.TemporaryDirectory() as folder:
            shared = int(wanted), os.path.join(folder, "store"), script, work
            torch.multiprocessing.start_processes(
                _run_rank, shared, int(wanted), daemon=daemon, start_method=start_method
            )
    finally:
        sys.modules["__main__"] = main
