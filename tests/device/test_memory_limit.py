"""The device's memory is its container's. Mock files stand for the system's."""

import pytest
import torch

from _lazuli import _C

MB = 1 << 20
UNLIMITED = 2**63 - 4096


def version_2(folder, limit, used=0, cache=0):
    return {
        f"sys/fs/cgroup/{folder}/memory.max": limit,
        f"sys/fs/cgroup/{folder}/memory.current": used,
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 1\nactive_file 0\ninactive_file {cache}",
    }


def version_1(folder, limit, used=0, cache=0):
    return {
        f"sys/fs/cgroup/memory/{folder}/memory.limit_in_bytes": limit,
        f"sys/fs/cgroup/memory/{folder}/memory.usage_in_bytes": used,
        f"sys/fs/cgroup/memory/{folder}/memory.stat": f"total_inactive_file {cache}",
    }


@pytest.fixture
def system(tmp_path):
    def describe(groups, files, swap=0):
        machine = f"MemTotal: {8000 << 10} kB\nMemAvailable: {6000 << 10} kB\nSwapFree: {swap} kB"
        top = groups.removeprefix("4:memory:") if "docker" in groups else "/"
        mounts = (
            "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
            f"31 20 0:27 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
        )
        about = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, "proc/meminfo": machine}
        for name, text in (about | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        _C.assume_system_root(str(tmp_path))

    yield describe
    _C.assume_system_root("")


SYSTEMS = {
    "no groups": ("", {}, 6000, 8000),
    "v2": ("0::/", version_2("", 1000 * MB, 700 * MB, 200 * MB), 500, 1000),
    "v2 unlimited": ("0::/a", version_2("a", "max", 700 * MB), 6000, 8000),
    "v2 above": (
        "0::/a/b",
        version_2("a", 900 * MB, 800 * MB) | version_2("a/b", 2000 * MB),
        100,
        900,
    ),
    "v2 overdrawn": ("0::/", version_2("", 100 * MB, 101 * MB), 0, 100),
    "v2 on a full machine": ("0::/", version_2("", 7000 * MB), 6000, 7000),
    "v1": ("5:cpu:/\n4:memory:/a\n0::/", version_1("a", 1000 * MB, 700 * MB, 200 * MB), 500, 1000),
    "v1 mounted at the top": ("4:memory:/docker/1", version_1("", 1000 * MB), 1000, 1000),
    "v1 unlimited": ("4:memory:/", version_1("", UNLIMITED, 700 * MB), 6000, 8000),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_device_reports_the_tightest_limit(name, system):
    groups, files, free, total = SYSTEMS[name]
    system(groups, files)
    assert torch.lazuli.mem_get_info() == (free * MB, total * MB)
    assert torch.lazuli.get_device_properties().total_memory == total * MB


def test_what_would_get_the_process_killed_raises(system):
    def fill(megabytes):
        x = torch.full((megabytes * MB,), 3, dtype=torch.uint8, device="lazuli")
        return x[-1].item()

    torch.lazuli.empty_cache()
    assert fill(24) == 3
    pooled = torch.lazuli.memory_reserved()
    system("0::/", version_2("", 4000 * MB, 3960 * MB))
    with pytest.raises(RuntimeError, match="cannot allocate"):
        fill(48)
    assert torch.lazuli.memory_reserved() <= pooled - 24 * MB
    assert fill(32) == 3
    system("0::/", version_2("", 4000 * MB, 3960 * MB), swap=100 << 10)
    assert fill(48) == 3
