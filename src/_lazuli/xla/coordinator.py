"""A program that runs JAX's distributed service, until every process of the job has gone.

XLA aborts a process whose service has stopped, so no process of the job can host it.
"""

import contextlib
import multiprocessing.connection
import os
import socket
import struct
import sys

# For all processes to arrive, in seconds.
PATIENCE = 300
# A process that ends says how many programs it has finished, and the others are told.
NOTICE = struct.Struct("<Q")


def _relay(members: list[socket.socket]) -> None:
    """Tells the others of each process that ends, until all have."""
    announced = set()
    while members:
        sender, notice = multiprocessing.connection.wait(members)[0], b""
        assert isinstance(sender, socket.socket)
        with contextlib.suppress(OSError):
            notice = sender.recv(NOTICE.size, socket.MSG_WAITALL)
        if not notice:
            members.remove(sender)
        for member in () if sender in announced else members:
            with contextlib.suppress(OSError):
                member.sendall(notice or NOTICE.pack(0))
        announced.add(sender)


def main(host: str, count: int) -> None:
    from jaxlib import _jax

    with socket.create_server((host, 0)) as roll_call:
        with socket.create_server((host, 0)) as vacant:
            port = vacant.getsockname()[1]
        # Otherwise it would abort the others when one dies.
        _service = _jax.get_distributed_runtime_service(f"{host}:{port}", count, recoverable=True)
        print(port, roll_call.getsockname()[1], flush=True)
        roll_call.settimeout(PATIENCE)
        members = [roll_call.accept()[0] for _ in range(count)]
    _relay(members)
    os._exit(0)  # The service would wait for processes that have died.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
