"""No state of either cache changes a result."""

import os
import signal
import stat

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import lazuli
from _lazuli import _C
from _lazuli.fx.assemble import assemble
from support.compare import (
    check_compiled,
    check_on_device,
    count,
    output_of,
    run_python,
    start_python,
)
from support.soak import resident_bytes


def test_fifty_functions_outlive_a_cache_of_two(configure):
    configure(cache_size=2)

    def program(wrap):
        scope = {}
        for k in range(50):
            source = f"def f{k}(x): return (x[:{k + 1}] * 2).sum() + x.roll({k})"
            exec(compile(source, __file__, "exec"), scope)
        functions = [wrap(scope[f"f{k}"]) for k in range(50)]
        return [function(torch.randn(64)) for _ in range(2) for function in functions]

    check_compiled(program)
    assert count("cache_evictions") >= 48


@torch.no_grad()
def test_generation_with_a_cache_of_two(configure):
    configure(cache_size=2)
    config = hf.GPT2Config(
        n_embd=32, n_layer=2, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0
    )

    def generate(device, compile=lambda function: function):
        model = hf.GPT2LMHeadModel(config).eval().to(device)
        model.forward = compile(model.forward)
        prompt = torch.randint(1, 99, (2, 5)).to(device)
        return [model.generate(prompt, max_new_tokens=8, pad_token_id=0) for _ in range(2)]

    check_on_device(generate)
    check_compiled(lambda compile: generate("cpu", compile))
    assert count("cache_evictions") > 0


def test_per_sample_gradients_with_varying_batches_and_a_cache_of_two(configure):
    configure(cache_size=2)

    def train(device, compile=lambda function: function):
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)

        def capture(layer, inputs, output):
            def store(grad):
                layer.per_sample = torch.einsum("no,ni->noi", grad, inputs[0].detach())

            output.register_hook(torch.compiler.disable(store))

        for layer in model[::2]:
            layer.register_forward_hook(torch.compiler.disable(capture))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loss_of = compile(lambda x, y: F.cross_entropy(model(x), y, reduction="sum"))
        for size in (5, 3, 8, 1, 5, 7, 3):
            optimizer.zero_grad()
            loss_of(
                torch.randn(size, 6).to(device), torch.randint(3, (size,)).to(device)
            ).backward()
            for layer in model[::2]:
                factors = (1 / layer.per_sample.flatten(1).norm(dim=1)).clamp(max=1)
                layer.weight.grad = torch.einsum("n,noi->oi", factors, layer.per_sample)
            optimizer.step()
        return model.state_dict()

    check_on_device(train)
    check_compiled(lambda compile: train("cpu", compile))


@pytest.mark.long
def test_three_thousand_graphs_take_bounded_memory(configure):
    configure(cache_dir="")
    steps = [
        torch.neg,
        torch.abs,
        torch.floor,
        torch.square,
        lambda t: t + 1,
        lambda t: t * 0.5,
        torch.relu,
        torch.sign,
    ]
    x = torch.randn(7)

    def chain(k, t):
        for digit in f"{k:04o}":
            t = steps[int(digit)](t)
        return t

    for k in range(3000):
        if k == 1500:
            halfway = resident_bytes()
        assert torch.equal(chain(k, x.to("lazuli")).cpu(), chain(k, x))
    assert count("cache_evictions") >= 3000 - lazuli.config.cache_size
    assert resident_bytes() - halfway < 8 << 20
    assert _C.counters()["kernels_resident"] < count("kernels_compiled")


def test_a_function_keeps_working_after_its_trace_is_evicted(configure):
    configure(cache_bytes=0)
    x = torch.randn(5)
    run = assemble(make_fx(lambda t: [t.cos() + 1], tracing_mode="fake")(x), training=False)
    for _ in range(2):
        torch.testing.assert_close(run([x])[0], x.cos() + 1)
    assert (count("traces_compiled"), count("cache_evictions") > 0) == (1, True)


WORK = """
import torch, lazuli
x = torch.randn(40, 40)
def work(t): return ((t @ t.t()).softmax(1) + t.tanh()).cumsum(0).sin() @ t.amax(0)
torch.testing.assert_close(work(x.to("lazuli")).cpu(), work(x), rtol=1e-4, atol=1e-4)
print(lazuli.metrics.counter("kernels_compiled"), lazuli.metrics.counter("disk_hits"))
"""


def work_with(folder, before="", **environment):
    return tuple(
        map(int, run_python(before + WORK, LAZULI_CACHE_DIR=str(folder), **environment).split())
    )


def entries(folder):
    return sorted((folder / "kernels").iterdir())


def test_a_second_process_compiles_no_kernel(tmp_path):
    source = "import os; os.environ.pop('LAZULI_CACHE_DIR')\n"
    compiled, _ = work_with("", source, XDG_CACHE_HOME=str(tmp_path))
    assert work_with("", source, XDG_CACHE_HOME=str(tmp_path)) == (0, compiled)
    folder = tmp_path / "lazuli"
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *entries(folder)]} == {
        0o700,
        0o600,
    }
    if _C.host_vector_bits() > 128:
        assert work_with(folder, LAZULI_VECTOR_BITS="128")[1] == 0


def test_damaged_and_foreign_entries_are_misses(tmp_path):
    compiled, _ = work_with(tmp_path)
    truncated, altered, swapped, foreign, shared, *_ = entries(tmp_path)
    truncated.write_bytes(truncated.read_bytes()[:-1])
    contents = bytearray(altered.read_bytes())
    contents[len(contents) // 2] ^= 1
    altered.write_bytes(contents)
    swapped.write_bytes(shared.read_bytes())
    foreign.write_bytes(b"\x7fELF" * 100)
    shared.chmod(0o666)
    assert work_with(tmp_path) == (5, compiled - 5)
    assert work_with(tmp_path) == (0, compiled)


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert work_with(tmp_path / "file")[1] == 0
    # A process of root's could write anywhere, so it gives that up once it has loaded its code.
    (tmp_path / "read-only/kernels").mkdir(parents=True)
    (tmp_path / "read-only/kernels").chmod(0o500)
    unprivileged = """import os, torch, torch.testing._comparison, lazuli
torch.testing.assert_close(torch.ones(1), torch.ones(1))
if os.geteuid() == 0: os.seteuid(65534)
"""
    assert work_with(tmp_path / "read-only", unprivileged)[1] == 0
    full = "import resource, torch, lazuli; resource.setrlimit(resource.RLIMIT_FSIZE, (30, 30))\n"
    assert work_with(tmp_path / "full", full)[1] == 0
    assert entries(tmp_path / "read-only") == entries(tmp_path / "full") == []


def test_a_kill_during_a_write(tmp_path):
    # With its default action, the signal for an oversized file kills the process inside the write.
    fatal = """import resource, signal, torch, lazuli
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""
    victim = start_python(fatal + WORK, LAZULI_CACHE_DIR=str(tmp_path))
    victim.communicate()
    assert victim.returncode == -signal.SIGXFSZ
    assert entries(tmp_path)
    compiled, hits = work_with(tmp_path)
    assert (hits, work_with(tmp_path)) == (0, (0, compiled))


@pytest.mark.long
def test_eight_processes_share_a_cache(tmp_path):
    processes = [start_python(WORK, LAZULI_CACHE_DIR=str(tmp_path)) for _ in range(8)]
    totals = {sum(map(int, output_of(process).split())) for process in processes}
    assert totals == {len(entries(tmp_path))}


@pytest.mark.parametrize("bound", [6000])
def test_the_disk_cache_is_bounded_and_spares_other_files(tmp_path, bound):
    (tmp_path / "kernels").mkdir(mode=0o700)
    (tmp_path / "kernels/notes.txt").write_text("mine")
    work_with(tmp_path, LAZULI_DISK_CACHE_BYTES=str(bound))
    assert 4 < sum(map(os.path.getsize, entries(tmp_path))) <= bound + 4
    assert (tmp_path / "kernels/notes.txt").read_text() == "mine"
