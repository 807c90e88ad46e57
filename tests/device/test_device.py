"""What users expect of any device."""

import copy
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lazuli
from support.compare import assert_same, check_on_device, count, run_python


def pending(*shape):
    return torch.arange(float(torch.Size(shape).numel()), device="lazuli").view(shape) * 2


def test_printing_and_reading():
    x = pending(2, 2)
    assert repr(x) == "tensor([[0., 2.],\n        [4., 6.]], device='lazuli:0')"
    assert (x[1, 0].item(), x.t().tolist(), f"{x[0, 1]:.1f}", bool(x.any())) == (
        4,
        [[0, 4], [2, 6]],
        "2.0",
        True,
    )
    assert torch.tensor([1, 2], device="lazuli").device == lazuli.device()


def test_out_resize_set_and_dtype_views():
    def program(device):
        x = torch.randn(3, 4).to(device)
        grown = (x + 1).resize_(5, 4)[:3]
        out, wide = torch.empty(0, device=device), torch.zeros(4, 6, dtype=torch.float64).to(device)
        torch.mul(x, 2, out=out)
        torch.add(x, 1, out=wide.t()[::2])
        bits = x.clone()
        bits.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        bits.view(torch.uint8)[0, 3] = 0
        odd = torch.zeros(11, dtype=torch.uint8).to(device)
        odd[4:8].view(torch.float32).fill_(1.5)
        alias = torch.empty(0, device=device).set_(x.untyped_storage(), 2, (2, 2), (4, 1)).neg_()
        nothing = torch.zeros(0, 3).to(device)
        return (
            grown,
            out,
            wide,
            bits,
            odd,
            odd[4:8].view(torch.int32) + 1,
            alias,
            x,
            nothing.sum(0),
            nothing + 1,
        )

    check_on_device(program, 0)


def test_the_default_dtype_is_that_of_the_call():
    x = torch.arange(3).to("lazuli")
    torch.set_default_dtype(torch.float64)
    try:
        third = x / 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert third.tolist() == [0, 1 / 3, 2 / 3]


@pytest.mark.parametrize("zipped", [True, False])
def test_save_and_load_keep_values_and_sharing(zipped):
    base = pending(3, 4)
    file = io.BytesIO()
    torch.save({"base": base, "row": base[1]}, file, _use_new_zipfile_serialization=zipped)
    for location, device in ((None, "lazuli"), ("cpu", "cpu"), ("lazuli", "lazuli")):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location, weights_only=zipped)
        assert loaded["row"].device.type == device
        assert_same(loaded["base"], base.cpu())
        loaded["row"].zero_()
        assert loaded["base"][1].tolist() == [0] * 4


def test_state_dicts_pickles_and_safetensors(tmp_path):
    model = nn.Linear(3, 2)
    torch.save(model.state_dict(), tmp_path / "cpu.pt")
    twin = nn.Linear(3, 2, device="lazuli")
    twin.load_state_dict(torch.load(tmp_path / "cpu.pt", map_location="lazuli"))
    safetensors.torch.save_model(twin, tmp_path / "twin.safetensors")
    third = nn.Linear(3, 2).to("lazuli")
    safetensors.torch.load_model(third, tmp_path / "twin.safetensors")
    for other in (twin, third, pickle.loads(pickle.dumps(twin)), copy.deepcopy(twin)):
        assert other.weight.device == lazuli.device()
        assert_same(other.state_dict(), model.state_dict(), 0)


def test_generators_follow_the_cpus():
    def program(device):
        generator = torch.Generator(device).manual_seed(3)
        state = generator.get_state()
        draws = [
            torch.randn(5, generator=generator, device=device),
            torch.randperm(9, device=device),
        ]
        draws.append(torch.rand(5, generator=generator.set_state(state), device=device))
        module = torch.lazuli if device == "lazuli" else torch
        saved = module.get_rng_state()
        draws.append(torch.multinomial(draws[2] + 1, 3))
        module.set_rng_state(saved)
        return draws, torch.bernoulli(draws[2]), torch.normal(draws[0], 2.0)

    check_on_device(program, 0)


def test_a_draw_does_not_end_the_step():
    x = pending(4, 4)
    (nn.functional.dropout(x) + torch.randn_like(x) + x.clone().uniform_()).cpu()
    assert count("executions") == 1


def test_data_loader_with_workers_and_pinning():
    data = torch.arange(24.0).view(12, 2)
    total = pending(2)
    for (rows,) in DataLoader(TensorDataset(data), batch_size=4, num_workers=2, pin_memory=True):
        assert rows.is_pinned()
        total += rows.to("lazuli", non_blocking=True).sum(0)
    assert total.tolist() == [132, 146]


def test_accelerator_functions():
    assert torch.accelerator.current_accelerator().type == "lazuli"
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    start, end = (
        torch.Event("lazuli", enable_timing=True),
        torch.Event("lazuli", enable_timing=True),
    )
    start.record()
    x = torch.ones(1000, device="lazuli")
    torch.accelerator.synchronize()
    end.record()
    assert count("executions") == 1
    assert start.elapsed_time(end) > 0
    assert torch.accelerator.memory_allocated() == before + 4000
    del x
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() == before
    assert torch.accelerator.max_memory_allocated() >= before + 4000


@pytest.mark.falls_back
def test_custom_operators():
    @torch.library.custom_op("lazuli_test::anywhere", mutates_args=())
    def anywhere(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("lazuli_test::in_numpy", mutates_args=("x",), device_types="cpu")
    def in_numpy(x: torch.Tensor) -> torch.Tensor:
        x.numpy()[0] += 1
        return torch.from_numpy(x.numpy().cumsum())

    def program(device):
        x = anywhere(torch.randn(4).to(device) + 1)
        return x + 0, in_numpy(x), x

    check_on_device(program)
    assert lazuli.metrics.fallbacks() == {"lazuli_test::in_numpy": 1}


def test_threads_train_side_by_side():
    def program(device):
        models = [nn.Linear(16, 16).to(device) for _ in range(4)]
        x = torch.randn(8, 16).to(device)

        def train(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(20):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

        threads = [threading.Thread(target=train, args=(model,)) for model in models]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [model.weight for model in models]

    check_on_device(program)


def test_backward_works_in_a_forked_child_and_exit_may_leave_work_pending():
    source = """
        import os, torch, lazuli
        torch.set_num_threads(1)
        w = torch.ones(3, device="lazuli", requires_grad=True)
        (w * 2).sum().backward()
        if os.fork() == 0:
            (w * 3).sum().backward()
            print(w.grad.tolist(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(source) == "[5.0, 5.0, 5.0]"


def test_it_runs_with_no_compiler_and_one_openmp_runtime():
    source = """
        import re, torch, lazuli
        x = torch.ones(512, 512).to("lazuli")
        mapped = open("/proc/self/maps").read()
        print((x @ x).sum().item(), len(set(re.findall(r"\\S*lib[gi]?omp\\S*", mapped))))
        print(lazuli.metrics.counter("kernels_compiled") > 0, "libLLVM" in mapped)
    """
    assert run_python(source, PATH="", LAZULI_CACHE_DIR="").split() == [
        "134217728.0",
        "1",
        "True",
        "False",
    ]
