"""The examples and the benchmark runner, run as a user would."""

import json
import re

import numpy as np
import pytest

from _lazuli.bench.driver import largest_error
from support.compare import ROOT, printed, run_command


@pytest.mark.parametrize(
    "name", ["classify_image", "embed_sentences", "generate_gpt2", "generate_t5"]
)
def test_an_example_prints_the_same_on_both_devices(name):
    eager, ours = printed(f"examples/{name}.py").splitlines()
    assert ours == eager.replace("cpu", "lazuli:0", 1)


@pytest.mark.long
def test_fine_tuning_learns():
    assert printed("examples/fine_tune_distilbert.py").splitlines()[-3:] == [
        "The hotel was excellent. praise",
        "The hotel was horrible. complaint",
        "fallbacks: {}",
    ]


@pytest.mark.long
def test_a_saved_adapter_remembers_what_it_was_taught():
    assert printed("examples/fine_tune_lora.py").splitlines()[-3:] == [
        "trained on lazuli:0",
        "My name is Lapis.",
        "fallbacks: {}",
    ]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *("docs/tutorial.md", "docs/libraries.md", "docs/generation.md", "docs/xla.md"),
        *("docs/quantization.md", "docs/deployment.md", "docs/serving.md", "docs/sharding.md"),
    ],
)
def test_the_code_on_a_page_runs_and_prints_what_it_says(page, tmp_path):
    source = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", source, re.MULTILINE)
    script = f"import os; os.chdir({str(tmp_path)!r})\n{source}"
    assert printed("-c", script).splitlines() == promised != []


def test_the_benchmark_writes_checked_rows(tmp_path):
    options = ["--filter", "recurrent", "--contenders", "device", "--repeat", "1", "--profile"]
    result = run_command("-m", "lazuli.bench", *options, "--json", tmp_path / "rows.json")
    eager, ours = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert result.returncode == 0
    assert "GFLOP/s" in result.stdout
    assert (eager["contender"], eager["traces_compiled"]) == ("eager", 0)
    assert (ours["traces_compiled"], ours["late_compiles"], ours["fallbacks"]) == (1, 0, {})
    assert ours["relative_error"] < 1e-3


def test_a_workload_that_fails_is_a_row_that_says_why():
    result = run_command(
        "-m", "lazuli.bench", "--filter", "bert", "--contenders", "eager", "--timeout", "1"
    )
    assert result.returncode == 1
    assert re.search(r"bert_base_infer +eager +failed: no answer in 1 s", result.stdout)


def test_the_benchmarks_check_is_not_fooled():
    assert largest_error([np.array([1.0, 2.5])], [np.array([1.0, 2.0])]) == 0.25
    assert not largest_error([np.ones(2), np.array([np.nan])], [np.ones(2), np.ones(1)]) <= 1
    assert not largest_error([np.ones(1)], [np.ones(2)]) <= 1
