"""Metrics, dumps, the profiler, the report page and the commands."""

import html.parser
import json
import re

import pytest
import torch

import lazuli
from support.compare import printed, run_command

HOSTILE = '<img src=x onerror="a">&\'\\ λ青.py'


def two_steps(file="steps.py"):
    source = "for n in (2, 2, 3):\n  torch.ones(n, 9).to('lazuli').exp().sum().item()  # <b>"
    exec(compile(source, file, "exec"), {"torch": torch})


def test_metrics_as_a_dict_and_as_text(configure):
    configure(time_operators=True)
    two_steps()
    metrics = json.loads(json.dumps(lazuli.metrics.as_dict()))
    execute = metrics["timers"]["execute"]
    assert execute["count"] == metrics["counters"]["executions"] == 3
    assert 0 < execute["p50"] <= execute["p99"] <= execute["max"] <= execute["total"]
    assert (
        metrics["operators"]["aten::exp"] == metrics["operator_timers"]["aten::exp"]["count"] == 3
    )
    assert metrics["timers"]["to_device"]["count"] == metrics["timers"]["trace"]["count"] == 3
    assert re.search(r"aten::exp +3", lazuli.metrics.report())


@pytest.mark.parametrize(("distinct", "graphs"), [(False, 3), (True, 2)])
def test_a_dump_tags_each_graph(distinct, graphs, configure, tmp_path):
    configure(dump_file=tmp_path / "dump", dump_distinct=distinct)
    two_steps()
    text = (tmp_path / "dump").read_text()
    keys = re.findall(r"trace ([0-9a-f]{16}), .* ended by a host read .* at steps.py:2", text)
    assert (len(keys), len(set(keys))) == (graphs, 2)
    assert text.count("aten::exp at steps.py:2") >= graphs


@pytest.mark.parametrize(
    ("detail", "mark"), [("passes", "after simplify"), ("llvm", "define "), ("assembly", ".text")]
)
def test_a_dump_has_more_on_request(detail, mark, configure, tmp_path):
    configure(dump_file=tmp_path / "dump", dump_detail=detail)
    two_steps()
    assert mark in (tmp_path / "dump").read_text()


def test_a_dump_that_cannot_be_written_costs_no_result(configure, tmp_path, caplog):
    configure(dump_file=tmp_path / "missing" / "dump")
    two_steps()
    assert [record.getMessage()[:30] for record in caplog.records] == [
        "lazuli: cannot write dump_file"
    ]


def test_a_files_name_stays_text_in_dot(configure, tmp_path):
    configure(dump_file=tmp_path / "dump", dump_format="dot")
    two_steps(HOSTILE)
    text = (tmp_path / "dump").read_text()
    assert "λ青" in text
    assert "onerror" not in re.sub(r'"(\\.|[^"\\])*"', "", text)


def test_a_files_name_stays_text_in_the_page(tmp_path):
    with lazuli.explain() as explanation:
        two_steps(HOSTILE)
    explanation.save_html(tmp_path / "page.html")
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert f"{HOSTILE}:2" in "".join(texts)
    assert not tags & {"img", "b", "script", "link"}


def test_mistyped_formats_list_the_valid_ones():
    with pytest.raises(ValueError, match="one of text, dot, stablehlo"):
        lazuli.config.dump_format = "dott"
    with pytest.raises(ValueError, match="text, dot, stablehlo"):
        lazuli.ir(format="hlo")


def test_the_profiler_names_kernels_and_compiles():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x = torch.ones(37, 41).to("lazuli")
        (x @ x.T).tanh().cpu()
    names = {event.name for event in profile.events()}
    assert {"lazuli::compile", "lazuli::execute"} <= names
    assert any(name.startswith("lazuli::gemm") and "tanh" in name for name in names)


def test_the_explain_command(tmp_path):
    page = tmp_path / "report.html"
    output = printed("-m", "lazuli", "explain", "examples/short_batch.py", "--html", page)
    assert "11 steps, 3 traces, 3 compiles" in output
    assert "a changed shape at examples/short_batch.py:14" in output
    assert "was f32[32,128], now f32[17,128]" in page.read_text()
    assert "no file 'nothing.py'" in run_command("-m", "lazuli", "explain", "nothing.py").stderr


def test_a_script_that_fails_is_still_explained(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, torch\ntorch.ones(2, device='lazuli').cpu()\nsys.exit(3)")
    result = run_command("-m", "lazuli", "explain", script)
    assert (result.returncode, result.stdout[:15]) == (3, "1 step, 1 trace")


def test_the_doctor_reports_and_clears_the_cache(tmp_path):
    cache = {"LAZULI_CACHE_DIR": str(tmp_path)}
    printed("-c", "import lazuli, torch; torch.ones(2, device='lazuli').cpu()", **cache)
    report = printed("-m", "lazuli", "doctor", **cache)
    assert torch.__version__ in report and "cache_size = 1024" in report
    assert f"{tmp_path}: 1 kernels" in report
    assert f"{tmp_path}: 0 kernels" in printed("-m", "lazuli", "doctor", "--clear-cache", **cache)
