"""Unchanged PyTorch/XLA scripts. Each has its own process, since standing in cannot be undone."""

import importlib.util
import re

import pytest

from support.compare import free_port, printed, run_command

RUN = "-m", "lazuli", "run", "--torch-xla"
SCRIPT = "tests/support/torch_xla_script.py"
EXAMPLE = "examples/torch_xla_training.py"


def test_one_device(tmp_path):
    assert printed(*RUN, SCRIPT, "one_device", tmp_path) == ""


def test_two_devices_by_launch(tmp_path):
    output = printed(*RUN, SCRIPT, "two_devices", tmp_path, CPU_NUM_DEVICES="2")
    assert output.splitlines().count("done") == 1


def test_two_devices_by_torchrun(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    assert printed(*torchrun, *RUN, SCRIPT, "two_devices", tmp_path).splitlines().count("done") == 1


@pytest.mark.parametrize("devices", ["1", "2"])
def test_the_example_learns(devices):
    output = printed(*RUN, EXAMPLE, CPU_NUM_DEVICES=devices)
    assert float(re.search(r"accuracy (.*)", output)[1]) > 0.9
    assert output.count("epoch") == 5 and "fallbacks []" in output


def test_the_environment_variables(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch\nfor n in (1, 2, 1): torch.ones(n, device='xla').cpu()")
    result = run_command(
        *RUN,
        script,
        XLA_SAVE_TENSORS_FILE=str(tmp_path / "graphs"),
        XLA_SAVE_TENSORS_FMT="dot",
        XLA_COMPILATION_CACHE_SIZE="1",
        PT_XLA_DEBUG="1",
    )
    assert (tmp_path / "graphs.0").read_text().count("digraph") == 3
    assert re.findall("the cause is (.*?):", result.stderr) == ["a changed shape", "an eviction"]
    assert "XLA_USE_SPMD is not supported" in run_command(*RUN, script, XLA_USE_SPMD="1").stderr


def test_it_stands_in_only_on_request_and_shadows_nothing(tmp_path):
    assert importlib.util.find_spec("torch_xla") is None
    (tmp_path / "torch_xla.py").touch()
    source = f"import sys, lazuli; sys.path.append({str(tmp_path)!r}); lazuli.compat.install()"
    assert "does not shadow it" in run_command("-c", source).stderr
