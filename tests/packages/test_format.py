"""A package is stored data: old files keep running, and bad ones are refused with their cause."""

import json
import os
import pathlib
import struct

import numpy as np
import pytest
import torch

import lazuli
import lazuli_runtime
from support import kept_models, kept_package, packages
from support.compare import assert_same

FOLDERS = [pathlib.Path(__file__).parent / f"format_{number}" for number in (1, 2)]
KEPT = FOLDERS[-1] / "model.lazuli"
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def eagers_calls(folder):
    results = {name: torch.from_numpy(a) for name, a in np.load(folder / "eager.npz").items()}
    ids = results.pop("ids")
    return ids, [{name: r[i] for name, r in results.items()} for i in range(kept_package.CALLS)]


@each_format
@pytest.mark.parametrize("threads", [1, 3])
def test_the_kept_file_runs(folder, threads):
    ids, expected = eagers_calls(folder)
    model = lazuli.load(folder / "model.lazuli", threads=threads)
    assert_same([model(ids) for _ in expected], expected)
    assert f"package of {folder.name.replace('_', ' ')}," in lazuli_runtime.inspect(
        folder / "model.lazuli"
    )


@each_format
@pytest.mark.parametrize(
    ("cpu", "target"),
    [("Haswell", "x86-64-v3"), ("cortex-a53", "aarch64"), ("neoverse-n1", "aarch64+dotprod")],
)
def test_the_kept_file_runs_on_other_processors(folder, cpu, target):
    ids, expected = eagers_calls(folder)
    result = packages.emulated(folder / "model.lazuli", ids, cpu=cpu, calls=len(expected))
    assert result.target == target
    assert_same(result.calls, expected)


@each_format
@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize("name", kept_models.MODELS)
@torch.no_grad()
def test_each_kind_of_launch_runs_from_a_kept_file(folder, name, threads):
    eager = kept_models.MODELS[name]()
    kept = lazuli.load(folder / f"{name}.lazuli", threads=threads)
    for call in eager.calls():
        assert_same(kept(*call), eager(*call))


@pytest.mark.parametrize("name", kept_models.MODELS)
def test_one_plan_gives_the_same_bits_on_any_number_of_threads(name):
    call = kept_models.MODELS[name]().calls()[0]
    kept = lazuli.load(FOLDERS[-1] / f"{name}.lazuli")
    results = []
    for kept.threads in (1, 7, 64, 2):
        kept.reset()
        results.append(kept(*call))
    assert_same(results[1:], results[:1] * 3, 0)


def test_the_kept_file_of_any_size_runs():
    kept, eager = lazuli.load(FOLDERS[1] / "flexible.lazuli"), kept_package.Flexible()
    for x in (torch.rand(1, 8), -torch.rand(4, 24), torch.rand(3, 16)):
        with torch.compiler.set_stance("force_eager"):
            assert_same(kept(x), eager(x))
    with pytest.raises(ValueError, match="except 1 for which the model raises"):
        kept(torch.ones(2, 16))


def test_the_kept_language_model_runs():
    kept = lazuli.load(FOLDERS[1] / "language.lazuli")
    text, logits = map(torch.from_numpy, np.load(FOLDERS[1] / "language.npz").values())
    assert_same([kept.logits(text[:count]) for count in (5, 6, 8)], list(logits[[4, 5, 7]]))


@each_format
def test_what_is_stored_has_only_grown_at_its_end(folder):
    kept, now = json.loads((folder / "declarations.json").read_text()), kept_package.declarations()
    assert {"Schedule", "TileArguments in memory", "kMaxBlockRows"} <= kept.keys()
    del kept["kFormat"]
    assert {name: now.get(name, [])[: len(items)] for name, items in kept.items()} == kept, (
        "This breaks the packages that exist. Put new fields last; for any other change, raise "
        "kFormat or kCallingConvention, keep reading the old one, and add a folder for the new."
    )


def refusal(tmp_path, contents, load=lazuli.load):
    (tmp_path / "bad").write_bytes(contents)
    with pytest.raises(ValueError, match=str(tmp_path / "bad")) as caught:
        load(tmp_path / "bad")
    return str(caught.value)


def test_a_truncated_file_is_refused(tmp_path):
    whole = KEPT.read_bytes()
    for size in (8, 63, 64, 1000, len(whole) // 2, len(whole) - 1):
        assert "is truncated" in refusal(tmp_path, whole[:size])
    assert "is empty" in refusal(tmp_path, b"")
    assert "is not a Lazuli package" in refusal(tmp_path, b"PK\x03\x04" + whole)
    assert "bytes follow its end" in refusal(tmp_path, whole + b"\0")


def test_a_flipped_bit_is_found_wherever_it_is(tmp_path):
    whole = KEPT.read_bytes()
    for at in [*range(8, 64), *range(64, len(whole), len(whole) // 200), len(whole) - 1]:
        damaged = bytearray(whole)
        damaged[at] ^= 1 << at % 8
        assert "is damaged" in refusal(tmp_path, damaged, lazuli_runtime.inspect)


def test_loading_checks_the_weights(tmp_path):
    weight = torch.randn(3000, 500)
    lazuli.package(lambda i: weight[i], [(torch.tensor([1]),)], tmp_path / "good")
    damaged = bytearray((tmp_path / "good").read_bytes())
    damaged[len(damaged) * 3 // 4] ^= 1
    assert "a weight does not match its checksum" in refusal(tmp_path, damaged)


@pytest.mark.parametrize(("at", "name"), [(8, "format version"), (12, "calling convention")])
def test_a_later_version_is_named(at, name, tmp_path):
    later = bytearray(KEPT.read_bytes())
    struct.pack_into("<I", later, at, 77)
    message = refusal(tmp_path, later)
    assert "from a later release" in message and f"{name} 77" in message


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        lazuli.load(tmp_path / "missing")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a regular file"):
            lazuli.load(path)
