"""The runtime and the examples, as a C programmer gets them."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import lazuli_runtime
from support import packages
from support.compare import ROOT, printed

PREFIX = pathlib.Path(lazuli_runtime.prefix())


def output_of(*command):
    return subprocess.check_output(command, text=True)


def test_the_runtime_is_small_and_stands_alone():
    library = PREFIX / "lib/liblazuli.so"
    assert library.stat().st_size < 1_000_000
    needed = set(re.findall(r"^\s*lib([\w+]+)\.so", output_of("ldd", library), re.MULTILINE))
    assert {"c"} <= needed <= {"c", "m", "stdc++", "gcc_s", "pthread", "dl"}
    exported = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    declared = re.findall(r"(lazuli_\w+)\(", (PREFIX / "include/lazuli.h").read_text())
    assert sorted(exported) == sorted(declared)


def test_cmake_finds_the_runtime(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(user C)\nfind_package(lazuli REQUIRED)\n"
        "add_executable(user user.c)\ntarget_link_libraries(user lazuli::lazuli)\n"
    )
    (tmp_path / "user.c").write_text(
        "#include <lazuli.h>\n#include <stdio.h>\nint main(void) {\n  lazuli_model* model;\n"
        '  lazuli_open("missing", &model);\n  return puts(lazuli_last_error()) < 0;\n}\n'
    )
    prefix = printed("-m", "lazuli_runtime", "prefix").strip()
    output_of("cmake", "-S", tmp_path, "-B", tmp_path, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "user") == "cannot open missing: No such file or directory\n"


def test_a_c_program_classifies_as_eager_does(tmp_path):
    eager = printed("examples/package_resnet.py", tmp_path)
    packages.compile_c(ROOT / "examples/classify_image.c", tmp_path / "classify", PREFIX)
    names = ("classify", "model.lazuli", "labels.txt", "image.ppm")
    assert output_of(*(tmp_path / name for name in names)) == eager


@pytest.mark.long
def test_the_runtime_installs_alone_and_chats(tmp_path):
    """LAZULI_OLDEST_PYTHON may name another interpreter for its environment."""
    printed("examples/package_chat.py", tmp_path)
    output_of(
        os.environ.get("LAZULI_OLDEST_PYTHON", sys.executable), "-m", "venv", tmp_path / "env"
    )
    python = (tmp_path / "env/bin/python", "-I")
    output_of(*python, "-m", "pip", "install", ROOT / "runtime")
    installed = output_of(*python, "-m", "pip", "freeze").splitlines()
    assert [re.split("[ =]", line)[0] for line in installed] == ["lazuli-runtime", "numpy"]
    output_of(*python, "-m", "pip", "install", "--only-binary=:all:", "tokenizers<1", "jinja2")
    chat = subprocess.check_output(
        [*python, ROOT / "examples/chat_packaged.py", tmp_path, "--max-new-tokens=30"],
        input="What is the capital of France?\nRepeat your last answer.\n",
        text=True,
    )
    assert re.search(r"(?s)Paris.*\n> .*Paris", chat), chat
    prefix = output_of(*python, "-m", "lazuli_runtime", "prefix").strip()
    packages.compile_c(ROOT / "examples/generate_tokens.c", tmp_path / "generate", prefix)
    made = output_of(tmp_path / "generate", tmp_path / "model.lazuli", "5", "504", "3575").split()
    loaded = lazuli_runtime.load(tmp_path / "model.lazuli")
    assert list(map(int, made)) == loaded.generate([504, 3575], max_new_tokens=5)
    # It shares no file with torch-lazuli, whose folder Python prefers to its module.
    site = pathlib.Path(prefix).parent
    assert not (site / "lazuli_runtime").exists() and (site / "lazuli_runtime.py").exists()


@pytest.mark.long
def test_an_int8_minilm_embeds_sentences_of_any_length(tmp_path):
    printed("examples/package_minilm.py", tmp_path)
    assert (tmp_path / "model.lazuli").stat().st_size < 30e6
    exact = printed("examples/embed_sentences.py").splitlines()[0].removeprefix("cpu: ")
    ours = printed("examples/embed_packaged.py", tmp_path)
    assert eval(ours) == pytest.approx(eval(exact), abs=0.01)
    sentences = ["The stone is deep blue. " * repeats for repeats in (1, 5, 30)]
    alike = printed("examples/embed_packaged.py", tmp_path, *sentences, "Trains run on time.")
    *long, unrelated = eval(alike)
    assert min(long) > 0.5 > unrelated
