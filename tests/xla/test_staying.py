"""A step stays on XLA's device: sorting, FFT and draws run there, and the host keeps no copy."""

import pytest
import torch

import lazuli
from _lazuli import _C
from _lazuli.xla import pjrt
from support.compare import (
    assert_same,
    check_compiled,
    check_on_device,
    count,
    printed,
)

ODD = [3, -0.0, torch.nan, 0, -torch.inf, 3, -torch.nan, torch.inf, -2, 0]


def stays(function, *inputs, tolerance=1e-5):
    """Eager's results, from one run that reads nothing back before its end."""

    def program(device):
        results = function(*(x.to(device) for x in inputs))
        lazuli.sync()
        assert count("executions") <= 1
        assert count("xla_bytes_downloaded") <= 8  # The flags of checks.
        return results

    check_on_device(program, tolerance)
    assert lazuli.metrics.library_calls() == {}


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_a_sort_keeps_ties_zeros_and_nans_in_order(dtype):
    x = torch.tensor([ODD, ODD[::-1]])
    x = x.to(dtype) if dtype.is_floating_point else x.nan_to_num(1, 100, 7).abs().to(dtype)

    def sorts(x):
        ways = [(dim, down) for dim in (0, -1) for down in (False, True)]
        return [tuple(x.sort(stable=True, dim=dim, descending=down)) for dim, down in ways]

    stays(sorts, x, tolerance=0)


def test_selections():
    def selections(x, odd):
        return (
            [tuple(x.topk(k, dim, largest)) for k, dim, largest in [(3, 0, True), (5, 2, False)]],
            [tuple(x.kthvalue(2, 1, True)), tuple(x.median(1)), x.median(), x.argsort(1)],
            [tuple(x[0, 0, 0].topk(1)), tuple(x.topk(0)), tuple(x[:0].sort())],
            [odd.topk(4).values, odd.median(), odd.nanmedian(), odd[2:3].nanmedian()],
        )

    stays(selections, torch.randn(4, 6, 5), torch.tensor(ODD), tolerance=0)


def test_a_compiled_sort_and_its_gradient():
    def program(wrap):
        x = torch.randn(4, 9, requires_grad=True)
        y = wrap(lambda x: x.exp().topk(3).values * x.sort(0).values[:, :3])(x)
        return y, torch.autograd.grad(y.sum(), x)

    check_compiled(program)
    assert lazuli.metrics.library_calls() == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [7, 8])
def test_fourier_transforms(size, dtype):
    def transforms(x, pairs):
        z, fft = torch.view_as_complex(pairs), torch.fft
        spectra = fft.rfft(x), fft.fft2(x, norm="ortho"), fft.ifft(z, dim=0), fft.fft(z.conj())
        signals = fft.irfft(z, size), fft.irfft2(z), fft.irfft(fft.rfft(x) * fft.rfft(x[0]), size)
        return [*map(torch.view_as_real, spectra), *signals, (z - fft.rfft(x)).abs()]

    stays(transforms, torch.randn(3, size, dtype=dtype), torch.randn(3, size // 2 + 1, 2).to(dtype))


def test_a_spectrogram_and_its_gradient():
    def spectrogram(x):
        window = torch.hann_window(16, device=x.device)
        x = x.detach().requires_grad_()
        power = torch.view_as_real(x.stft(16, window=window, return_complex=True)).square()
        return power, torch.autograd.grad(power.sum(), x)

    stays(spectrogram, torch.randn(2, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_are_not_widened_first(dtype):
    x = torch.randn(1, 4, 6, 6).to("lazuli", dtype)
    name = {torch.bfloat16: "bf16", torch.float16: "f16"}[dtype]
    text = lazuli.ir(x @ x + torch.conv2d(x, x.view(4, 4, 3, 3), padding=1), format="stablehlo")
    products = [line for line in text.splitlines() if "dot_general" in line or "convolu" in line]
    signatures = [line.rpartition(" : ")[2] for line in products if "//" not in line]
    assert [(s.count(f"x{name}>"), s.count("xf32>")) for s in signatures] == [(2, 1), (2, 1)]


def test_a_storage_on_the_device_holds_no_host_memory():
    before, ones = _C.host_bytes_in_use(), torch.ones(1 << 20)
    x = ones.to("lazuli")
    y = x * 2
    lazuli.sync()
    assert _C.host_bytes_in_use() - before < ones.nbytes / 8
    assert_same(y, ones * 2)
    y += x
    x[0] = 5
    lazuli.sync()
    assert _C.host_bytes_in_use() - before < ones.nbytes / 8
    assert (y.sum().item(), x[:2].tolist()) == (3 << 20, [5, 1])


def test_local_rank_chooses_the_device():
    source = """import lazuli, torch
from _lazuli.xla import pjrt
x = torch.arange(3.0).to("lazuli") * 2
lazuli.sync()
print((x + 1).tolist(), pjrt.latest.device.id)"""
    several = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    for rank in "121":  # The last finds its programs in the disk cache.
        output = printed("-c", source, LAZULI_BACKEND="xla", LOCAL_RANK=rank, **several)
        assert output == f"[1.0, 3.0, 5.0] {rank}\n"


def test_an_executable_is_kept_on_disk_and_a_damaged_one_is_a_miss(configure, tmp_path):
    configure(cache_dir=str(tmp_path / "cache"))
    x = torch.randn(8, 8)

    def hits():
        _C.clear_trace_cache()
        lazuli.metrics.reset()
        check_on_device(lambda device: (x.to(device) @ x.to(device)).tanh())
        return count("disk_hits")

    assert (hits(), hits()) == (0, 1)
    (entry,) = (tmp_path / "cache").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (hits(), hits()) == (0, 1)


WAITS = {
    "device": torch.accelerator.synchronize,
    "module": torch.lazuli.synchronize,
    "stream": lambda: torch.accelerator.current_stream().synchronize(),
    "event": lambda: torch.accelerator.current_stream().record_event().synchronize(),
    "timed event": lambda: torch.Event(enable_timing=True).record(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_waiting_ends_only_when_xla_has_run_the_work(wait):
    a = torch.ones(600, 600, device="lazuli")
    total = (a @ a).max()
    lazuli.sync()
    queued = pjrt.latest
    WAITS[wait]()
    assert queued.is_ready() and pjrt.latest is None
    assert total.item() == 600
