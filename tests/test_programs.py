"""The examples and the benchmark runner, run as a user would."""

import json
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

from _lazuli.bench.driver import largest_error
from support.compare import run_python

ROOT = pathlib.Path(__file__).parents[1]


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["classify_image", "embed_sentences"])
def test_an_example_prints_the_same_on_both_devices(name):
    eager, ours = run(f"examples/{name}.py").stdout.splitlines()
    assert ours == eager.replace("cpu", "lazuli:0", 1)


def test_the_readmes_example():
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert run_python(source).splitlines()[-1] == "{}"


def test_the_benchmark_writes_checked_rows(tmp_path):
    options = ["--filter", "recurrent", "--contenders", "device", "--repeat", "1", "--profile"]
    result = run("-m", "lazuli.bench", *options, "--json", tmp_path / "rows.json")
    eager, ours = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert result.returncode == 0
    assert "GFLOP/s" in result.stdout
    assert (eager["contender"], eager["traces_compiled"]) == ("eager", 0)
    assert (ours["traces_compiled"], ours["late_compiles"], ours["fallbacks"]) == (1, 0, {})
    assert ours["relative_error"] < 1e-3


def test_a_workload_that_fails_is_a_row_that_says_why():
    result = run(
        "-m", "lazuli.bench", "--filter", "bert", "--contenders", "eager", "--timeout", "1"
    )
    assert result.returncode == 1
    assert re.search(r"bert_base_infer +eager +failed: no answer in 1 s", result.stdout)


def test_the_benchmarks_check_is_not_fooled():
    assert largest_error([np.array([1.0, 2.5])], [np.array([1.0, 2.0])]) == 0.25
    assert not largest_error([np.ones(2), np.array([np.nan])], [np.ones(2), np.ones(1)]) <= 1
    assert not largest_error([np.ones(1)], [np.ones(2)]) <= 1
