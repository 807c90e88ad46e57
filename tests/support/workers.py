"""Runs tasks in forked processes, so that a crash or a hang costs one result and not the run."""

import multiprocessing
import multiprocessing.connection
import os
import time

import torch


def _serve(connection, function):
    torch.set_num_threads(1)
    while True:
        connection.send(function(*connection.recv()))


def _start(function):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(theirs, function), daemon=True
    )
    process.start()
    theirs.close()
    return ours, process


def run(function, tasks, jobs=None, seconds_for_one=3600):
    """Yields each task with `function(*task)`, or with None if its process died or hung."""
    tasks, busy = iter(tasks), {}

    def hand_out(worker=None):
        if (task := next(tasks, None)) is not None:
            connection, process = worker or _start(function)
            connection.send(task)
            busy[connection] = process, task, time.monotonic() + seconds_for_one

    for _ in range(jobs or len(os.sched_getaffinity(0))):
        hand_out()
    while busy:
        for connection in multiprocessing.connection.wait(busy, timeout=1):
            process, task, _ = busy.pop(connection)
            try:
                result, worker = connection.recv(), (connection, process)
            except EOFError:
                result, worker = None, None
            hand_out(worker)
            yield task, result
        for process, _, deadline in busy.values():
            if time.monotonic() > deadline:
                process.kill()
