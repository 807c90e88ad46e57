"""`CheckpointManager`: a folder for each saved step, written by `torch.distributed.checkpoint`."""

import os
import posixpath
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from torch.distributed.checkpoint._storage_utils import _storage_setup

from _lazuli.compat import ranks
from _lazuli.compat.spmd import preemption
from _lazuli.compat.spmd.planners import SPMDSavePlanner, _sharded_cpu_state_dict
from _lazuli.compat.steps import mark_step

__all__ = ["CheckpointManager"]


class CheckpointManager:
    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: Any = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if min(save_interval, max_pending_async) < 1 or max_to_keep < 0:
            raise ValueError(
                "save_interval and max_pending_async must be positive, and max_to_keep 0 or more"
            )
        if ranks.world_size() > 1 and not dist.is_initialized():
            raise RuntimeError("with several processes, first call init_process_group")
        self.base_path, self.save_interval = os.path.join(path, ""), save_interval
        self.max_to_keep, self.chkpt_on_preemption = max_to_keep, chkpt_on_preemption
        self.num_of_threads, self._most_pending = num_of_threads, max_pending_async
        # The background thread must not share a group with the script.
        self.pg: Any = process_group or (dist.new_group() if dist.is_initialized() else None)
        self._files, self._root = url_to_fs(self.base_path)
        self._files.makedirs(self._root, exist_ok=True)
        self._steps = self._found_steps()  # The oldest first.
        self._worker, self._pending = ThreadPoolExecutor(1), deque[Future[None]]()
        if chkpt_on_preemption:
            preemption.activate()

    def _found_steps(self) -> list[int]:
        """PyTorch writes `.metadata` last, so an interrupted save has none."""
        found = []
        for folder in self._files.ls(self._root, False):
            name, marker = posixpath.basename(folder.rstrip("/")), f"{folder}/.metadata"
            if name.isdecimal() and self._files.exists(marker):
                found.append((self._files.modified(marker), int(name)))
        return [step for _, step in sorted(found)]

    def _save(self, step: int, state_dict: dict[str, Any]) -> None:
        writer: Any = _storage_setup(None, f"{self.base_path}{step}", reader=False)
        writer.thread_count = self.num_of_threads
        dcp.save(
            state_dict, storage_writer=writer, planner=SPMDSavePlanner(), process_group=self.pg
        )
        steps = [*(other for other in self._steps if other != step), step]
        self._steps = steps[-self.max_to_keep :]
        if self.pg is None or dist.get_rank(self.pg) == 0:
            for old in steps[: -self.max_to_keep]:
                self._files.rm(f"{self._root}/{old}", recursive=True)

    def should_save(self, step: int) -> bool:
        is_preempted = self.chkpt_on_preemption and self.reached_preemption(step)
        return is_preempted or step % self.save_interval == 0

    def reached_preemption(self, step: int) -> bool:
        return preemption.is_reached(step)

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        if not self.should_save(step) and not force:
            return False
        self.join()
        mark_step()
        self._save(step, state_dict)
        return True

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        if not self.should_save(step) and not force:
            return False
        self._wait_until(self._most_pending - 1)
        mark_step()
        snapshot = _sharded_cpu_state_dict(state_dict)
        self._pending.append(self._worker.submit(self._save, step, snapshot))
        return True

    def _wait_until(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            self._pending.popleft().result()

    def join(self) -> None:
        """Raises if a save in the background has failed."""
        self._wait_until(0)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        self.join()
        if step not in self._steps:
            raise ValueError(f"{self.base_path} has the steps {self.all_steps()}, and not {step}")
        dcp.load(state_dict, checkpoint_id=f"{self.base_path}{step}", process_group=self.pg)

    def all_steps(self) -> list[int]:
        return sorted(self._steps)
