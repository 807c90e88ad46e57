"""The calls into JAX and jaxlib for programs and arrays that are on several devices."""

import functools
import hashlib
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from _lazuli.callbacks import hidden_from_dynamo
from _lazuli.versions import array_result_handler
from _lazuli.xla import cluster, pjrt
from _lazuli.xla.tiling import Grid, Text, Tiling, recognize

# The element type, the sharding, and whether it is on all devices and not on this process's own.
ArrayType = tuple[str, Text, bool]

_COLLECTIVE = re.compile(
    r" = (?P<results>.*?) (?P<kind>all-reduce|all-gather|all-to-all|reduce-scatter"
    r"|collective-permute|collective-broadcast)(?P<start>-start)?\((?:.*op_name=\"op(?P<origin>\d+))?"
)


def _bytes_of(element: str, sizes: str) -> int:
    bits = 8 if element == "pred" else int(re.findall(r"\d+", element)[0])
    return bits // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))


def collectives_in(hlo: str) -> list[tuple[str, int, int]]:
    """The kind, bytes and trace operator of each one in an optimized module."""
    found = []
    for match in filter(None, map(_COLLECTIVE.search, hlo.splitlines())):
        sizes = [_bytes_of(*x) for x in re.findall(r"(\w+)\[([\d,]*)\]", match["results"])]
        # The start of an asynchronous one also returns its operand.
        if match["start"] and match["kind"] != "all-reduce":
            sizes = [max(sizes)]
        found.append((match["kind"], sum(sizes), int(match["origin"] or -1)))
    return found


class _Reordered:
    """The results of a program whose devices are not in JAX's order, in which arrays have them."""

    def __init__(self, results: Any) -> None:
        self._results = results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    @hidden_from_dynamo
    def consume_with_handlers(self, handlers: list[Any]) -> list[Any]:
        results, devices = self._results.disassemble_into_single_device_arrays(), cluster.devices()
        return [wrap(_in_order(x, devices)) for wrap, x in zip(handlers, results, strict=True)]


def _in_order(shards: list[Any], devices: Sequence[Any]) -> list[Any]:
    on = {shard.device: shard for shard in shards}
    return [on[device] for device in devices if device in on]


class Executable:
    """Of several devices. Unless it is for replicas, XLA partitions it."""

    def __init__(self, stablehlo: str, chooses: Sequence[bool] = ()) -> None:
        self._digest = hashlib.sha256(stablehlo.encode()).hexdigest()
        self._grids = list(map(Grid.parse, re.findall(r'sdy.mesh @\w+ = <(\[".*)>', stablehlo)))
        # The partitioner gives wrong results on a mesh that lists its devices, so the program's own
        # are put in that order instead. All of its meshes have the same.
        plain = re.sub(r", device_ids=\[[\d, ]*\]>", ">", stablehlo)
        self._devices = cluster.devices() if chooses else cluster.replicas()
        if plain != stablehlo:
            self._devices = [self._devices[number] for number in self._grids[0].devices]
        grid = [self._devices] if chooses else [[device] for device in self._devices]
        self.loaded = pjrt.load(plain, grid, chooses)
        is_in_order = plain == stablehlo
        self.execute_sharded = self.loaded.execute_sharded if is_in_order else self._run_reordered

    @hidden_from_dynamo
    def _run_reordered(self, arguments: list[Any], with_tokens: bool = False) -> _Reordered:
        from jaxlib import xla_client

        # Only its devices matter to the run.
        sharding = xla_client.GSPMDSharding(self._devices, xla_client.HloSharding.replicate())
        shards = [_in_order(array._arrays, self._devices) for array in arguments]
        arrays = [pjrt.assemble(each[0].aval, sharding, each) for each in shards]
        return _Reordered(self.loaded.execute_sharded(arrays, with_tokens))

    @functools.cached_property
    def _result_shardings(self) -> Any:
        return self.loaded.get_output_shardings()

    @hidden_from_dynamo
    def choice(self, result: int, shape: list[int]) -> Text:
        from jaxlib import xla_client

        if self._result_shardings:
            chosen = xla_client.HloSharding.from_proto(self._result_shardings[result])
            if chosen.is_tiled():
                parts = chosen.tile_assignment_dimensions()[: len(shape)]
                devices = np.take(self._grids[0].devices, chosen.tile_assignment_devices())
                tiles = devices.reshape(*parts, -1)
                return recognize(tiles, tuple(shape), self._grids).text
        return "", tuple((size, 1, "") for size in shape)

    def collectives(self) -> list[tuple[str, int, int]]:
        return collectives_in(self.loaded.hlo_modules()[0].to_string())

    @hidden_from_dynamo
    def agree(self, arguments: list[Any]) -> None:
        cluster.note_launch()
        if self._grids:
            cluster.agree_on(self._digest, arguments)


@hidden_from_dynamo
def compile_for_mesh(stablehlo: str, chooses: list[bool]) -> Executable:
    return Executable(stablehlo, chooses)


@hidden_from_dynamo
def compile_for_replicas(stablehlo: str) -> Executable:
    return Executable(stablehlo)


has_replicas = hidden_from_dynamo(cluster.has_replicas)


class Placement:
    """An array's type, in JAX's terms."""

    def __init__(self, array_type: ArrayType) -> None:
        from jaxlib import xla_client

        name, text, is_everywhere = array_type
        self.devices = cluster.devices() if is_everywhere else [pjrt.device()]
        self.dtype = np.dtype(pjrt.DTYPES[name])
        self.tiling = Tiling.parse(text, len(self.devices))
        self.aval = pjrt.jax().core.ShapedArray(self.tiling.padded_shape, self.dtype)
        places, process = self.tiling.positions(), pjrt.device().process_index
        # By the numbers of this process's devices.
        self.own = {n: at for n, at in places.items() if self.devices[n].process_index == process}
        tiles = self.tiling.tiles()
        if not is_everywhere:
            self.sharding = pjrt.jax().sharding.SingleDeviceSharding(pjrt.device())
            return
        tiled = xla_client.OpSharding()
        if tiles.shape[-1] < tiles.size:
            tiled.type, tiled.replicate_on_last_tile_dim = tiled.Type.OTHER, tiles.shape[-1] > 1
            tiled.tile_assignment_dimensions = tiles.shape[: None if tiles.shape[-1] > 1 else -1]
            tiled.tile_assignment_devices = tiles.ravel().tolist()
        self.sharding = xla_client.GSPMDSharding(self.devices, tiled)

    def put(self, shard_of: Callable[[int], np.ndarray]) -> Any:
        """`shard_of` gives the elements for a device of this process, with or without padding."""

        def padded(shard: np.ndarray) -> np.ndarray:
            missing = np.subtract(self.tiling.shard_shape, shard.shape)
            return np.pad(shard, [(0, count) for count in missing]) if missing.any() else shard

        shards = [pjrt.put(padded(shard_of(n)), self.devices[n]) for n in self.own]
        return pjrt.assemble(self.aval, self.sharding, shards)

    def get(self, array: Any, number: int) -> np.ndarray:
        """The elements on a device of this process, without padding."""
        index = self.tiling.elements(self.own[number])
        shard = pjrt.get(array._arrays[list(self.own).index(number)])
        return np.asarray(shard[tuple(slice(part.stop - part.start) for part in index)])


@functools.lru_cache(maxsize=4096)
def _placement(array_type: ArrayType, client: Any) -> Placement:
    return Placement(array_type)


def placement(array_type: ArrayType) -> Placement:
    return _placement(array_type, pjrt.device().client)


@hidden_from_dynamo
def result_handler(array_type: ArrayType, of_a_replica: bool) -> Any:
    if of_a_replica:
        return operator.itemgetter(0)
    place = placement(array_type)
    return array_result_handler(place.aval, place.sharding)


@hidden_from_dynamo
def upload(data: memoryview, array_type: ArrayType) -> Any:
    place = placement(array_type)
    whole = np.frombuffer(data, place.dtype).reshape(place.tiling.shape)
    array = place.put(lambda number: np.asarray(whole[place.tiling.elements(place.own[number])]))
    if array_type[2]:
        cluster.note_upload(array, data)
    return array


@functools.lru_cache(maxsize=256)
def _gatherer(array_type: ArrayType) -> Executable:
    name, (mesh, dims), _ = array_type
    sizes = "".join(f"{size}x" for size in placement(array_type).tiling.padded_shape)
    tensor = f"tensor<{sizes}{ {'bool': 'i1', 'u8': 'ui8'}.get(name, name) }>"
    split, whole = (
        f"{tensor} {{sdy.sharding = #sdy.sharding<@mesh, [{', '.join(axes)}]>}}"
        for axes in ([f"{{{dim[2]}}}" for dim in dims], ["{}"] * len(dims))
    )
    main = f"func.func public @main(%x: {split}) -> ({whole}) {{ return %x : {tensor} }}"
    return compile_for_mesh(f"module @gather {{\nsdy.mesh @mesh = <{mesh}>\n{main}\n}}", [False])


@hidden_from_dynamo
def download(array: Any, to: memoryview, array_type: ArrayType) -> None:
    place = placement(array_type)
    tiling = place.tiling
    whole = np.frombuffer(to, place.dtype).reshape(tiling.shape)
    if any(tiling.axes) and not array.is_fully_addressable:
        gatherer = _gatherer(array_type)
        gatherer.agree([array])
        (copies,) = gatherer.execute_sharded([array]).disassemble_into_single_device_arrays()
        whole[...] = pjrt.get(copies[0])[tuple(map(slice, tiling.shape))]
        return
    for position, number in {position: n for n, position in place.own.items()}.items():
        whole[tiling.elements(position)] = place.get(array, number)


@hidden_from_dynamo
def move(array: Any, array_type: ArrayType) -> Any:
    place = placement(array_type)
    if not array_type[2]:
        return next(copy for copy in array._arrays if copy.devices() == {pjrt.device()})
    if len(place.own) < len(place.devices):
        return None  # On the host it can be compared with what the other processes have.
    with pjrt.jax().enable_x64():
        copies = [pjrt.jax().device_put(array, device) for device in place.devices]
    return pjrt.assemble(place.aval, place.sharding, copies)
