"""Joins the processes of a job into one set of XLA devices, and keeps them in step."""

import atexit
import ctypes
import dataclasses
import functools
import json
import math
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import time
import weakref
import zlib
from typing import Any

import torch.distributed as dist

from _lazuli import _C
from _lazuli.xla import coordinator, pjrt

# No process gets further ahead of another, since only a few programs are queued.
_LAUNCHES_KEPT = 1024
# A wait ends late by this share of its length, and by this many seconds at most.
_SHARE_OVERSLEPT, _LONGEST_SLEEP = 0.02, 0.01


@dataclasses.dataclass
class _Job:
    store: dist.Store
    rank: int
    size: int
    lifeline: socket.socket | None = None
    launches: int = 0
    finished_by_all: float = math.inf  # Of those, by the processes that have gone.
    fault: str = ""
    # Of the arrays that have been uploaded and not yet used, by their addresses.
    checksums: dict[int, int] = dataclasses.field(default_factory=dict)


_job: _Job | None = None
_has_mesh = False


def _start_coordinator(host: str, count: int) -> str:
    command = [sys.executable, "-P", coordinator.__file__, host, str(count)]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    assert process.stdout is not None
    with process.stdout:
        ports = process.stdout.readline().decode()
    process.returncode = 0  # It outlives this process, so there is nothing to wait for.
    return f"{host} {ports}"


def _own_address(job: _Job) -> str:
    """Loopback if the job is on one machine, and otherwise the address that leads to the master."""
    job.store.set(f"host {job.rank}", socket.gethostname())
    if len({job.store.get(f"host {rank}") for rank in range(job.size)}) == 1:
        return "127.0.0.1"
    master = os.environ.get("MASTER_ADDR") or job.store.get("host 0").decode()
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # It only picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _connect(job: _Job) -> None:
    jax = pjrt.jax()
    from jax._src import distributed, xla_bridge
    from jax.extend.backend import clear_backends
    from jaxlib import _jax

    state = distributed.global_state
    if state.client is not None:
        return
    address = _own_address(job)
    if job.rank == 0:
        job.store.set("coordinator", _start_coordinator(address, job.size))
    host, *ports = job.store.get("coordinator").decode().split()
    if not ports:
        raise RuntimeError(f"lazuli could not start JAX's distributed service on {host}")
    job.lifeline = socket.create_connection((host, int(ports[1])))
    os.dup(job.lifeline.fileno())  # It stays open for as long as XLA's threads run.
    client = _jax.get_distributed_runtime_client(
        f"{host}:{ports[0]}",
        job.rank,
        init_timeout=coordinator.PATIENCE,
        shutdown_on_destruction=False,
    )
    client.connect()
    pjrt.wait()
    clear_backends()
    pjrt.device.cache_clear()
    _C.note_new_xla_client()
    state.client, state.process_id, state.num_processes = client, job.rank, job.size
    # JAX would shut the client down at exit, which aborts if another process has gone first.
    atexit.register(setattr, state, "client", None)
    # JAX's own choice of a network interface may be a public one.
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=address)
    xla_bridge.register_backend_factory(
        "cpu", lambda: xla_bridge.make_cpu_client(gloo), priority=0, fail_quietly=False
    )
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ:
        jax.config.update("jax_cuda_visible_devices", os.environ["LOCAL_RANK"])


def _check_the_others(job: _Job) -> None:
    while job.lifeline is not None and multiprocessing.connection.wait([job.lifeline], 0):
        notice = job.lifeline.recv(coordinator.NOTICE.size, socket.MSG_WAITALL)
        job.finished_by_all = min(job.finished_by_all, *coordinator.NOTICE.unpack(notice))
    if job.finished_by_all < job.launches:
        job.fault = job.fault or "have lost one of their number, which has died or ended"
    if job.fault:
        raise RuntimeError(f"lazuli: the processes of this job {job.fault}")


def _watch(job: _Job, array: Any) -> None:
    """A collective may wait for a dead process for ever, so this polls until the array is ready."""
    start = time.monotonic()
    while not array.is_ready():
        _check_the_others(job)
        time.sleep(min((time.monotonic() - start) * _SHARE_OVERSLEPT, _LONGEST_SLEEP))


def _finish(job: _Job) -> None:
    """The others may still be waiting for this process's part of a collective."""
    try:
        pjrt.wait()
    except RuntimeError as error:
        print(f"lazuli: a step has failed: {error}", file=sys.stderr)
        job.fault = job.fault or "have had a failure"
    if job.lifeline is not None:
        job.lifeline.sendall(coordinator.NOTICE.pack(0 if job.fault else job.launches))
    if job.fault:
        # To free the client would be to wait for the step.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pjrt.device().client))


def join(store: dist.Store, rank: int, size: int) -> None:
    """Every process of the job calls it."""
    global _job
    if _job is not None or size == 1:
        return
    # The store of torchrun outlives a restart of its processes.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    job = _Job(dist.PrefixStore(f"lazuli xla {attempt}", store), rank, size)
    _connect(job)
    job.store.set(f"device {rank}", str(pjrt.device().id))
    _job = job
    pjrt.watch = functools.partial(_watch, job)
    atexit.register(_finish, job)


def devices() -> list[Any]:
    """Those of a mesh: all of all processes. The first call joins the others, if there are any."""
    global _has_mesh
    if _job is None and dist.is_initialized():
        join(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
    elif _job is None and "MASTER_ADDR" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1:
        join(*next(dist.rendezvous("env://")))
    _has_mesh = True
    return list(pjrt.device().client.devices())


@functools.cache
def replicas() -> list[Any]:
    """The device of each process."""
    assert _job is not None
    by_id = {device.id: device for device in pjrt.device().client.devices()}
    return [by_id[int(_job.store.get(f"device {rank}"))] for rank in range(_job.size)]


def has_replicas(size: int) -> bool:
    """A group of all processes has, unless their programs are partitioned."""
    if _has_mesh or size == 1:
        return False
    if dist.is_initialized() and dist.get_world_size() == size:
        join(dist.distributed_c10d._get_default_store(), dist.get_rank(), size)
    return _job is not None and _job.size == size


def note_upload(array: Any, data: memoryview) -> None:
    if _job is not None:
        _job.checksums[id(array)] = zlib.crc32(data)
        weakref.finalize(array, _job.checksums.pop, id(array), None)


def note_launch() -> None:
    """Before a program that the other processes take part in."""
    if _job is not None:
        _job.launches += 1
        _check_the_others(_job)


def agree_on(program: str, arguments: list[Any]) -> None:
    """Raises unless the first process to get this far has run this program on the same uploads.

    XLA would mix the data of different programs, or wait for ever.
    """
    if _job is not None:
        _job.fault = _disagreement(_job, program, arguments)
        _check_the_others(_job)


def _first_to_launch(job: _Job, own: str) -> str:
    """It goes by JAX's service, since the job's store may have ended with the first process."""
    from jax._src.distributed import global_state

    service, key = global_state.client, f"lazuli/launch {job.launches}"
    if job.rank == 0 and job.launches > _LAUNCHES_KEPT:
        service.key_value_delete(f"lazuli/launch {job.launches - _LAUNCHES_KEPT}")
    try:
        service.key_value_set(key, own)
    except RuntimeError:  # Another has set it.
        return str(service.key_value_try_get(key))
    return own


def _disagreement(job: _Job, program: str, arguments: list[Any]) -> str:
    found = {str(i): job.checksums.pop(id(array), None) for i, array in enumerate(arguments)}
    sums = {place: checksum for place, checksum in found.items() if checksum is not None}
    first = _first_to_launch(job, json.dumps([job.rank, program, sums]))
    rank, its_program, its_sums = json.loads(first)
    if its_program != program:
        return (
            f"run different steps: {rank} and {job.rank} do. Each has to call the same operators, "
            "keep the same results and read the same sharded tensors, also for logging."
        )
    if any(its_sums.get(place, checksum) != checksum for place, checksum in sums.items()):
        return (
            f"have different values for one tensor or number: {rank} and {job.rank} do. Give all "
            "the same seed, and give each its own part of a batch with lazuli.from_local."
        )
    return ""
