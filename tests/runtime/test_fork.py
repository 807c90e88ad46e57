"""A forked child can use Lazuli, whatever the parent's other threads were doing."""

import pytest

from support.compare import run_python

_SOURCE = """
    import itertools, os, signal, threading, time, torch, lazuli

    def layers(x, w):
        for _ in range(6):
            x = (x @ w).tanh().softmax(1)
        return x

    w, sizes = torch.randn(40, 40), itertools.count(6)
    weight, held = torch.nn.Parameter(w, requires_grad=False), w.to("lazuli")
    theirs = torch.compile(lambda x: layers(x, weight), backend="lazuli", dynamic=True)
    ours = torch.compile(lambda x: layers(x, weight) + 1, backend="lazuli", dynamic=True)
    theirs(torch.randn(5, 40)), ours(torch.randn(5, 40))

    def plan():
        theirs(torch.randn(next(sizes), 40))

    def step():
        layers(torch.randn(next(sizes), 40, device="lazuli"), held).sum().item()

    def allocate():
        torch.empty(1000).pin_memory().to("lazuli").sort()
        lazuli.metrics.counter("executions")

    def trace():
        number, scope = next(sizes), {}
        exec(f"def f(x): return x.sin() * {number}", scope)
        torch.compile(scope["f"], backend="lazuli")(torch.ones(3))

    def is_right():
        x = torch.rand(3, 40)
        on_device = layers(x.pin_memory().to("lazuli"), held).erf().cpu()
        traced = torch.compile(lambda t: t + 1, backend="lazuli")(x)
        return all(map(torch.allclose, (on_device, ours(x), traced),
                       (layers(x, w).erf(), layers(x, w) + 1, x + 1)))

    def repeat(work):
        while not done.is_set():
            work()

    def fork():
        time.sleep(0.02)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if is_right() else 1)
        return os.waitpid(child, 0)[1]

    done = threading.Event()
    threads = [threading.Thread(target=repeat, args=(work,)) for work in (WORK)]
    with lazuli.explain():
        for thread in threads:
            thread.start()
        print({fork() for _ in range(4)})
        done.set()
        for thread in threads:
            thread.join()
"""


@pytest.mark.parametrize("work", ["plan, step, allocate", "trace,"])
def test_a_child_works_while_other_threads_do(work):
    assert run_python(_SOURCE.replace("WORK", work), LAZULI_CACHE_DIR="off") == "{0}"


def test_a_fork_lets_a_thread_go_on_whose_lock_is_needed():
    source = """
        import os, threading, time, torch, lazuli
        lock, inside = threading.Lock(), threading.Event()
        x = torch.ones(2, device="lazuli")
        library = torch.library.Library("forking", "DEF")
        library.define("wait(Tensor x) -> Tensor")

        def wait(x):
            inside.set()
            with lock:
                return x + 1

        def hold():
            time.sleep(0.2)
            (x * 2).tolist()
            lock.release()

        library.impl("wait", wait, "CPU")
        lock.acquire()
        threading.Thread(target=torch.ops.forking.wait, args=(x,)).start()
        inside.wait()
        threading.Thread(target=hold).start()
        if os.fork() == 0:
            os._exit(int((x + 2).sum()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(source) == "6"
