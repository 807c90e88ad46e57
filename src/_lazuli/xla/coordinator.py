"""A program that runs JAX's distributed service, until every process of the job has gone.

XLA aborts a process whose service has stopped, so no process of the job can host it.
"""

import socket
import sys

# For all processes to arrive, in seconds.
PATIENCE = 300


def main(host: str, count: int) -> None:
    from jaxlib import _jax

    with socket.create_server((host, 0)) as roll_call:
        with socket.create_server((host, 0)) as vacant:
            port = vacant.getsockname()[1]
        # Otherwise it would abort the others when one dies. Their next collective fails instead.
        service = _jax.get_distributed_runtime_service(f"{host}:{port}", count, recoverable=True)
        print(port, roll_call.getsockname()[1], flush=True)
        roll_call.settimeout(PATIENCE)
        members = [roll_call.accept()[0] for _ in range(count)]
    for member in members:
        try:
            member.recv(1)
        except OSError:
            continue
    service.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
