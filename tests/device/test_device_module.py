"""`torch.lazuli`, events and the profiler, as code that was written for `torch.cuda` uses them."""

import pytest
import torch

from support.compare import count


def test_properties_and_memory():
    free, total = torch.lazuli.mem_get_info()
    assert 0 < free <= total == torch.lazuli.get_device_properties(0).total_memory
    assert torch.lazuli.get_device_name("lazuli").startswith("Lazuli on ")
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]
    with pytest.raises(RuntimeError, match="only one lazuli device"):
        torch.lazuli.get_device_name(1)


def test_the_default_generator_is_the_cpus():
    (generator,) = torch.lazuli.default_generators
    generator.manual_seed(5)
    states, drawn = torch.lazuli.get_rng_state_all(), torch.rand(3, device="lazuli").tolist()
    assert drawn == torch.rand(3, generator=torch.Generator().manual_seed(5)).tolist()
    torch.lazuli.seed()
    assert torch.rand(3, device="lazuli").tolist() != drawn
    torch.lazuli.set_rng_state_all(states)
    assert torch.rand(3, device="lazuli").tolist() == drawn


@pytest.mark.parametrize(("timing", "steps"), [(True, 1), (False, 0)])
def test_a_blocking_event_runs_the_work_before_it_only_to_time_it(timing, steps):
    pending = torch.ones(3, device="lazuli") + 1
    torch.lazuli.Event(enable_timing=timing, blocking=True).record()
    assert count("executions") == steps
    assert pending.tolist() == [2, 2, 2]


@pytest.mark.parametrize("kineto", [False, True])
def test_the_profiler_is_quiet(kineto, capfd):
    with torch.autograd.profiler.profile(use_device="lazuli", use_kineto=kineto) as profile:
        torch.ones(3, device="lazuli").exp().cpu()
    assert "aten::exp" in profile.key_averages().table()
    assert "frame #" not in capfd.readouterr().err
