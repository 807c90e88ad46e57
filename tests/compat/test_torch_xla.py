"""Unchanged PyTorch/XLA scripts. Each has its own process, since standing in cannot be undone."""

import importlib.util
import re

import pytest

from support.compare import free_port, printed, run_command

RUN = "-m", "lazuli", "run", "--torch-xla"
SCRIPT = "tests/support/torch_xla_script.py"
ON_XLA = "tests/compat/processes_script.py"
EXAMPLE = "examples/torch_xla_training.py"


def test_one_device(tmp_path):
    assert printed(*RUN, SCRIPT, "one_device", tmp_path) == ""


def test_two_devices_by_launch(tmp_path):
    output = printed(*RUN, SCRIPT, "two_devices", tmp_path, CPU_NUM_DEVICES="2")
    assert output.splitlines().count("done") == 1


def test_two_devices_by_torchrun(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    assert printed(*torchrun, *RUN, SCRIPT, "two_devices", tmp_path).splitlines().count("done") == 1


def test_on_xla_a_step_with_collectives_downloads_nothing(tmp_path):
    output = printed(*RUN, ON_XLA, "replicas", tmp_path, CPU_NUM_DEVICES="2", LAZULI_BACKEND="xla")
    assert output.count("done") == 1


def test_two_processes_share_a_mesh(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    variables = {"CPU_NUM_DEVICES": "2", "XLA_USE_SPMD": "1"}
    assert printed(*torchrun, *RUN, ON_XLA, "one_mesh", tmp_path, **variables).count("done") == 2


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
    assert "XLA_USE_BF16 is not supported" in run_command(*RUN, script, XLA_USE_BF16="1").stderr


def test_it_stands_in_only_on_request_and_shadows_nothing(tmp_path):
    assert importlib.util.find_spec("torch_xla") is None
    (tmp_path / "torch_xla.py").touch()
    source = f"import sys, lazuli; sys.path.append({str(tmp_path)!r}); lazuli.compat.install()"
    assert "does not shadow it" in run_command("-c", source).stderr


@pytest.mark.parametrize(("file", "devices"), [("torch_xla_names.py", ""), ("spmd_names.py", "4")])
def test_its_names(file, devices):
    source = "import lazuli, pytest; lazuli.compat.install(); raise SystemExit(pytest.main())"
    result = run_command(
        "-c", source, "--noconftest", f"tests/compat/{file}", CPU_NUM_DEVICES=devices
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_libraries_find_no_tpu_and_train_as_without_it(tmp_path):
    script = "tests/compat/library_script.py"
    (*found, loss), (*wanted, wanted_loss) = (
        printed(*command, script, tmp_path).splitlines()[-1].split() for command in (RUN, ())
    )
    assert found == wanted == ["False", "lazuli:0", "lazuli:0", "{}"]
    assert float(loss) == pytest.approx(float(wanted_loss), rel=1e-5)


def test_the_script_counts_a_checkouts_tests(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import unittest, torch_xla\n"
        "class Some(unittest.TestCase):\n"
        "    def test_passes(self): torch_xla.sync()\n"
        "    def test_is_skipped(self): self.skipTest('')\n"
        "    def test_fails_twice(self):\n"
        "        for n in range(2):\n"
        "            with self.subTest(n=n): self.fail()\n"
        "unittest.main()"
    )
    output = printed("scripts/run_torch_xla_tests.py", tmp_path, "test_some.py")
    assert output == "test_some.py: 1 of 3 pass, 1 fail, 1 skipped\n"
