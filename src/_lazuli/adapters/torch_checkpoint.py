"""torch.distributed.checkpoint takes a plain tensor to be whole, so it is shown the shards."""

import contextvars
import dataclasses
import itertools
import pathlib
import re
import uuid
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdKeyDictionary

from _lazuli.adapters.patching import Adapter, Function, wrap
from _lazuli.sharding.local import LocalShards
from _lazuli.sharding.tensors import is_in_use
from _lazuli.versions import TORCH_RELEASES

_DATA_FILES = re.compile(r"__\d+_([0-9a-f-]{36}_)?\d+\.distcp")


class _Chunks:
    """The distinct shards of this process, by their offsets."""

    def __init__(self, tensor: torch.Tensor, is_loaded: bool) -> None:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self.shards = LocalShards(tensor) if is_loaded else LocalShards(tensor).readable()
        self.listed = []
        self._devices: dict[torch.Size, int] = {}
        # What has been read. It reaches the devices only once the whole load has succeeded.
        self._staged: dict[torch.Size, torch.Tensor] | None = {} if is_loaded else None
        for device in self.shards.indices:
            offsets, sizes = self._box(device)
            if sizes.numel() > 0 and self._devices.setdefault(offsets, device) == device:
                self.listed.append(ChunkStorageMetadata(offsets, sizes))

    def _box(self, device: int) -> tuple[torch.Size, torch.Size]:
        index = self.shards.indices[device]
        return torch.Size(x.start for x in index), torch.Size(x.stop - x.start for x in index)

    def _staging_of(self, device: int) -> torch.Tensor:
        assert self._staged is not None
        offsets, sizes = self._box(device)
        if sizes.numel() > 0 and offsets in self._staged:
            return self._staged[offsets]
        empty = torch.empty(sizes, dtype=self.shards.tensor.dtype, device="cpu")
        return self._staged.setdefault(offsets, empty) if sizes.numel() > 0 else empty

    def at(self, offsets: torch.Size) -> torch.Tensor:
        device = self._devices[offsets]
        return self.shards.read(device) if self._staged is None else self._staging_of(device)

    def commit(self) -> None:
        self.shards.write(self._staging_of)


# For each tensor that is being saved or loaded. A writer's threads look here too.
_open = WeakIdKeyDictionary()
_loading = contextvars.ContextVar[list[_Chunks]]("loading")
_saving = contextvars.ContextVar[list[_Chunks]]("saving")


def _is_sharded(value: Any) -> bool:
    return is_in_use() and isinstance(value, torch.Tensor) and LocalShards.exist_for(value)


def _write_items(original: Function, fqn: str, object: Any) -> Any:
    items = original(fqn, object)
    if not _is_sharded(object):
        return items
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItemType

    chunks = _open[object] = _Chunks(object, False)
    _saving.get([]).append(chunks)
    if not chunks.shards.are_all and not torch.distributed.is_initialized():
        raise RuntimeError(
            f"other processes have shards of {fqn}: call torch.distributed.init_process_group() "
            "before saving it"
        )
    return [
        dataclasses.replace(
            whole,
            index=MetadataIndex(fqn, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=dataclasses.replace(whole.tensor_data, chunk=chunk),
        )
        for whole, chunk in itertools.product(items, chunks.listed)
    ]


def _chunk_list(original: Function, tensor: Any) -> Any:
    if not _is_sharded(tensor):
        return original(tensor)
    chunks, loading = _open.get(tensor), _loading.get([])
    if chunks not in loading:
        chunks = _open[tensor] = _Chunks(tensor, True)
        loading.append(chunks)
    return chunks.listed


def _find_shard(original: Function, tensor: Any, index: Any) -> Any:
    chunks = _open.get(tensor)
    return original(tensor, index) if chunks is None else chunks.at(index.offset)


def _forget(chunks: list[_Chunks]) -> None:
    for tensor in [tensor for tensor, own in _open.items() if own in chunks]:
        del _open[tensor]


def _load(original: Function, *args: Any, **kwargs: Any) -> Any:
    token = _loading.set(loading := list[_Chunks]())
    try:
        result = original(*args, **kwargs)
        for chunks in loading:
            chunks.commit()
        return result
    finally:
        _loading.reset(token)
        _forget(loading)


def _save(original: Function, *args: Any, **kwargs: Any) -> Any:
    token = _saving.set(saving := list[_Chunks]())
    try:
        return original(*args, **kwargs)
    finally:
        _saving.reset(token)
        _forget(saving)


def _replaces_a_checkpoint(writer: Any) -> bool:
    is_local = isinstance(writer.path, pathlib.Path)
    return is_in_use() and is_local and (writer.path / ".metadata").exists()


def _name_files_anew(original: Function, self: Any, plans: list[Any]) -> Any:
    """PyTorch writes over the files of the folder's last checkpoint."""
    plans = original(self, plans)
    if not _replaces_a_checkpoint(self):
        return plans
    mark = uuid.uuid4()
    prefixes = [type(plan.storage_data)(f"{plan.storage_data.prefix}{mark}_") for plan in plans]
    return [dataclasses.replace(p, storage_data=x) for p, x in zip(plans, prefixes, strict=True)]


def _switch_at_once(original: Function, self: Any, metadata: Any, results: Any) -> None:
    """One rename makes the new files the checkpoint, and only then do the old ones go."""
    if not _replaces_a_checkpoint(self) or not getattr(self, "use_collectives", True):
        original(self, metadata, results)
        return
    with mock.patch.object(self.fs, "rm_file"):
        original(self, metadata, results)
    kept = {item.relative_path for item in metadata.storage_data.values()}
    for path in self.path.iterdir():
        if _DATA_FILES.fullmatch(path.name) and path.name not in kept:
            path.unlink()


def _adapt(checkpoint: Any) -> None:
    wrap(checkpoint.planner_helpers, "_create_write_items", _write_items)
    wrap(checkpoint.planner_helpers, "_create_chunk_list", _chunk_list)
    wrap(checkpoint.utils, "find_tensor_shard", _find_shard)
    wrap(checkpoint.state_dict_loader, "_load_state_dict", _load)
    wrap(checkpoint.state_dict_saver, "_save_state_dict", _save)
    wrap(checkpoint.filesystem._FileSystemWriter, "prepare_global_plan", _name_files_anew)
    wrap(checkpoint.filesystem._FileSystemWriter, "finish", _switch_at_once)


ADAPTERS = [Adapter("sharded checkpoints", "torch.distributed.checkpoint", TORCH_RELEASES, _adapt)]
